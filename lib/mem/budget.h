/*
 * How much a server may hold. The kernel maps far more than it can back, and kills the process that
 * comes to touch it, so a server counts what it has promised and refuses in time.
 */
#pragma once

#include <stdatomic.h>

#include "base/text.h"

/* A process's own limits also count what nobody touches, such as the stacks of its threads. */
enum memory_measure { MEMORY_RESIDENT, MEMORY_MAPPED, MEMORY_WRITABLE };

struct memory_limit {
	uint64_t bytes;
	const char *source; /* for messages */
	enum memory_measure measure;
};

struct budget {
	struct memory_limit limit;
	uint64_t usual;           /* the limit, less what the server should need for all else */
	_Atomic uint64_t allowed; /* that, unless it is stretched */
	_Atomic uint64_t shortfall,
		unmeasured; /* what it needs besides; taken since that was seen */
	_Atomic uint64_t held;
	_Atomic uint64_t passing; /* for large requests that are on their way */
};

/* The least of the host's memory, the cgroup's limit and the process's own. */
struct memory_limit kvi_memory_limit(void);
/* The least on the way up from this process's cgroup, or UINT64_MAX. `root` is "" outside tests. */
uint64_t kvi_cgroup_memory_limit(const char *root);

/* Whether so many more bytes, once touched, would leave this process within that limit. */
bool kvi_memory_can_hold(uint64_t bytes);
/* malloc, for a size that a peer chose: NULL unless it can hold them. */
void *kvi_memory_allocate(uint64_t bytes);

/* `reserved` is what the server is known to need beside its keys. */
void kvi_budget_init(struct budget *budget, struct memory_limit limit, uint64_t reserved);
/* From any thread. -ENOMEM, with the figures; `what` is for that message. */
int kvi_budget_take(struct budget *budget, uint64_t bytes, const char *what);
/* Likewise, with no message. */
bool kvi_budget_try(struct budget *budget, uint64_t bytes);
/* For what can no longer be refused: it may also take what the server keeps for all else. */
int kvi_budget_overdraw(struct budget *budget, uint64_t bytes);
/* Keeps other threads from memory that is about to be freed and taken again. Give it back. */
void kvi_budget_pin(struct budget *budget, uint64_t bytes);
/* For a request that is held only while it is applied, and so may use half of that margin. */
int kvi_budget_expect(struct budget *budget, uint64_t bytes);
void kvi_budget_expect_less(struct budget *budget, uint64_t bytes);
/* Allows half of that margin more, and afterwards no longer. What was taken meanwhile stays. */
void kvi_budget_stretch(struct budget *budget);
void kvi_budget_unstretch(struct budget *budget);
/* Under ulimit, what is left follows all that the process maps. This brings it up to date. */
void kvi_budget_measure(struct budget *budget);
uint64_t kvi_budget_left(const struct budget *budget);
void kvi_budget_give(struct budget *budget, uint64_t bytes);
/* "its data has 1 GiB of the 1.9 GiB that it may (its cgroup's limit is 2 GiB)" */
struct phrase kvi_budget_text(const struct budget *budget);
