/*
 * Seeded sequences of every op on a table, against table_model.c. Every worker draws the same one.
 * In each turn one worker, the actor, issues a burst of ops without waiting, and the others join
 * its rounds. Between turns, the last worker takes a few pages of its scans, and now and then
 * all save or restore.
 */
#include "table_model.h"

enum { MAX_BURST = 6, MAX_MEMBERS = 3 };

struct trial {
	uint64_t seed, seeds; /* the first, and how many */
	size_t rows, longest_list;
	int turns;
	bool is_scarce; /* the server has little memory left */
	struct kvl_key_spec spec;
};

/* An op that was issued, and what it must leave at its dst. */
struct pending {
	kvl_request request;
	const char *what;
	void *src, *dst, *expected;
	size_t bytes;
};

/* A scan of all rows, which goes on over many turns. */
struct census {
	uint64_t cursor;
	bool *seen;
};

enum phase { IDLE, IN_DELETIONS, IN_CHANGES };

/* A copy that is kept as docs/tables.md says, also over many turns. */
struct replica {
	enum phase phase;
	bool afresh;
	uint64_t since, next, cursor;
	bool *has;
	char *rows;
};

struct sequence {
	struct process *self;
	const struct trial *trial;
	kvl_key *table;
	struct table_model model, saved; /* which has no rows before the first save */
	uint64_t random;                 /* the same on every worker */
	uint64_t own_random;             /* for what only this one does */
	int turn, actor;

	struct pending pending[MAX_BURST];
	size_t pending_count;
	struct census census;
	struct replica replica;
};

static uint64_t below(uint64_t *random, uint64_t limit)
{
	return next_random(random) % limit;
}

static void *zeroed(size_t bytes)
{
	void *memory = calloc(1, bytes + 1);

	CHECK(memory);
	return memory;
}

/* ---- Lists and rows ------------------------------------------------------------------------- */

/* Half of them come from a few rows, so that ids repeat and candidates are admitted. */
static struct model_list random_list(struct sequence *sequence)
{
	const struct table_model *model = &sequence->model;
	uint64_t *random = &sequence->random;
	size_t count = below(random, below(random, 3) ? sequence->trial->longest_list : 4);
	size_t range = below(random, 2) ? model->size : model->size / 8;
	struct model_list list = {count, zeroed(count * sizeof(size_t)),
				  zeroed(count * model->spec.count * sizeof(float))};

	for (size_t i = 0; i < count; i++)
		list.numbers[i] = (below(random, range) + model->size - 1) % model->size;
	for (size_t i = 0; i < count * model->spec.count; i++)
		list.values[i] = table_model_round(model, (float)(int32_t)next_random(random) /
								  (float)(1U << (24 + i % 7)));
	return list;
}

static void free_list(struct model_list *list)
{
	free(list->numbers);
	free(list->values);
}

static size_t row_bytes(const struct sequence *sequence, uint64_t flags)
{
	return sequence->model.spec.count *
	       dtype_size(flags ? KVL_F32 : sequence->model.spec.dtype);
}

/* As the value or, with an op's flags, as that plane. */
static void encode_row(const struct sequence *sequence, uint64_t flags, const float *row, char *to)
{
	size_t width = sequence->model.spec.count, size = row_bytes(sequence, flags) / width;

	for (size_t i = 0; i < width; i++) {
		float value = flags ? row[i] : table_model_round(&sequence->model, row[i]);

		memcpy(to + i * size, (char *)&value + sizeof(value) - size, size);
	}
}

static const float *plane_in(const struct model_row *row, uint64_t flags)
{
	if (flags == KVL_OP_STATE0 || flags == KVL_OP_STATE1)
		return row->state[flags == KVL_OP_STATE1];
	return row->value;
}

/* ---- Bursts --------------------------------------------------------------------------------- */

static bool is_actor(const struct sequence *sequence)
{
	return sequence->self->rank == sequence->actor;
}

static bool is_sync(const struct sequence *sequence)
{
	return sequence->model.spec.mode == KVL_MODE_SYNC;
}

static struct pending *add_pending(struct sequence *sequence, const char *what, size_t bytes)
{
	struct pending *pending = &sequence->pending[sequence->pending_count++];

	*pending = (struct pending){0, what, zeroed(bytes), zeroed(bytes), zeroed(bytes), bytes};
	return pending;
}

static void submit(struct sequence *sequence, struct pending *pending, struct kvl_op op)
{
	op.key = sequence->table;
	CHECK_OK(kvl_submit(sequence->self->node, &op, 1, &pending->request));
}

