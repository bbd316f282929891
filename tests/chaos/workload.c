/*
 * A worker's steps. Every word that comes back says who has added to it, and how often.
 *
 *   sync keys   The low half has three bits for each rank, and the high half sums a stamp of the
 *               step and the place.
 *   async keys  Each process has a column of its own, to which each of its pushes adds once.
 *
 * A step ends with a roll call, a round in which all give their count of pushes and a digest of
 * their results. Whoever is in it must be in every word, and all digests must be the same. Then
 * come collectives. Ops on objects are in flight all the time, and rows of tables come and go.
 */
#include "chaos.h"

enum { ROW_WORDS = 24, MOST_ROWS = 64, BITS_PER_RANK = 3, UNHURRIED_STEPS = 12 };
enum { OBJECT_NAMES = 5, OBJECT_OPS = 6, TABLE_OPS = 3 };
enum memory { ALLOCATED, REGISTERED, PLAIN, MEMORY_KINDS };

static const struct shape {
	const char *name;
	enum kvl_mode mode;
	uint32_t flags;
	size_t least_words, most_words;
} shapes[] = {
	{"small sync", KVL_MODE_SYNC, 0, 1, 2000},
	{"large sync", KVL_MODE_SYNC, 0, 100000, 160000}, /* one stripe or two */
	{"sync table", KVL_MODE_SYNC, KVL_KEY_TABLE, ROW_WORDS, ROW_WORDS *MOST_ROWS},
	{"small async", KVL_MODE_ASYNC, 0, MAX_INCARNATIONS, 1000},
	{"large async", KVL_MODE_ASYNC, 0, 10000, 140000},
	{"async table", KVL_MODE_ASYNC, KVL_KEY_TABLE, ROW_WORDS, ROW_WORDS *MOST_ROWS},
};

enum { KEYS = sizeof(shapes) / sizeof(*shapes) };

struct tensor {
	const struct shape *shape;
	kvl_key *key;
	size_t words;
	uint32_t *src, *dst;
	kvl_request request;
};

struct answer {
	uint32_t count, step, incarnation, pushes, digest, finish;
};

struct worker {
	struct process *self;
	const struct trial *trial;
	struct tensor tensors[KEYS];
	uint64_t ids[MOST_ROWS];
	kvl_key *roll_key;
	struct answer roll[MAX_RANKS];
	struct echo echo;
	struct team team;
	struct traffic *traffic;
	struct upkeep *upkeep;
	bool is_steady; /* never dropped, so the others can't run ahead of it */
	uint32_t step, digest;
	unsigned in_every_word, in_any_word; /* ranks */
	unsigned present;                    /* incarnations */
	uint32_t pushes[MAX_INCARNATIONS];   /* as last heard */
};

static int declare(struct worker *worker, struct tensor *tensor, uint64_t *random)
{
	const struct shape *shape = tensor->shape;
	kvl_node *node = worker->self->node;
	size_t words = shape->least_words + draw(random, shape->most_words - shape->least_words);
	enum memory memory =
		(draw(random, MEMORY_KINDS) + worker->trial->incarnation) % MEMORY_KINDS;
	bool is_async = shape->mode == KVL_MODE_ASYNC;
	uint32_t staleness = is_async && !shape->flags ? (uint32_t)draw(random, 2) * 4 : 0;
	void *buffer = NULL;
	int status = 0;

	tensor->words = shape->flags ? words - words % ROW_WORDS : words;

	size_t bytes = 2 * tensor->words * sizeof(uint32_t);

	if (memory == ALLOCATED)
		status = kvl_alloc(node, bytes, &buffer);
	else
		CHECK((buffer = malloc(bytes)));
	if (memory == REGISTERED)
		status = kvl_register(node, buffer, bytes, 0);
	tensor->src = buffer;
	if (status)
		return status;
	tensor->dst = tensor->src + tensor->words;
	for (uint32_t i = 0; is_async && i < tensor->words; i++)
		tensor->src[i] =
			(int)(i % MAX_INCARNATIONS) == worker->trial->incarnation ? i + 1 : 0;
	return kvl_declare(node,
			   KVL_KEY(.name = shape->name, .flags = shape->flags, .dtype = KVL_I32,
				   .count = shape->flags ? ROW_WORDS : tensor->words,
				   .mode = shape->mode, .staleness = staleness,
				   .update = is_async ? KVL_UPDATE_ADD : KVL_UPDATE_ASSIGN),
			   &tensor->key);
}

