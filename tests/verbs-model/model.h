/*
 * A strict model of libibverbs and librdmacm, as a test sees it.
 * docs/internals/testing.md has the rules.
 *
 * Each test of a program that links the model gets a fabric of its own, whose profile follows from
 * $VERBS_MODEL_SEED and the test's name. A broken rule fails the test.
 */
#pragma once

#include <stdatomic.h>

#include "../conformance/support.h"

/* A call that is refused, or something that happens on the fabric. */
enum fault {
	FAULT_NONE,
	/* Calls */
	FAULT_QUERY_DEVICE,
	FAULT_QUERY_PORT,
	FAULT_ALLOC_PD,
	FAULT_REG_MR,
	FAULT_CREATE_COMP_CHANNEL,
	FAULT_CREATE_CQ,
	FAULT_CREATE_QP,
	FAULT_RELEASE,
	FAULT_POST_SEND,
	FAULT_POST_RECV,
	FAULT_POLL_CQ,
	FAULT_REQ_NOTIFY_CQ,
	FAULT_GET_CQ_EVENT,
	FAULT_GET_ASYNC_EVENT,
	FAULT_CREATE_EVENT_CHANNEL,
	FAULT_GET_CM_EVENT,
	FAULT_CREATE_ID,
	FAULT_SET_OPTION,
	FAULT_BIND_ADDR,
	FAULT_LISTEN,
	FAULT_RESOLVE_ADDR,
	FAULT_RESOLVE_ROUTE,
	FAULT_CONNECT,
	FAULT_ACCEPT,
	FAULT_NOTIFY,
	FAULT_DISCONNECT,
	/* Events of rdma_cm */
	FAULT_ADDR_ERROR,
	FAULT_ROUTE_ERROR,
	FAULT_UNREACHABLE,
	FAULT_CONNECT_ERROR,
	/* Under a work request */
	FAULT_CUT_CABLE,
	FAULT_BAD_COMPLETION,
	FAULT_QP_FATAL,
	FAULT_CQ_ERR,
	FAULT_DEVICE_FATAL,
	FAULT_DEVICE_REMOVAL,
	FAULT_KINDS
};

enum { MAX_MODEL_DEVICES = 2, ANY_TRAFFIC_CLASS = -1 };

/* A test may change it before its first job. It starts with no fault. */
struct profile {
	uint64_t seed;
	unsigned devices;
	uint32_t max_message;
	unsigned lateness_us; /* of a usual step of the card; some take eight times as long */
	unsigned retry_ms;   /* until a lost request fails: far less than on a card, to save time */
	bool purges;         /* destroying a queue pair removes its completions, as mlx5 does */
	bool old_kernel;     /* which needs ibv_fork_init */
	bool limits_memlock; /* to RLIMIT_MEMLOCK, whatever the process's capabilities */
	int traffic_class;   /* the only one that is lossless */

	enum fault fault;
	unsigned fault_turn;      /* it strikes at this chance, counted from 1 over all processes */
	bool fault_hits_acceptor; /* and not either end, if it strikes under a work request */
	bool fault_lasts;         /* and from then on in that process, if it is a call */
};

/* What the card has done so far. */
struct card_counters {
	_Atomic uint64_t requests;
	_Atomic uint64_t reads_out_of_order, writes_before_reads;
	_Atomic uint64_t faults, memlock_refusals;
};

struct profile *verbs_model_profile(void);
const struct card_counters *verbs_model_counters(void);
const char *verbs_model_fault_name(enum fault fault);
/* Sets the fault, and draws when it strikes. */
void verbs_model_plan_fault(enum fault fault, uint64_t *random);
/* Returns once the card has carried out every request that it can, from any process. */
void verbs_model_drain(void);