static uint64_t *ids_of(const struct sequence *sequence, const struct model_list *list)
{
	uint64_t *ids = zeroed(list->count * sizeof(*ids));

	for (size_t i = 0; i < list->count; i++)
		ids[i] = table_model_id(&sequence->model, list->numbers[i]);
	return ids;
}

/* The model has taken the op already. */
static void issue_on_rows(struct sequence *sequence, uint32_t kind, uint64_t flags,
			  const struct model_list *list)
{
	bool gives = kind != KVL_OP_PULL, gets = kind == KVL_OP_PULL || kind == KVL_OP_PUSHPULL;
	size_t bytes = row_bytes(sequence, flags), width = sequence->model.spec.count;
	struct pending *pending =
		add_pending(sequence, flags ? "a state" : "rows", list->count * bytes);
	uint64_t *ids = ids_of(sequence, list);
	/* Half of the pushes have their rows in reverse. */
	bool is_placed = kind == KVL_OP_PUSH && list->count % 2;
	uint32_t *places = zeroed(list->count * sizeof(*places));

	for (size_t i = 0; i < list->count; i++) {
		places[i] = (uint32_t)(is_placed ? list->count - 1 - i : i);
		encode_row(sequence, flags, list->values + i * width,
			   (char *)pending->src + places[i] * bytes);
		if (gets)
			encode_row(sequence, flags,
				   plane_in(&sequence->model.rows[list->numbers[i]], flags),
				   (char *)pending->expected + i * bytes);
	}
	submit(sequence, pending,
	       KVL_OP(.kind = kind, .flags = flags, .ids = ids, .bytes = pending->bytes,
		      .src = gives ? pending->src : NULL, .dst = gets ? pending->dst : NULL,
		      .places = is_placed ? places : NULL, .src_rows = list->count));
	free(places);
	free(ids);
}

static void push(struct sequence *sequence)
{
	struct model_list lists[MAX_MEMBERS], *own = NULL;
	uint32_t kind = below(&sequence->random, 2) ? KVL_OP_PUSH : KVL_OP_PUSHPULL;
	size_t count = 0;

	for (int rank = 0; rank < sequence->self->job->plan.workers; rank++) {
		if (is_sync(sequence) ? below(&sequence->random, 6) == 0 : rank != sequence->actor)
			continue;
		if (rank == sequence->self->rank)
			own = &lists[count];
		lists[count++] = random_list(sequence);
	}
	if (count)
		table_model_push(&sequence->model, lists, count);
	if (own)
		issue_on_rows(sequence, kind, 0, own);
	else if (is_sync(sequence))
		submit(sequence, add_pending(sequence, "no value", 0), KVL_OP(.kind = KVL_OP_PUSH));
	while (count)
		free_list(&lists[--count]);
}

static void set_or_pull(struct sequence *sequence, uint32_t kind)
{
	static const uint64_t planes[] = {0, KVL_OP_STATE0, KVL_OP_STATE1, KVL_OP_MASTER_COPY};
	struct model_list list = random_list(sequence);
	size_t plane_count = sequence->model.spec.flags & KVL_KEY_MASTER_COPY ? 4 : 3;
	size_t plane = below(&sequence->random, plane_count);

	if (kind == KVL_OP_SET && (plane > 2 || plane > table_model_states(&sequence->model)))
		plane = 0;
	if (kind == KVL_OP_SET)
		table_model_set(&sequence->model, &list, plane);
	if (is_actor(sequence))
		issue_on_rows(sequence, kind, planes[plane], &list);
	free_list(&list);
}

static void delete_rows(struct sequence *sequence)
{
	struct model_list list = random_list(sequence);
	uint64_t *ids = ids_of(sequence, &list);

	table_model_delete(&sequence->model, &list);
	if (is_actor(sequence))
		CHECK_OK(kvl_delete_rows(sequence->table, ids, list.count,
					 &add_pending(sequence, "a deletion", 0)->request));
	free(ids);
	free_list(&list);
}

static void clear(struct sequence *sequence)
{
	table_model_clear(&sequence->model);
	if (is_actor(sequence))
		submit(sequence, add_pending(sequence, "a clearing", 0),
		       KVL_OP(.kind = KVL_OP_CLEAR_ROWS));
}

