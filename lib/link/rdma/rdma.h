/* RDMA, as the rest of the library sees it: devices, pinned regions, and setting links up. */
#pragma once

#include <hwloc.h>

#include "link/driver.h"
#include "net/socket.h"

/* An active port, and the addresses by which rdma_cm knows it. */
struct rdma_device {
	struct ibv_context *verbs; /* librdmacm's, which is never closed */
	uint8_t port;
	unsigned gigabits;
	struct address address;  /* its first */
	struct address_list all; /* a port often has one of IPv4 and one of IPv6 */
};

struct rdma_devices {
	struct rdma_device items[MAX_DEVICES];
	unsigned count;
	struct failure absence; /* why there are none */
};

/* Those that the options allow. Returns the status of `absence`. */
int kvi_rdma_discover(const struct options *options, struct rdma_devices *devices);
const char *kvi_rdma_device_name(const struct rdma_device *device);
void kvi_rdma_device_cpus(const struct rdma_device *device, hwloc_topology_t topology,
			  hwloc_cpuset_t cpus);

enum rights {
	RIGHTS_SOURCE,      /* of our own writes */
	RIGHTS_STAGING,     /* also the target of our own reads */
	RIGHTS_PEER_READS,  /* a source that the peer may read */
	RIGHTS_PEER_WRITES, /* a ring */
	RIGHTS_BUFFER,      /* all of these */
};

/*
 * Registers a region with every device that the poll group's links use, if any. After an error the
 * region still works, by streaming; the message says what the memlock limit would have to be.
 */
int kvi_rdma_pin(struct poll_group *group, struct region *region, enum rights rights);
void kvi_rdma_unpin(struct poll_group *group, struct region *region);

/* In both, *base must be closed if it is set, even on an error. They go on in the poll group's
 * loop. */
int kvi_rdma_accept(const struct link_terms *terms, const struct rdma_device *device,
		    struct link_welcome *welcome, struct link **base);
int kvi_rdma_connect(const struct link_terms *terms, const struct rdma_devices *devices,
		     const struct link_welcome *welcome, struct link **base);

/* Frees what the poll group's RDMA links shared. */
void kvi_rdma_close(struct poll_group *group);

/* Orders earlier stores before later ones as a device sees them, streaming stores included. */
static inline void dma_store_barrier(void)
{
#if defined(__aarch64__)
	__asm__ volatile("dmb oshst" ::: "memory");
#elif defined(__x86_64__)
	__asm__ volatile("sfence" ::: "memory");
#else
	atomic_thread_fence(memory_order_seq_cst);
#endif
}
