/*
 * A port's tables. Their indexes differ from host to host, so only GIDs and partition keys travel,
 * and each end looks up its own.
 */
#include <endian.h>

#include "link/rdma/internal.h"

enum { FULL_MEMBER = 0x8000 };

static bool read_gid(const struct port_handle *port, int index, struct ibv_gid_entry *entry)
{
	return index < port->attributes.gid_tbl_len &&
	       ibv_query_gid_ex(port->verbs, port->number, index, entry, 0) == 0;
}

/* A subnet manager that routes between subnets gives out a second GID, with a floating LID. */
static int find_infiniband_gid(const struct port_handle *port, struct ibv_gid_entry *entry)
{
	if (read_gid(port, 1, entry) && gid_floating_lid(entry->gid.raw))
		return 1;
	return read_gid(port, 0, entry) ? 0 : -1;
}

static int find_roce_gid(const struct port_handle *port, const struct ip *ip, unsigned version,
			 struct ibv_gid_entry *entry)
{
	for (int index = 0; index < port->attributes.gid_tbl_len; index++)
		if (read_gid(port, index, entry) && roce_version_of(entry) == version &&
		    memcmp(&entry->gid, ip, GID_BYTES) == 0)
			return index;
	return -1;
}

int kvi_rdma_find_gid(const struct port_handle *port, const struct ip *ip, unsigned roce_version,
		      uint8_t gid[GID_BYTES], int *index)
{
	const char *name = ibv_get_device_name(port->verbs->device);
	struct ibv_gid_entry entry;

	*index = roce_version ? find_roce_gid(port, ip, roce_version, &entry)
			      : find_infiniband_gid(port, &entry);
	if (*index < 0 && roce_version)
		return kvi_fail(
			-EADDRNOTAVAIL,
			"%s:%u has no GID of RoCE v%u for %s: check roce_version at both ends",
			name, port->number, roce_version, kvi_ip_text(ip).text);
	if (*index < 0)
		return kvi_fail(-EADDRNOTAVAIL, "%s:%u has no GID", name, port->number);
	memcpy(gid, &entry.gid, GID_BYTES);
	return 0;
}

/* 0 for an empty entry. */
static uint16_t read_partition(const struct port_handle *port, int index)
{
	__be16 key;

	return ibv_query_pkey(port->verbs, port->number, index, &key) ? 0 : be16toh(key);
}

uint16_t kvi_rdma_first_partition(const struct port_handle *port)
{
	return read_partition(port, 0);
}

/* Two limited members can't talk, so a full membership is better. */
int kvi_rdma_find_partition(const struct port_handle *port, uint16_t partition, int *index)
{
	*index = -1;
	for (int i = 0; i < port->attributes.pkey_tbl_len; i++) {
		uint16_t key = read_partition(port, i);

		if (!(key & ~FULL_MEMBER) || (key | FULL_MEMBER) != (partition | FULL_MEMBER))
			continue;
		*index = i;
		if (key & FULL_MEMBER)
			break;
	}
	if (*index >= 0)
		return 0;
	return kvi_fail(
		-EADDRNOTAVAIL,
		"%s:%u isn't in partition %#06x: set `partition` to one that both hosts are in",
		ibv_get_device_name(port->verbs->device), port->number, partition);
}