static void set_updater(struct sequence *sequence)
{
	struct kvl_updater updater = table_model_set_updater(
		&sequence->model, (enum model_updater)below(&sequence->random, MODEL_UPDATERS));

	if (is_actor(sequence) || is_sync(sequence))
		submit(sequence, add_pending(sequence, "an updater", 0),
		       KVL_OP(.kind = KVL_OP_SET_UPDATER, .src = &updater));
}

static void ask_number(struct sequence *sequence, uint32_t kind, const char *what, uint64_t number)
{
	if (!is_actor(sequence))
		return;

	struct pending *pending = add_pending(sequence, what, sizeof(number));

	memcpy(pending->expected, &number, sizeof(number));
	submit(sequence, pending, KVL_OP(.kind = kind, .dst = pending->dst));
}

static void issue_random_op(struct sequence *sequence)
{
	uint64_t percent = below(&sequence->random, 100);

	if (percent < 1)
		clear(sequence);
	else if (percent < 5)
		set_updater(sequence);
	else if (percent < 15)
		set_or_pull(sequence, KVL_OP_SET);
	else if (percent < 30)
		set_or_pull(sequence, KVL_OP_PULL);
	else if (percent < 45)
		delete_rows(sequence);
	else if (percent < 53)
		ask_number(sequence, KVL_OP_COUNT_ROWS, "the count",
			   table_model_count(&sequence->model));
	else if (percent < 56)
		ask_number(sequence, KVL_OP_GET_TABLE_STEP, "the step", sequence->model.step);
	else
		push(sequence);
}

static void finish_burst(struct sequence *sequence)
{
	for (size_t i = 0; i < sequence->pending_count; i++) {
		struct pending *pending = &sequence->pending[i];

		CHECK_OK(kvl_wait(sequence->self->node, pending->request, -1));
		check_bytes(__FILE__, __LINE__,
			    formatted("%s in turn %d", pending->what, sequence->turn), pending->dst,
			    pending->expected, pending->bytes);
		free(pending->src);
		free(pending->dst);
		free(pending->expected);
	}
	sequence->pending_count = 0;
}

/* ---- Readers -------------------------------------------------------------------------------- */

struct page {
	size_t count;
	uint64_t *ids;
};

static struct page new_page(struct sequence *sequence)
{
	size_t room = 1 + sequence->model.size / 40 +
		      below(&sequence->own_random, sequence->model.size / 8);

	return (struct page){room, zeroed(room * sizeof(uint64_t))};
}

static void begin_census(struct sequence *sequence)
{
	sequence->census.cursor = 0;
	for (size_t number = 0; number < sequence->model.size; number++) {
		sequence->census.seen[number] = false;
		sequence->model.rows[number].lasted = sequence->model.rows[number].exists;
	}
}

static void advance_census(struct sequence *sequence)
{
	const struct table_model *model = &sequence->model;
	struct census *census = &sequence->census;
	struct page page = new_page(sequence);

	CHECK_OK(kvl_scan_rows(sequence->table, &census->cursor, page.ids, &page.count));
	for (size_t i = 0; i < page.count; i++) {
		size_t number = table_model_number(model, page.ids[i]);

		CHECK(model->rows[number].exists);
		census->seen[number] = true;
	}
	free(page.ids);
	if (page.count)
		return;
	for (size_t number = 0; number < model->size; number++)
		CHECK(census->seen[number] || !model->rows[number].lasted);
	begin_census(sequence);
}

static void copy_deletions(struct sequence *sequence, struct page *page)
{
	const struct table_model *model = &sequence->model;
	struct replica *replica = &sequence->replica;
	int status = kvl_scan_deletions(sequence->table, replica->since, &replica->cursor,
					page->ids, &page->count);

	replica->afresh = status == -ESTALE;
	if (replica->afresh) {
		/* Any table keeps more deletions than a small trial makes. */
		CHECK(model->cleared > replica->since || model->size > 10000);
		memset(replica->has, 0, model->size);
		page->count = 0;
	} else {
		CHECK_OK(status);
	}
	for (size_t i = 0; i < page->count; i++) {
		size_t number = table_model_number(model, page->ids[i]);

		CHECK(!model->rows[number].exists && model->rows[number].removed > replica->since);
		replica->has[number] = false;
	}
}