static int start(struct worker *worker, struct tensor *tensor, enum kvl_op_kind kind)
{
	return kvl_submit(worker->self->node,
			  &KVL_OP(.kind = kind, .key = tensor->key, .dst = tensor->dst,
				  .src = kind == KVL_OP_PULL ? NULL : tensor->src,
				  .bytes = tensor->words * sizeof(uint32_t),
				  .ids = tensor->shape->flags ? worker->ids : NULL),
			  1, &tensor->request);
}

static uint32_t stamp(uint32_t step, uint32_t place)
{
	return (step * 40503 + place * 7 + (place >> 16)) << 16;
}

/* The ranks that are in a sum once each. */
static unsigned ranks_in(uint32_t word, uint32_t *low_half)
{
	unsigned ranks = 0;

	*low_half = 0;
	for (int rank = 0; rank < MAX_RANKS; rank++) {
		ranks |= (word >> BITS_PER_RANK * rank & 1) << rank;
		*low_half |= word & 1U << BITS_PER_RANK * rank;
	}
	return ranks;
}

static void check_round(struct worker *worker, const struct tensor *tensor)
{
	uint32_t low_half = 0, count = 0;

	for (uint32_t i = 0; i < tensor->words; i++) {
		uint32_t word = tensor->dst[i];

		if (!i || (word & 0xffff) != low_half) {
			unsigned ranks = ranks_in(word, &low_half);

			count = (uint32_t)__builtin_popcount(ranks);
			worker->in_every_word &= ranks;
			worker->in_any_word |= ranks;
			worker->digest = (worker->digest * 31 + i) * 31 + ranks;
		}
		if (word != low_half + count * stamp(worker->step, i))
			FAIL("wrong sum: word %u of \"%s\" is %#x in step %u", i,
			     tensor->shape->name, word, worker->step);
	}
}

static void check_column(const struct tensor *tensor, uint32_t incarnation, uint32_t least,
			 uint32_t most)
{
	for (uint32_t i = incarnation; i < tensor->words; i += MAX_INCARNATIONS) {
		uint32_t word = tensor->dst[i];

		if (word != least * (i + 1) &&
		    (word % (i + 1) || word / (i + 1) < least || word / (i + 1) > most))
			FAIL("wrong count: word %u of \"%s\" has %g pushes of incarnation %u, not "
			     "%u to "
			     "%u",
			     i, tensor->shape->name, (double)word / (i + 1), incarnation, least,
			     most);
	}
}

/* A worker that is absent may have got one push further, or two if it has never been present. */
static void check_columns(const struct worker *worker, const struct tensor *tensor)
{
	for (uint32_t incarnation = 0; incarnation < MAX_INCARNATIONS; incarnation++) {
		uint32_t heard = worker->pushes[incarnation];
		uint32_t unheard = worker->present >> incarnation & 1 ? 0 : heard ? 1 : 2;

		check_column(tensor, incarnation, heard,
			     worker->is_steady ? heard + unheard : UINT32_MAX);
	}
}

static bool takes_part(const struct tensor *tensor, enum kvl_op_kind kind, bool is_member)
{
	return tensor->shape->mode == KVL_MODE_ASYNC || (is_member && kind == KVL_OP_PUSHPULL);
}

