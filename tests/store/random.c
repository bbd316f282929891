/* Seeded sequences of everything that changes the store. Every worker draws the same one. */
#include "store.h"

enum { KEYS = 6 };

struct sequence {
	kvl_node *node;
	uint64_t random;
	struct mirror keys[KEYS], saved[KEYS];
	uint64_t saves;
};

static uint64_t below(struct sequence *sequence, uint64_t limit)
{
	return next_random(&sequence->random) % limit;
}

/* No 16-bit key without a master copy: its roundings would drift from the mirror's. */
static void open_key(struct sequence *sequence, size_t index)
{
	static const uint32_t dtypes[] = {KVL_F32, KVL_F32, KVL_F64, KVL_F16, KVL_BF16};
	struct kvl_key_spec spec = *KVL_KEY(.name = formatted("key %zu", index));
	size_t rows = index % 2 ? 1 + below(sequence, 200) : 0;

	spec.dtype = dtypes[below(sequence, ARRAY_SIZE(dtypes))];
	spec.mode = index / 2 % 2 ? KVL_MODE_ASYNC : KVL_MODE_SYNC;
	spec.reduce = KVL_REDUCE_SUM + below(sequence, 2);
	spec.flags = dtype_size(spec.dtype) == 2 ? KVL_KEY_MASTER_COPY : 0;
	spec.count = 1 + below(sequence, rows ? 40 : 3000);
	if (rows) {
		spec.flags |= KVL_KEY_TABLE;
		spec.init_range = (double)below(sequence, 2);
	} else if (index == 0) {
		spec.count += STRIPED_BYTES / dtype_size(spec.dtype);
	}
	sequence->keys[index] = mirror_open(sequence->node, &spec, rows);
}

static struct change random_change(struct sequence *sequence, const struct mirror *key)
{
	struct change change = {.seed = below(sequence, 1 << 20)};

	change.memory = below(sequence, MEMORY_KINDS);
	if (below(sequence, 4) == 0)
		change.absent = below(sequence, 8);
	if (key->spec.flags & KVL_KEY_TABLE) {
		change.units = 1 + below(sequence, below(sequence, 2) ? 4 : 300);
	} else if (below(sequence, 2)) {
		change.first = below(sequence, key->units);
		change.units = 1 + below(sequence, key->units - change.first);
	}
	return change;
}

static void save(struct sequence *sequence)
{
	sequence->saves++;
	CHECK_OK(kvl_save(sequence->node, in_scratch("run"), &sequence->saves, sizeof(uint64_t)));
	for (size_t i = 0; i < KEYS; i++) {
		free(sequence->saved[i].cells);
		sequence->saved[i] = mirror_copy(&sequence->keys[i]);
	}
}

static void restore(struct sequence *sequence)
{
	uint64_t blob = 0;

	CHECK_OK(kvl_restore(sequence->node, in_scratch("run"), &blob, &(size_t){sizeof(blob)}));
	CHECK_EQ(blob, sequence->saves);
	for (size_t i = 0; i < KEYS; i++) {
		free(sequence->keys[i].cells);
		sequence->keys[i] = mirror_copy(&sequence->saved[i]);
	}
}

static void take_a_turn(struct sequence *sequence)
{
	struct mirror *key = &sequence->keys[below(sequence, KEYS)];
	struct change change = random_change(sequence, key);
	struct kvl_updater updater = updater_form(below(sequence, UPDATER_FORMS), change.seed);
	uint64_t percent = below(sequence, 100);

	if (percent < 2)
		save(sequence);
	else if (percent < 5)
		restore(sequence);
	else if (percent < 20)
		mirror_set_updater(key, &updater);
	else if (percent < 30)
		mirror_set(key, &change);
	else if (percent < 40)
		mirror_check(key);
	else
		mirror_push(key, &change);
}

static void run_sequence(struct process *self)
{
	struct sequence sequence = {self->node, .random = *(const uint64_t *)self->argument};

	for (size_t i = 0; i < KEYS; i++)
		open_key(&sequence, i);
	save(&sequence);
	for (int turn = 0; turn < (test_is_on(ON_RDMA) ? 150 : 300); turn++)
		take_a_turn(&sequence);
	for (size_t i = 0; i < KEYS; i++) {
		mirror_check(&sequence.keys[i]);
		mirror_close(&sequence.keys[i]);
		free(sequence.saved[i].cells);
	}
}

TEST(random_sequences_of_ops_saves_and_restores_match_the_mirror)
{
	for (uint64_t seed = 1; seed <= (test_is_on(ON_RDMA) ? 1 : 3); seed++) {
		note("seed %" PRIu64, seed);
		make_scratch();
		run_with_drift(JOB(.workers = 2 + seed / 3 % 2, .servers = 1 + seed % 3,
				   .options = seed % 3 ? "" : "lanes=3", .body = run_sequence,
				   .argument = &seed));
	}
}