static void copy_changes(struct sequence *sequence, struct page *page)
{
	const struct table_model *model = &sequence->model;
	struct replica *replica = &sequence->replica;
	size_t bytes = row_bytes(sequence, 0);
	char *rows = zeroed(page->count * bytes);

	CHECK_OK(replica->afresh
			 ? kvl_scan_rows(sequence->table, &replica->cursor, page->ids, &page->count)
			 : kvl_scan_changes(sequence->table, replica->since, &replica->cursor,
					    page->ids, &page->count));
	CHECK_OK(kvl_pull_rows(sequence->table, page->ids, page->count, rows, page->count * bytes,
			       NULL));
	for (size_t i = 0; i < page->count; i++) {
		size_t number = table_model_number(model, page->ids[i]);

		CHECK(model->rows[number].exists);
		CHECK(replica->afresh || model->rows[number].written > replica->since);
		replica->has[number] = true;
		memcpy(replica->rows + number * bytes, rows + i * bytes, bytes);
	}
	free(rows);
}

static void advance_replica(struct sequence *sequence)
{
	struct replica *replica = &sequence->replica;
	struct page page = new_page(sequence);

	if (replica->phase == IDLE) {
		replica->since = replica->next;
		CHECK_OK(kvl_get_table_step(sequence->table, &replica->next));
		page.count = 0;
	} else if (replica->phase == IN_DELETIONS) {
		copy_deletions(sequence, &page);
	} else {
		copy_changes(sequence, &page);
	}
	if (!page.count) {
		replica->phase = replica->phase == IN_CHANGES ? IDLE : replica->phase + 1;
		replica->cursor = 0;
	}
	free(page.ids);
}

/* After the pass that is under way, one during which nothing changes must leave it exact. */
static void check_replica(struct sequence *sequence)
{
	struct replica *replica = &sequence->replica;
	size_t bytes = row_bytes(sequence, 0);
	char row[sizeof(float[MODEL_MAX_WIDTH])];

	while (replica->phase != IDLE)
		advance_replica(sequence);
	do
		advance_replica(sequence);
	while (replica->phase != IDLE);
	for (size_t number = 0; number < sequence->model.size; number++) {
		CHECK_EQ(replica->has[number], sequence->model.rows[number].exists);
		encode_row(sequence, 0, sequence->model.rows[number].value, row);
		CHECK(!replica->has[number] || !memcmp(replica->rows + number * bytes, row, bytes));
	}
}

static void read_some_pages(struct sequence *sequence)
{
	for (uint64_t pages = below(&sequence->own_random, 5); pages--;) {
		advance_census(sequence);
		advance_replica(sequence);
	}
	if (below(&sequence->own_random, 8) == 0 || sequence->turn == sequence->trial->turns - 1)
		check_replica(sequence);
}

/* ---- Trials --------------------------------------------------------------------------------- */

static void save(struct sequence *sequence)
{
	const char *folder = in_scratch(sequence->model.spec.name);
	kvl_node *node = sequence->self->node;

	CHECK_OK(below(&sequence->random, 3) ? kvl_save_changes(node, folder, NULL, 0)
					     : kvl_save(node, folder, NULL, 0));
	table_model_copy(&sequence->saved, &sequence->model);
}

static void restore(struct sequence *sequence)
{
	struct table_model *model = &sequence->model;
	uint64_t stale_before = max_u64(model->cleared, model->step + 1);

	CHECK_OK(kvl_restore(sequence->self->node, in_scratch(model->spec.name), NULL, NULL));
	table_model_copy(model, &sequence->saved);
	model->cleared = max_u64(model->cleared, stale_before);
	begin_census(sequence);
}

static void take_a_turn(struct sequence *sequence)
{
	int workers = sequence->self->job->plan.workers;
	uint64_t percent = below(&sequence->random, 100);

	sequence->actor = (int)below(&sequence->random, (uint64_t)workers);
	for (uint64_t ops = 1 + below(&sequence->random, MAX_BURST); ops--;)
		issue_random_op(sequence);
	finish_burst(sequence);
	CHECK_OK(kvl_barrier(sequence->self->node));
	if (sequence->self->rank == workers - 1)
		read_some_pages(sequence);
	if (percent < 2 && !sequence->trial->is_scarce) /* or it would save gigabytes */
		save(sequence);
	else if (percent < 5 && sequence->saved.rows)
		restore(sequence);
	CHECK_OK(kvl_barrier(sequence->self->node));
}

