/*
 * rdma-core is loaded when RDMA is first looked for, so that a host without it can use the other
 * links. It is never bundled: its providers must match it, and they belong to the host.
 */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdatomic.h>

/* Each function with its symbol's version, which fixes the layout of its arguments. */
#define VERBS_FUNCTIONS(X)                                                                         \
	X(ibv_ack_async_event, "IBVERBS_1.1")                                                      \
	X(ibv_ack_cq_events, "IBVERBS_1.1")                                                        \
	X(ibv_alloc_pd, "IBVERBS_1.1")                                                             \
	X(ibv_close_device, "IBVERBS_1.1")                                                         \
	X(ibv_create_ah, "IBVERBS_1.1")                                                            \
	X(ibv_create_comp_channel, "IBVERBS_1.0")                                                  \
	X(ibv_create_cq, "IBVERBS_1.1")                                                            \
	X(ibv_create_qp, "IBVERBS_1.1")                                                            \
	X(ibv_dealloc_pd, "IBVERBS_1.1")                                                           \
	X(ibv_dereg_mr, "IBVERBS_1.1")                                                             \
	X(ibv_destroy_ah, "IBVERBS_1.1")                                                           \
	X(ibv_destroy_comp_channel, "IBVERBS_1.0")                                                 \
	X(ibv_destroy_cq, "IBVERBS_1.1")                                                           \
	X(ibv_destroy_qp, "IBVERBS_1.1")                                                           \
	X(ibv_event_type_str, "IBVERBS_1.1")                                                       \
	X(ibv_fork_init, "IBVERBS_1.1")                                                            \
	X(ibv_free_device_list, "IBVERBS_1.1")                                                     \
	X(ibv_get_async_event, "IBVERBS_1.1")                                                      \
	X(ibv_get_cq_event, "IBVERBS_1.1")                                                         \
	X(ibv_get_device_list, "IBVERBS_1.1")                                                      \
	X(ibv_get_device_name, "IBVERBS_1.1")                                                      \
	X(ibv_is_fork_initialized, "IBVERBS_1.13")                                                 \
	X(ibv_modify_qp, "IBVERBS_1.1")                                                            \
	X(ibv_open_device, "IBVERBS_1.1")                                                          \
	X(ibv_query_device, "IBVERBS_1.1")                                                         \
	X(ibv_query_ece, "IBVERBS_1.10")                                                           \
	X(ibv_query_pkey, "IBVERBS_1.1")                                                           \
	X(ibv_query_port, "IBVERBS_1.1")                                                           \
	X(ibv_reg_mr_iova2, "IBVERBS_1.8")                                                         \
	X(ibv_set_ece, "IBVERBS_1.10")                                                             \
	X(ibv_wc_status_str, "IBVERBS_1.1")                                                        \
	X(_ibv_query_gid_ex, "IBVERBS_1.11")

#define CM_FUNCTIONS(X)                                                                            \
	X(rdma_ack_cm_event, "RDMACM_1.0")                                                         \
	X(rdma_create_event_channel, "RDMACM_1.0")                                                 \
	X(rdma_create_id, "RDMACM_1.0")                                                            \
	X(rdma_destroy_event_channel, "RDMACM_1.0")                                                \
	X(rdma_destroy_id, "RDMACM_1.0")                                                           \
	X(rdma_get_cm_event, "RDMACM_1.0")                                                         \
	X(rdma_resolve_addr, "RDMACM_1.0")                                                         \
	X(rdma_resolve_route, "RDMACM_1.0")                                                        \
	X(rdma_set_option, "RDMACM_1.0")

/* Threads that load at once store the same values, so there is no lock for a fork to leave held. */
struct rdma_core {
#define X(name, version) _Atomic(__typeof__(name) *) call_##name;
	VERBS_FUNCTIONS(X)
	CM_FUNCTIONS(X)
#undef X
};

extern struct rdma_core kvi_rdma_core;

/* Each fills in its library's functions for good, or fails and says what to install. */
int kvi_rdma_load_verbs(void);
int kvi_rdma_load_cm(void);
