/*
 * Objects are numbered, and those that exist are a run of numbers. An object begins with a stamp,
 * which says which one it is and what the rest of it must be, so nothing is kept for each object
 * that could fall out of the worker's cache as they grow in number.
 */
#include "objects_workload.h"

#include "pattern.h"
#include "resident.h"

/* A name is "bench/" and the scattered number, so that new names fall anywhere in their order. */
#define NAME_PREFIX "bench/"

enum { NAME_DIGITS = 16, RANK_SHIFT = 48, MAX_FILL_BATCH = 256 };
#define MAX_FILL_BYTES MiB

struct stamp {
	uint64_t number;
	uint32_t epoch, slot; /* of the input that it was put from */
};

/* One op's place in a batch. */
struct slot {
	uint64_t number;
	struct kvl_object_info info;
	char name[sizeof(NAME_PREFIX) + NAME_DIGITS];
};

struct objects_workload {
	struct team *team;
	struct objects_spec spec;
	enum objects_op op;
	int batch, slot_count;

	struct slot *slots;
	struct kvl_op *ops;
	size_t stride; /* from one slot's buffer to the next's */
	char *inputs, *outputs;

	uint64_t oldest, draws;
	uint32_t epoch;
	struct round_log log;
};

static size_t buffer_bytes(const struct objects_workload *work)
{
	return work->stride * work->slot_count;
}

static void choose(struct objects_workload *work, int index, uint64_t number)
{
	struct slot *slot = &work->slots[index];
	char *digit = mempcpy(slot->name, NAME_PREFIX, strlen(NAME_PREFIX));
	uint64_t bits = scatter(number);

	slot->number = number;
	for (int i = 0; i < NAME_DIGITS; i++, bits >>= 4)
		*digit++ = "0123456789abcdef"[bits & 15];
}

static void choose_from(struct objects_workload *work, uint64_t first)
{
	for (int i = 0; i < work->batch; i++)
		choose(work, i, first + i);
}

/* Each op draws from objects of its own, since two on one name would take turns. */
static void choose_at_random(struct objects_workload *work)
{
	uint64_t choices = work->spec.objects / work->batch;

	for (int i = 0; i < work->batch; i++)
		choose(work, i, work->oldest + scatter(work->draws++) % choices * work->batch + i);
}

/* One op for each of the chosen objects. */
static int submit(struct objects_workload *work, enum kvl_op_kind kind)
{
	for (int i = 0; i < work->batch; i++) {
		struct slot *slot = &work->slots[i];
		struct kvl_op *op = &work->ops[i];
		char *input = work->inputs + i * work->stride;

		slot->info = (struct kvl_object_info){0};
		*op = KVL_OP(.kind = kind, .name = slot->name, .info = &slot->info);
		if (kind == KVL_OP_PUT || kind == KVL_OP_GET)
			op->bytes = work->spec.size;
		if (kind == KVL_OP_GET)
			op->dst = work->outputs + i * work->stride;
		if (kind == KVL_OP_PUT) {
			memcpy(input, &(struct stamp){slot->number, work->epoch, i},
			       sizeof(struct stamp));
			op->src = input;
		}
	}
	return kvl_submit(work->team->node, work->ops, work->batch, NULL);
}

/* ---- Checks --------------------------------------------------------------------------------- */

static void note_wrong(struct objects_workload *work, const char *what, const char *name)
{
	if (!work->log.wrong)
		fprintf(stderr, "kvlane-bench: wrong %s of the object %s\n", what, name);
	work->log.wrong = true;
}

static struct stamp stamp_got(const struct objects_workload *work, int index)
{
	struct stamp stamp;

	memcpy(&stamp, work->outputs + index * work->stride, sizeof(stamp));
	return stamp;
}

static struct pattern pattern_of(uint32_t epoch, uint32_t slot)
{
	return (struct pattern){KVL_U8, 1, (int)slot, epoch};
}

/* This is cheap enough for every timed round. */
static void check_answers(struct objects_workload *work)
{
	for (int i = 0; i < work->batch; i++) {
		const struct slot *slot = &work->slots[i];

		if (slot->info.bytes != work->spec.size || !slot->info.version)
			note_wrong(work, "size or version", slot->name);
		if (work->ops[i].dst && stamp_got(work, i).number != slot->number)
			note_wrong(work, "data", slot->name);
	}
}

static void check_outputs(struct objects_workload *work, bool were_just_put)
{
	for (int i = 0; i < work->batch; i++) {
		const struct stamp stamp = stamp_got(work, i);
		const struct pattern pattern = pattern_of(stamp.epoch, stamp.slot);
		size_t at;

		if ((were_just_put && stamp.epoch != work->epoch) ||
		    !pattern_check(&pattern, 1, work->outputs + i * work->stride + sizeof(stamp),
				   work->spec.size - sizeof(stamp), &at))
			note_wrong(work, "data", work->slots[i].name);
	}
}

/* After this, nothing that an earlier round left can pass for what a later one puts or gets. */
static void renew_buffers(struct objects_workload *work)
{
	work->epoch++;
	for (int i = 0; i < work->batch; i++) {
		const struct pattern pattern = pattern_of(work->epoch, i);

		pattern_fill(&pattern, 0, work->inputs + i * work->stride + sizeof(struct stamp),
			     work->spec.size - sizeof(struct stamp));
	}
	pattern_poison(work->outputs, work->batch * work->stride);
}