static void run_trial(struct process *self, const struct trial *trial)
{
	struct sequence sequence = {
		.self = self,
		.trial = trial,
		.table = declare(self->node, &trial->spec),
		.random = trial->seed,
		.own_random = ~trial->seed,
		.census.seen = zeroed(trial->rows),
		.replica = {.has = zeroed(trial->rows),
			    .rows = zeroed(trial->rows * sizeof(float[MODEL_MAX_WIDTH]))},
	};

	table_model_open(&sequence.model, &trial->spec, trial->rows);
	for (; sequence.turn < trial->turns; sequence.turn++)
		take_a_turn(&sequence);
	CHECK_OK(kvl_undeclare(sequence.table));
	free(sequence.model.rows);
	free(sequence.saved.rows);
	free(sequence.census.seen);
	free(sequence.replica.has);
	free(sequence.replica.rows);
}

/* Writes then have little credit, and ask for room. These values are never touched. */
static void use_up_the_memory(struct process *self)
{
	kvl_key *spare = declare(self->node, INT_KEY("spare", 256 * KiB, .mode = KVL_MODE_ASYNC));
	kvl_key *key;

	for (uint64_t bytes = UINT64_C(1) << 43; bytes >= 16 * KiB; bytes /= 2) {
		int status = kvl_declare(
			self->node,
			INT_KEY(formatted("%" PRIu64, bytes), bytes, .mode = KVL_MODE_ASYNC), &key);

		CHECK(!status || status == -ENOMEM);
	}
	CHECK_OK(kvl_undeclare(spare));
}

/* Only from 32 steps on does a row that has expired stay in the store for a while. */
static uint32_t random_life(uint64_t *random, int turns)
{
	return turns >= 64 && below(random, 4) ? 32 + below(random, 18) : 1 + below(random, 8);
}

/* The seed's low bits choose the settings, so that any 8 in a row have every combination. */
static void run_trials(struct process *self)
{
	struct trial trial = *(const struct trial *)self->argument;

	if (trial.is_scarce && self->rank == 0)
		use_up_the_memory(self);
	for (; trial.seeds--; trial.seed++) {
		uint64_t random = trial.seed;
		bool is_narrow = below(&random, 3) == 0;
		char name[32];

		snprintf(name, sizeof(name), "seed %" PRIu64, trial.seed);
		if (self->rank == 0)
			note("%s", name);
		trial.spec = *KVL_KEY(.name = name, .update = KVL_UPDATE_ADD, .seed = trial.seed,
				      .flags = KVL_KEY_TABLE | is_narrow * KVL_KEY_MASTER_COPY,
				      .dtype = is_narrow ? KVL_BF16 : KVL_F32, .init_range = 0.3,
				      .mode = trial.seed & 1 ? KVL_MODE_ASYNC : KVL_MODE_SYNC);
		trial.spec.count = 1 + below(&random, MODEL_MAX_WIDTH);
		if (trial.seed & 2)
			trial.spec.expire_after = random_life(&random, trial.turns);
		if (trial.seed & 4)
			trial.spec.admit_after = 1 + (uint32_t)below(&random, 4);
		CHECK_OK(kvl_barrier(self->node));
		run_trial(self, &trial);
	}
}

static void run_on(int workers, int servers, const char *options, struct trial trial)
{
	make_scratch();
	job_finish(
		start_with_servers(JOB(.workers = workers, .servers = servers, .options = options,
				       .body = run_trials, .argument = &trial),
				   PROCESS(.body = table_model_register)));
}

TEST(random_ops_on_a_table_match_the_model_to_the_bit)
{
	const struct trial trial = {
		.seed = 6, .seeds = 2, .rows = 400, .longest_list = 120, .turns = 25};

	run_on(2, 2, "", trial);
}

/* One model serves them all, so they have the same bits too. */
TEST_ON(ON_HOST, random_ops_on_a_table_match_the_model_on_any_servers_and_lanes)
{
	struct trial trial = {
		.seed = 12, .seeds = 4, .rows = 400, .longest_list = 120, .turns = 90};

	run_on(1, 1, "lanes=1", trial);
	run_on(1, 3, "lanes=2", trial);
	trial.seed += trial.seeds;
	trial.seeds = 8;
	run_on(MAX_MEMBERS, 2, "lanes=2", trial);
	trial.seed += trial.seeds;
	trial.is_scarce = true;
	run_on(2, 1, "lanes=2", trial);
}

TEST_ON(ON_HOST, random_ops_that_take_many_slices_match_the_model)
{
	const struct trial trial = {
		.seed = 26, .seeds = 4, .rows = 80000, .longest_list = 40000, .turns = 14};

	run_on(2, 1, "lanes=2", trial);
}