/* Every key at once, and each worker in an order of its own. */
static int exchange(struct worker *worker, enum kvl_op_kind kind, bool is_member)
{
	uint32_t incarnation = (uint32_t)worker->trial->incarnation;
	int status = 0;

	worker->pushes[incarnation] += kind == KVL_OP_PUSHPULL;
	for (unsigned i = 0; !status && i < KEYS; i++) {
		struct tensor *tensor = &worker->tensors[(i + incarnation + worker->step) % KEYS];

		if (takes_part(tensor, kind, is_member))
			status = start(worker, tensor, kind);
	}
	for (struct tensor *tensor = worker->tensors; tensor < worker->tensors + KEYS; tensor++) {
		if (status || !takes_part(tensor, kind, is_member) ||
		    (status = kvl_wait(worker->self->node, tensor->request, -1)))
			continue;
		if (tensor->shape->mode == KVL_MODE_SYNC)
			check_round(worker, tensor);
		else if (kind == KVL_OP_PULL)
			check_columns(worker, tensor);
		else
			check_column(tensor, incarnation, worker->pushes[incarnation],
				     worker->pushes[incarnation]);
	}
	return status;
}

static int call_roll(struct worker *worker, bool *finish)
{
	const struct trial *trial = worker->trial;
	unsigned ranks = 0;

	memset(worker->roll, 0, sizeof(worker->roll));
	worker->roll[worker->self->rank] = (struct answer){
		1,
		worker->step,
		(uint32_t)trial->incarnation,
		worker->pushes[trial->incarnation],
		worker->digest + (is_planted("disagreement") && !trial->incarnation),
		trial->board->finish};

	int status = kvl_pushpull(worker->roll_key, worker->roll, worker->roll,
				  sizeof(worker->roll), NULL);

	if (status)
		return status;
	worker->present = 0;
	for (int rank = 0; rank < MAX_RANKS; rank++) {
		const struct answer *answer = &worker->roll[rank];

		if (!answer->count)
			continue;
		CHECK(answer->count == 1 && answer->incarnation < MAX_INCARNATIONS);
		if (answer->step != worker->step || answer->digest != worker->digest)
			FAIL("worker %d has other results in step %u", rank, worker->step);
		ranks |= 1U << rank;
		worker->present |= 1U << answer->incarnation;
		worker->pushes[answer->incarnation] = answer->pushes;
		*finish |= answer->finish;
	}
	CHECK_EQ((plan_steady_workers(&trial->plan) | 1U << worker->self->rank) & ~ranks, 0);
	CHECK_EQ(ranks & ~worker->in_every_word, 0);
	CHECK(__builtin_popcount(worker->in_any_word) <= kvl_num_members(worker->self->node));
	if (worker->is_steady)
		trial->board->present = worker->present;
	return team_regroup(&worker->team, worker->self, ranks, worker->present);
}

static void prepare_step(struct worker *worker)
{
	uint32_t mark = 1U << BITS_PER_RANK * worker->self->rank, step = ++worker->step;

	worker->digest = worker->in_any_word = 0;
	worker->in_every_word = ~0U;
	for (struct tensor *tensor = worker->tensors; tensor < worker->tensors + KEYS; tensor++)
		for (uint32_t i = 0; tensor->shape->mode == KVL_MODE_SYNC && i < tensor->words; i++)
			tensor->src[i] = stamp(step, i) + mark;
}

static void plant_defect(struct worker *worker)
{
	if (is_planted("wrong-sum"))
		worker->tensors[1].src[77777] += 1 << 16;
	if (is_planted("double-push"))
		start(worker, &worker->tensors[KEYS - 1], KVL_OP_PUSHPULL);
	if (is_planted("hang"))
		pause();
}

static int use_stores(struct worker *worker)
{
	int status = 0;

	for (int i = 0; !status && i < TABLE_OPS; i++)
		status = upkeep_step(worker->upkeep);
	for (int i = 0; !status && i < OBJECT_OPS; i++)
		status = traffic_step(worker->traffic);
	return status;
}

