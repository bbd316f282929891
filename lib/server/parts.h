/* A server's state, for server.c, service.c and link_info.c. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "server/lane.h"
#include "server/server.h"
#include "wire/link_info.h"

struct server {
	struct control_client *control;
	struct messenger *messenger;
	hwloc_topology_t topology;
	struct plan plan;
	struct lane *lanes[MAX_LANES];
	unsigned lane_count;
	struct budget budget;

	struct updaters updaters;
	atomic_bool sealed;

	/* The message thread's. */
	struct checkpoint *checkpoint; /* being restored */
	struct file_lock claim;        /* on the folder of the last save */
	bool warned_of_no_locks;
	struct pruning pruning;
};

int kvi_server_link_info(struct server *server, const struct kvl_message *request,
			 struct link_info *info);
