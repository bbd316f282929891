/*
 * A job on the model, with at most one mishap. With none, every sum must be right. With one, each
 * op is right, or fails with a message that names a node; nothing may crash, hang or leak.
 */
#pragma once

#include "model.h"

enum mishap { CALM, SMALL_MEMLOCK, STOPPED_PROCESS, KILLED_PROCESS, FAULT /* the profile's */ };

enum work { KEYS, GROUPS, STORES /* objects, and the upkeep of tables */ };

struct scenario {
	uint64_t random;
	enum mishap mishap;
	int workers, servers;
	bool may_fall_back; /* to TCP; not in a joint job */
	bool is_elastic;
	enum work work;
	uint64_t object_bytes; /* that a server has room for, if not 0 */
	uint32_t queue_depth;
	uint64_t memlock;
	char options[200];
};

enum outcome { RIGHT, FALLBACK, NAMED_ERROR };

enum outcome run_scenario(const struct scenario *plan);

/* In a process of the job: transport=auto then goes on from shm to RDMA, as between two hosts. */
void forbid_shared_memory(void);
/* Likewise, if the profile `limits_memlock`. */
void limit_memlock(uint64_t bytes);
/* In a process of the job, while kvl_error() has the failure's text. */
void check_failure(struct process *self, int status);
/* In a worker. False if the job has failed. */
bool send_burst(struct process *self);
void use_stores(struct process *self, bool may_be_full);
