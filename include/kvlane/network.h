/* SPDX-License-Identifier: Apache-2.0 */
/* The network: a worker's hosts, devices and links, for diagnosis and for sockets of its own. */
#ifndef KVLANE_NETWORK_H
#define KVLANE_NETWORK_H

#include "keys.h"

#define KVL_THIS_NODE (-1)
#define KVL_HOST_ID_BYTES 16
#define KVL_SECRET_TEXT 65

struct kvl_host {
	uint32_t size;
	/* Equal for nodes that share a kernel and a network namespace, whatever their names. */
	uint8_t id[KVL_HOST_ID_BYTES];
	char name[64];
	char address[256]; /* at which the job's other nodes reach it, with no port */
};

/* Describes the host of the server with that rank, or of KVL_THIS_NODE. Set `size` first. */
KVL_API int kvl_get_host(kvl_node *node, int server, struct kvl_host *host);

/*
 * Gives a string that is the same on all of this job's workers, and differs for every other purpose
 * and job. It can authenticate their own connections, or be the token of a job that they start. It
 * is never sent, and doesn't reveal the job's token, but it is only as secret as that is.
 */
KVL_API int kvl_derive_secret(kvl_node *node, const char *purpose, char secret[KVL_SECRET_TEXT]);

/* One of the kernel's counters: for a connection over TCP, and for the whole port over RDMA. */
struct kvl_device_counter {
	char name[40];
	uint64_t value;
	uint32_t is_retry; /* it counts what this end sent again; the others are signs of why */
	uint32_t reserved;
};

/* What lies under one end of a link. Whatever is unknown, or has no meaning on shm, is zero. */
struct kvl_link_end {
	uint32_t size;
	uint32_t megabits; /* per second */
	uint32_t mtu;
	uint32_t emulated; /* the device is Soft-RoCE */
	char host[64], address[64];
	char device[64]; /* "eth0", or "mlx5_0:1" with the port */
	uint32_t counter_count, reserved;
	struct kvl_device_counter counters[24];
	char firmware[64]; /* the device's version of it */
	char driver[64];   /* its name and version, or the kernel's: "mlx5_core 6.12.9" */
	char gid[48];      /* that an RDMA link sends from, written as an IPv6 address */
};

/*
 * Describes both ends of a worker's link to a lane, numbered as by kvl_counters. Set their `size`
 * first. It is slow, and unless `lane` is NULL it waits for that server. With NULL it also takes a
 * group's link to another worker. Any other number gives -ENOENT.
 */
KVL_API int kvl_link_ends(kvl_node *node, size_t link, struct kvl_link_end *own,
			  struct kvl_link_end *lane);

/* The number of the link to the lane with that stripe of the key, or -ENOENT past the last. */
KVL_API int kvl_key_link(kvl_key *key, size_t stripe);

#endif
