/*
 * READs and WRITEs of bulk data, in segments.
 *
 * A frame that is posted behind a WRITE needn't wait for its completion: the frame's receive
 * completion shows that the WRITE's data is there too, even with relaxed ordering. If the WRITE's
 * acknowledgement is lost, the peer knows the packets that are sent again for duplicates, and
 * touches no memory. So only their source must be kept.
 *
 * Many peers can answer READs at once, each at the rate of the one port that they all send to. So
 * the links of a port take turns, a segment each, under one budget of bytes in flight.
 */
#pragma once

#include "link/rdma/sends.h"

/* Starts the accounts of a new queue pair. */
void kvi_rdma_transfers_start(struct rdma_link *link);
/* Of any of the NIC's links. */
void kvi_rdma_add_reads(struct rdma_nic *nic, struct batch *batch);
void kvi_rdma_add_writes(struct rdma_link *link, struct batch *batch);
/* Sends complete in order, so one completion speaks for the unsignalled ones before it. */
void kvi_rdma_sends_completed(struct rdma_link *link, uint16_t sequence);