static int check_deleted(struct objects_workload *work)
{
	for (int i = 0; i < work->batch; i++) {
		int status = kvl_stat(work->team->node, work->slots[i].name, NULL, NULL);

		if (!status)
			note_wrong(work, "presence", work->slots[i].name);
		else if (status != -ENOENT)
			return status;
	}
	return 0;
}

/* Checks every byte that the last round moved. */
static int check_round(void *context)
{
	struct objects_workload *work = context;
	bool has_put = work->op == OBJECTS_PUT || work->op == OBJECTS_NEW;
	int status = 0;

	if (work->op == OBJECTS_NEW) {
		status = check_deleted(work);
		choose_from(work, work->oldest + work->spec.objects - work->batch);
	}
	if (!status && has_put)
		status = submit(work, KVL_OP_GET);
	if (status || work->op == OBJECTS_STAT)
		return status;
	check_answers(work);
	check_outputs(work, has_put);
	return 0;
}

/* ---- Timing --------------------------------------------------------------------------------- */

static int replace_oldest(struct objects_workload *work)
{
	choose_from(work, work->oldest + work->spec.objects);

	int status = submit(work, KVL_OP_PUT);

	choose_from(work, work->oldest);
	work->oldest += work->batch;
	return status ? status : submit(work, KVL_OP_DELETE);
}

static int run_round(void *context)
{
	static const enum kvl_op_kind kinds[] = {[OBJECTS_GET] = KVL_OP_GET,
						 [OBJECTS_PUT] = KVL_OP_PUT,
						 [OBJECTS_STAT] = KVL_OP_STAT};
	struct objects_workload *work = context;
	int status;

	work->log.all_rounds++;
	if (work->op == OBJECTS_NEW) {
		status = replace_oldest(work);
	} else {
		choose_at_random(work);
		status = submit(work, kinds[work->op]);
	}
	if (!status)
		check_answers(work);
	return status;
}

static int begin_rounds(void *context)
{
	renew_buffers(context);
	return 0;
}

static int run_checked_round(void *context)
{
	renew_buffers(context);

	int status = run_round(context);

	return status ? status : check_round(context);
}

static int barrier(void *context)
{
	const struct objects_workload *work = context;

	return kvl_barrier(work->team->node);
}

int objects_measure(struct objects_workload *work, enum objects_op op, int batch, uint64_t count,
		    uint64_t budget, struct measurement *result)
{
	const struct rounds rounds = {
		.team = work->team,
		.log = &work->log,
		.context = work,
		.run = run_round,
		.barrier = barrier,
		.run_checked = run_checked_round,
		.begin = begin_rounds,
		.end = check_round,
	};

	work->op = op;
	work->batch = batch;
	work->log = (struct round_log){0};
	return rounds_measure(&rounds, count, budget, result);
}

/* ---- Filling -------------------------------------------------------------------------------- */

static int ask_memory(const struct team *team, struct objects_memory *memory)
{
	struct kvl_object_usage usage = {0};
	struct server_memory servers = {0};
	int status = kvl_barrier(team->node);

	if (!status && team->rank == 0)
		status = kvl_get_object_usage(team->node, &usage, NULL);
	if (!status && team->rank == 0)
		status = resident_ask(team, &servers);
	*memory = (struct objects_memory){usage.memory_bytes, servers.resident};
	return status ? status : kvl_barrier(team->node);
}

static int fill(struct objects_workload *work, struct objects_memory *memory)
{
	struct objects_memory empty;
	int status = ask_memory(work->team, &empty);

	work->batch = work->slot_count;
	renew_buffers(work);
	for (int done = 0; done < work->spec.objects && !status; done += work->batch) {
		work->batch = (int)min_u64(work->batch, work->spec.objects - done);
		choose_from(work, work->oldest + done);
		status = submit(work, KVL_OP_PUT);
	}
	if (!status)
		status = ask_memory(work->team, memory);
	if (!status)
		memory->resident -= min_u64(memory->resident, empty.resident);
	return status;
}

int objects_fill(struct team *team, const struct objects_spec *spec, struct objects_workload **made,
		 struct objects_memory *memory)
{
	struct objects_workload *work = *made = malloc(sizeof(*work));
	size_t slots =
		max_u64(spec->largest_batch, min_u64(MAX_FILL_BYTES / spec->size, MAX_FILL_BATCH));

	if (!work)
		return kvi_fail_memory("the benchmark's objects");
	*work = (struct objects_workload){
		.team = team,
		.spec = *spec,
		.slot_count = (int)slots,
		.slots = calloc(slots, sizeof(*work->slots)),
		.ops = calloc(slots, sizeof(*work->ops)),
		.stride = round_up(spec->size, CACHE_LINE),
		.oldest = (uint64_t)team->rank << RANK_SHIFT,
	};
	if (!work->slots || !work->ops)
		return kvi_fail_memory("the benchmark's objects");

	int status = memory_acquire(team->node, spec->memory, buffer_bytes(work), &work->inputs);

	if (!status)
		status = memory_acquire(team->node, spec->memory, buffer_bytes(work),
					&work->outputs);
	return status ? status : fill(work, memory);
}

int objects_finish(struct objects_workload *work)
{
	int status = memory_give_back(work->team->node, work->spec.memory, work->inputs);

	return status ? status
		      : memory_give_back(work->team->node, work->spec.memory, work->outputs);
}

void objects_free(struct objects_workload *work)
{
	if (!work)
		return;
	memory_free(work->spec.memory, work->inputs);
	memory_free(work->spec.memory, work->outputs);
	free(work->slots);
	free(work->ops);
	free(work);
}
