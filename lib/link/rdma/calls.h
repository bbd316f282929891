/*
 * Verbs and rdma_cm under their usual names, once library.h has loaded them. A function that isn't
 * here fails to link. Posting, polling and arming are inline in verbs.h, and call the provider.
 */
#pragma once

#include <string.h>

#include "link/rdma/library.h"

#define LOADED(name) atomic_load_explicit(&kvi_rdma_core.call_##name, memory_order_relaxed)

#define ibv_ack_async_event LOADED(ibv_ack_async_event)
#define ibv_ack_cq_events LOADED(ibv_ack_cq_events)
#define ibv_alloc_pd LOADED(ibv_alloc_pd)
#define ibv_close_device LOADED(ibv_close_device)
#define ibv_create_ah LOADED(ibv_create_ah)
#define ibv_create_comp_channel LOADED(ibv_create_comp_channel)
#define ibv_create_cq LOADED(ibv_create_cq)
#define ibv_create_qp LOADED(ibv_create_qp)
#define ibv_dealloc_pd LOADED(ibv_dealloc_pd)
#define ibv_dereg_mr LOADED(ibv_dereg_mr)
#define ibv_destroy_ah LOADED(ibv_destroy_ah)
#define ibv_destroy_comp_channel LOADED(ibv_destroy_comp_channel)
#define ibv_destroy_cq LOADED(ibv_destroy_cq)
#define ibv_destroy_qp LOADED(ibv_destroy_qp)
#define ibv_event_type_str LOADED(ibv_event_type_str)
#define ibv_fork_init LOADED(ibv_fork_init)
#define ibv_free_device_list LOADED(ibv_free_device_list)
#define ibv_get_async_event LOADED(ibv_get_async_event)
#define ibv_get_cq_event LOADED(ibv_get_cq_event)
#define ibv_get_device_list LOADED(ibv_get_device_list)
#define ibv_get_device_name LOADED(ibv_get_device_name)
#define ibv_is_fork_initialized LOADED(ibv_is_fork_initialized)
#define ibv_modify_qp LOADED(ibv_modify_qp)
#define ibv_open_device LOADED(ibv_open_device)
#define ibv_query_device LOADED(ibv_query_device)
#define ibv_query_ece LOADED(ibv_query_ece)
#define ibv_query_pkey LOADED(ibv_query_pkey)
#define ibv_set_ece LOADED(ibv_set_ece)
#define ibv_wc_status_str LOADED(ibv_wc_status_str)
#define rdma_ack_cm_event LOADED(rdma_ack_cm_event)
#define rdma_create_event_channel LOADED(rdma_create_event_channel)
#define rdma_create_id LOADED(rdma_create_id)
#define rdma_destroy_event_channel LOADED(rdma_destroy_event_channel)
#define rdma_destroy_id LOADED(rdma_destroy_id)
#define rdma_get_cm_event LOADED(rdma_get_cm_event)
#define rdma_resolve_addr LOADED(rdma_resolve_addr)
#define rdma_resolve_route LOADED(rdma_resolve_route)
#define rdma_set_option LOADED(rdma_set_option)

/* These three are inline in verbs.h too, but there they name a symbol of the library. */

#undef ibv_reg_mr
#define ibv_reg_mr(pd, address, length, access)                                                    \
	LOADED(ibv_reg_mr_iova2)(pd, address, length, (uintptr_t)(address), access)

#define ibv_query_gid_ex(verbs, port, index, entry, flags)                                         \
	LOADED(_ibv_query_gid_ex)(verbs, port, index, entry, flags, sizeof(*(entry)))

/* It fills in the fields up to `flags`. */
#undef ibv_query_port
#define ibv_query_port(verbs, port, attributes)                                                    \
	LOADED(ibv_query_port)(verbs, port, memset(attributes, 0, sizeof(*(attributes))))
