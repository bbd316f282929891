/* A server: lanes, placed on the machine, and the scheduler's orders to them. */
#pragma once

#include "link/devices.h"
#include "mem/budget.h"
#include "mem/placement.h"
#include "server/service.h"
#include "server/supplier.h"
#include "sum/sum.h"

struct server {
	struct control_client *control;
	hwloc_topology_t topology;
	struct plan plan;
	atomic_uint port_lanes[MAX_DEVICES];
	struct lane *lanes[MAX_LANES];
	unsigned lane_count;
	struct budget budget;
	struct supplier supplier;
	struct service service;
};

/* Starts the lanes and posts their addresses. Close the server if it is set, even on an error. */
int kvi_server_open(struct control_client *control, struct messenger *messenger,
		    const struct link_devices *devices, const struct sum_kernels *kernels,
		    struct server **opened);
/* Once every link is up. */
int kvi_server_start(struct server *server);

/* A message of the control client's handler. */
bool kvi_server_handle(struct server *server, const struct control_message *message);

/* Each lane answers by itself, so one that is stuck holds up nobody. */
void kvi_server_report(struct server *server, uint32_t query);
size_t kvi_server_link_count(const struct server *server);
struct report_link kvi_server_link_report(struct server *server, size_t link);

/* The messenger's hook. */
void kvi_server_carry(struct server *server, struct segment *segment);

/* When this returns no lane runs, and every link is closed. Both are harmless on NULL. */
void kvi_server_stop(struct server *server);
void kvi_server_close(struct server *server);
