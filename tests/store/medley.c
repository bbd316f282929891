/*
 * Members and observers make random ops of every kind at once. Each treats all elements of a key
 * alike, so the key must stay uniform, and none may hang or be taken for a deadlock.
 */
#include "store.h"

#define BYTES (2 * STRIPED_BYTES)

enum { MEMBERS = 3, OBSERVERS = 2, EPOCHS = 4, BATCHES = 10, BATCH = 4, ROWS_BYTES = 256 };
enum { SYNC_VALUE, SYNC_TABLE, ASYNC_VALUE, ASYNC_TABLE, PACED_VALUE, PACED_TABLE, KEYS };

struct medley {
	struct process *self;
	bool is_member;
	uint64_t own, common; /* random states; the members share the second */
	kvl_key *keys[KEYS];
	int32_t *sources[BATCH], *results[BATCH];
};

static size_t bytes_of(int key)
{
	return key % 2 ? ROWS_BYTES : BYTES;
}

static kvl_key *declare_key(struct process *self, int key)
{
	return declare(self->node,
		       INT_KEY(formatted("key %d", key), key % 2 ? 4 : BYTES,
			       .flags = key % 2 ? KVL_KEY_TABLE : KVL_KEY_NEEDS_INIT,
			       .mode = key < ASYNC_VALUE ? KVL_MODE_SYNC : KVL_MODE_ASYNC,
			       .update = KVL_UPDATE_ADD, .staleness = key < PACED_VALUE ? 0 : 2));
}

/* Members must make the same rounds and the same number of paced pushes; the rest is free. */
static uint32_t choose_kind(struct medley *medley, int key)
{
	bool is_free = key == ASYNC_VALUE || key == ASYNC_TABLE ||
		       (!medley->is_member && key >= PACED_VALUE);
	uint64_t dice = next_random(&medley->own);

	if (is_free ? dice & 8 : medley->is_member && next_random(&medley->common) & 8)
		return dice & 1 ? KVL_OP_PUSH : KVL_OP_PUSHPULL;
	if (dice & 2)
		return KVL_OP_PULL;
	return dice & 1 || key % 2 ? KVL_OP_SET : KVL_OP_SET_ONCE;
}

/* Often on one key, so that its ops are in flight together. */
static void run_batch(struct medley *medley, int key)
{
	struct kvl_op ops[BATCH];
	int keys[BATCH];

	for (int i = 0; i < BATCH; i++) {
		if (next_random(&medley->common) % 3 == 0)
			key = (key + 1) % KEYS;
		keys[i] = key;
		fill_ints(medley->sources[i], bytes_of(key), (int32_t)next_random(&medley->own));
		ops[i] = KVL_OP(.kind = choose_kind(medley, key), .key = medley->keys[key],
				.src = medley->sources[i], .dst = medley->results[i],
				.bytes = bytes_of(key));
	}
	CHECK_OK(kvl_submit(medley->self->node, ops, BATCH, NULL));
	for (int i = 0; i < BATCH; i++)
		if (keys[i] < ASYNC_VALUE &&
		    (ops[i].kind == KVL_OP_PULL || ops[i].kind == KVL_OP_PUSHPULL))
			CHECK_INTS(medley->results[i], bytes_of(keys[i]), medley->results[i][0]);
}

static void run_epoch(struct medley *medley)
{
	kvl_node *node = medley->self->node;

	for (int batch = 0; batch < BATCHES; batch++) {
		uint64_t dice = next_random(&medley->own);
		const struct kvl_updater *updater =
			KVL_UPDATER(.kind = dice & 1 ? KVL_UPDATE_ADD : KVL_UPDATE_ASSIGN);

		run_batch(medley, (int)(next_random(&medley->common) % KEYS));
		if (dice % 3 == 0)
			CHECK_OK(kvl_set_updater(medley->keys[ASYNC_VALUE + (dice >> 8) % 4],
						 updater, NULL));
		if (dice % 5 == 0)
			CHECK_OK(kvl_clear_rows(medley->keys[SYNC_TABLE + (dice >> 8) % 3 * 2]));
		if (dice % 7 == 0) {
			kvl_key *brief = declare(node, INT_KEY("brief", BYTES));
			int status = kvl_drop(node, "brief");

			CHECK(!status || status == -ENOENT);
			CHECK_OK(kvl_undeclare(brief));
		}
		if (medley->is_member && batch == BATCHES / 2)
			CHECK_OK(kvl_save(node, in_scratch("run"), NULL, 0));
	}
}

static void run_on_every_key(const struct medley *medley, uint32_t kind)
{
	int32_t *array = medley->results[0];

	for (int key = 0; key < KEYS; key++) {
		CHECK_OK(kvl_submit(medley->self->node,
				    &KVL_OP(.kind = kind, .key = medley->keys[key], .src = array,
					    .dst = array, .bytes = bytes_of(key)),
				    1, NULL));
		CHECK_INTS(array, bytes_of(key), array[0]);
	}
}

static void play(struct process *self)
{
	uint64_t seed = *(const uint64_t *)self->argument;
	struct medley medley = {.self = self,
				.is_member = self->rank < MEMBERS,
				.own = seed * 100 + (uint64_t)self->rank + 1,
				.common = seed + (self->rank < MEMBERS ? 0 : (uint64_t)self->rank)};

	for (int key = 0; key < KEYS; key++)
		medley.keys[key] = declare_key(self, key);
	for (int i = 0; i < BATCH; i++) {
		medley.sources[i] = alloc_ints(self->node, BYTES, 0);
		medley.results[i] = alloc_ints(self->node, BYTES, 0);
	}
	if (self->rank == 0)
		run_on_every_key(&medley, KVL_OP_SET);
	for (int epoch = 0; epoch < EPOCHS; epoch++) {
		run_epoch(&medley);
		CHECK_OK(kvl_barrier(self->node));
		run_on_every_key(&medley, KVL_OP_PULL);
		CHECK_OK(kvl_barrier(self->node));
	}
}

TEST_ON(ON_HOST, keys_stay_uniform_under_a_medley_of_ops)
{
	static const struct job_plan plans[] = {
		{.servers = 2, .options = "lanes=2"},
		{.options = "lanes=3"},
		{.servers = 1, .options = "lanes=1"},
	};

	for (uint64_t seed = 1; seed <= ARRAY_SIZE(plans); seed++) {
		struct job_plan plan = plans[seed % ARRAY_SIZE(plans)];

		plan.workers = MEMBERS + OBSERVERS;
		plan.body = play;
		plan.argument = &seed;
		make_scratch();

		struct job *job = job_create(&plan);

		if (plan.servers)
			job_spawn_services(job);
		for (int rank = 0; rank < plan.workers; rank++)
			job_spawn(job, PROCESS(.rank = rank,
					       .options = rank < MEMBERS ? NULL : "observer=on"));
		job_finish(job);
	}
}
