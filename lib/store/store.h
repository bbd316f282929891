/*
 * A store holds one stripe of a key, and knows what each op does to it. It knows nothing of the
 * network or of the order of ops, and takes no lock: one lane owns it.
 */
#pragma once

#include "checkpoint/checkpoint.h"
#include "mem/barrier.h"
#include "store/context.h"
#include "sum/sink.h"
#include "wire/control.h"
#include "wire/record.h"

/* One worker's request, as a store sees it. */
struct store_request {
	const struct request_record *record;
	unsigned rank;

	/* From `check`. */
	struct request_sizes sizes;
	struct span part; /* the stripe's, of the request's range */
	bool contributes; /* to what the op writes */
	bool buffered;    /* it is of no use in chunks, so it is staged whole and goes to `apply` */

	uint64_t claim; /* the credit for rows that it spends, until that is settled */

	uint64_t number;            /* for its reply */
	char *input, *result;       /* if it is buffered or inline */
	const uint32_t *places;     /* of its rows in `result`; NULL if they are in order */
	struct store_request *next; /* of the same round, in rank order */
};

struct store {
	const struct store_ops *ops;
	struct store_context *context;
	struct spec spec;
	struct span span; /* of the whole value; for a table, the stripe's index and their number */
	struct span hashes; /* of a table's rows */
	bool written;       /* by any set, push or restore */
	bool assigns;       /* a push replaces what it holds */

	/* Where a worker may read it without the lane, if anywhere. */
	const struct region *region;
	char *value;
	/* Changes before the value does, so that the worker can check such a read. */
	volatile uint64_t *version;
};

/* Before any write to a value that workers may be reading by themselves. */
static inline void store_begin_write(const struct store *store)
{
	if (!store->version)
		return;
	*store->version += 1;
	dma_store_barrier();
}

enum { MAX_STORE_SHARDS = 2 * HOLDING_COUNT };

/* A saved key, and a server's stripes of it. */
struct restoration {
	struct reader *reader;
	const struct saved_key *saved;
	const struct custom_updater *custom;
	struct store *const *stores; /* a table's by rising hashes */
	size_t count;
};

/* From `apply`: it has done a slice of the work. */
enum { STORE_MORE = 1 };

/* In an op, `first` leads its requests, and `inputs` of those contribute. */
struct store_ops {
	size_t size; /* of the store's struct, which starts with a struct store */
	int (*init)(struct store *store);
	/* Also after `init` has failed. */
	void (*free)(struct store *store);

	/* Checks a peer's record, and describes it. -EPROTO. */
	int (*check)(const struct store *store, struct store_request *request);
	/* For an op that isn't buffered: says where the engine reduces it to, or reads it from. */
	void (*bind)(struct store *store, const struct store_request *first, uint32_t inputs,
		     struct sink *sink);
	/*
	 * Carries out a buffered op, and fills in the results. After STORE_MORE, call it again for
	 * the same op before any other. A failure changes nothing, except that after -ENOMEM in a
	 * write, whose memory was reserved, the store can only be freed.
	 */
	int (*apply)(struct store *store, struct store_request *first, uint32_t inputs);
	/* Before a buffered request is answered: frees what was reserved for it. */
	void (*settle)(struct store *store, struct store_request *request, bool was_applied);
	/* Frees what was reserved for a worker that has gone. A checkpoint may be under way. */
	void (*forget)(struct store *store, unsigned rank);

	/* The rest run on another thread, while nothing writes the store. */

	/* Returns how many shards. With `only_changes`, some may lie in the server's base. */
	size_t (*snapshot)(const struct store *store, bool only_changes, struct shard *shards);
	/* Optional: a snapshot of all that it has is now the server's base. */
	void (*rebase)(struct store *store);

	/* Adds how much more memory the stores would take once restored, which may be less. */
	int (*measure)(const struct restoration *key, int64_t *growth);
	/* Before `restore`: frees what that would replace. */
	void (*vacate)(struct store *store);
	/* Each takes its part, however the key was cut when saved. An error leaves them undefined.
	 */
	int (*restore)(const struct restoration *key);
};

extern const struct store_ops kvi_dense_store, kvi_table_store;

/* Close it whatever this returns, after its stores are freed. */
int kvi_store_context_open(struct store_context *context);
void kvi_store_context_close(struct store_context *context);

/* Of the kind that the spec asks for. Mapping and registering its memory may take long. */
int kvi_store_create(struct store_context *context, const struct control_create *order,
		     struct store **created);
/* Harmless on NULL. */
void kvi_store_free(struct store *store);

/* -EINVAL, naming both, if the saved key can't become this one. */
int kvi_store_check_saved(const struct store *store, const struct saved_key *saved);