static int open_stores(struct worker *worker)
{
	const struct trial *trial = worker->trial;
	kvl_node *node = worker->self->node;
	const struct traffic_plan plan = {.seed = trial->plan.seed,
					  .writer = (uint16_t)(trial->incarnation + 1),
					  .names = OBJECT_NAMES,
					  .writes_in_8 = 4,
					  .striped_in_64 = 12,
					  .deletes = true,
					  .bulletin = &trial->board->bulletin};
	int status = traffic_open(&worker->traffic, node, &plan);

	return status ? status
		      : upkeep_open(&worker->upkeep, node, plan.seed, (unsigned)trial->incarnation);
}

/* Whatever the lost workers held, or had half written, must be gone. */
static int close_stores(struct worker *worker, int status)
{
	if (!status)
		status = traffic_rest(worker->traffic);
	if (!status)
		status = traffic_await_no_leak(worker->self);
	if (status)
		return status;
	upkeep_close(worker->upkeep);
	traffic_close(worker->traffic);
	return 0;
}

static int take_step(struct worker *worker, bool *finish)
{
	const struct trial *trial = worker->trial;

	prepare_step(worker);
	if (worker->step == 1 && !trial->incarnation)
		plant_defect(worker);
	trial->board->ticks++;

	int status = echo_send(&worker->echo, worker->self, worker->step);

	if (!status)
		status = use_stores(worker);
	if (!status)
		status = exchange(worker, KVL_OP_PUSHPULL, true);
	if (!status)
		status = echo_wait(&worker->echo, worker->self);
	if (!status)
		status = call_roll(worker, finish);
	if (!status)
		status = team_start(&worker->team, worker->self, worker->step);
	if (!status)
		status = exchange(worker, KVL_OP_PULL, true);
	if (!status)
		status = team_wait(&worker->team, worker->self);
	if (!status && trial->plan.saves && worker->step % 2)
		status = kvl_save(worker->self->node, trial->folder, NULL, 0);
	if (worker->step > UNHURRIED_STEPS) /* the trial is waiting for something */
		usleep(5000);
	return status ? status : kvl_barrier(worker->self->node);
}

/* A latecomer pushes once as an outsider, and learns the step from the last roll call. */
static int join(struct worker *worker)
{
	bool is_late = worker->trial->incarnation >= worker->trial->plan.workers;
	unsigned founders = (1U << worker->trial->plan.workers) - 1;
	int status = is_late ? exchange(worker, KVL_OP_PUSHPULL, false)
			     : team_regroup(&worker->team, worker->self, founders, founders);

	if (!status)
		status = kvl_barrier(worker->self->node);
	if (!status)
		status = kvl_pull(worker->roll_key, worker->roll, sizeof(worker->roll), NULL);
	for (int rank = 0; !status && rank < MAX_RANKS; rank++)
		if (worker->roll[rank].count)
			worker->step = worker->roll[rank].step;
	return status;
}

int workload_run(struct process *self)
{
	static struct worker worker; /* after an error, requests use it until kvl_close */
	const struct trial *trial = self->argument;
	uint64_t random = ~trial->plan.seed;
	bool finish = false;

	worker = (struct worker){.self = self,
				 .trial = trial,
				 .is_steady = plan_steady_workers(&trial->plan) >> self->rank & 1};
	for (uint64_t row = 0; row < MOST_ROWS; row++)
		worker.ids[row] = draw(&random, UINT64_MAX / MOST_ROWS) * MOST_ROWS + row;

	int status = kvl_declare(self->node,
				 KVL_KEY(.name = "roll", .dtype = KVL_I32,
					 .count = MAX_RANKS * sizeof(struct answer) / 4),
				 &worker.roll_key);

	for (unsigned i = 0; !status && i < KEYS; i++) {
		worker.tensors[i].shape = &shapes[i];
		status = declare(&worker, &worker.tensors[i], &random);
	}
	if (!status)
		status = open_stores(&worker);
	if (!status)
		status = join(&worker);
	while (!status && !finish)
		status = take_step(&worker, &finish);
	return close_stores(&worker, status);
}
