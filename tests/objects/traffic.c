#include "traffic.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_BYTES = STRIPED_OBJECT_BYTES + (1 << 20), PARTS = 3, FILLER = 0x5a };
enum memory { PLAIN, ALLOCATED, REGISTERED, MEMORY_KINDS };

/* The first word of an object, unless that is empty. */
union stamp {
	struct {
		uint64_t bytes : 22, serial : 26, writer : 16;
	};
	uint64_t word;
};

struct flight {
	uint64_t *words;
	struct kvl_op op; /* with no kind while the flight is idle */
	kvl_request request;
	unsigned name;
	size_t bytes; /* to put, or of room */
	union stamp stamp;
	uint64_t published; /* when it was issued */
	struct kvl_object_info info;
};

struct traffic {
	kvl_node *node;
	struct traffic_plan plan;
	uint64_t random, steps;
	struct traffic_counts counts;
	struct flight flights[TRAFFIC_FLIGHTS];
	struct sighting {
		uint64_t version;
		union stamp stamp; /* 0 if it isn't known */
		bool is_deleted;
	} last[MAX_TRAFFIC_NAMES];

	kvl_object *held;
	unsigned held_name;
	union stamp held_stamp;
};

static uint64_t draw(struct traffic *traffic, uint64_t below)
{
	return next_random(&traffic->random) % below;
}

static size_t least(size_t a, size_t b)
{
	return a < b ? a : b;
}

struct name {
	char text[32];
};

static struct name name_of(unsigned number)
{
	struct name name;

	snprintf(name.text, sizeof(name.text), "traffic/%u", number);
	return name;
}

/* ---- Contents ------------------------------------------------------------------------------- */

static void fill(uint64_t *words, size_t first, size_t count, unsigned name, union stamp stamp)
{
	const uint64_t stride = UINT64_C(0x9e3779b97f4a7c15);
	uint64_t seed = stamp.word, word = next_random(&seed) + name + first * stride;

	for (size_t i = 0; i < count; i++, word += stride)
		words[i] = word;
	if (!first)
		words[0] = stamp.word;
}

static void check_contents(const struct flight *flight, size_t bytes)
{
	uint64_t expected[514];

	for (size_t at = 0, run; at < bytes; at += run) {
		size_t offset = flight->op.offset + at;

		run = least(bytes - at, sizeof(expected) - 16);
		fill(expected, offset / 8, run / 8 + 2, flight->name, flight->stamp);
		if (memcmp((char *)flight->words + at, (char *)expected + offset % 8, run) != 0)
			FAIL("%s is torn: the %zu bytes from %zu on aren't those of put %#" PRIx64,
			     name_of(flight->name).text, run, offset, flight->stamp.word);
	}
}

/* ---- Results -------------------------------------------------------------------------------- */

/* Ops end here in the order issued, which for one name is the order of their effects. */
static void check_order(struct traffic *traffic, const struct flight *flight)
{
	struct sighting *last = &traffic->last[flight->name];
	uint64_t version = flight->info.version;
	bool must_be_new = flight->op.kind == KVL_OP_PUT || last->is_deleted;
	union stamp stamp = flight->stamp;

	if (version < last->version + must_be_new || version < flight->published)
		FAIL("%s went back to version %" PRIu64 ", after %" PRIu64 " here and %" PRIu64
		     " elsewhere",
		     name_of(flight->name).text, version, last->version, flight->published);
	if (stamp.word && last->stamp.word &&
	    (version == last->version
		     ? stamp.word != last->stamp.word
		     : stamp.writer == last->stamp.writer && stamp.serial <= last->stamp.serial))
		FAIL("%s went back to put %#" PRIx64 ", after %#" PRIx64,
		     name_of(flight->name).text, stamp.word, last->stamp.word);
	*last = (struct sighting){version, stamp, flight->op.kind == KVL_OP_DELETE};
}

static void check_get(struct traffic *traffic, struct flight *flight)
{
	size_t bytes = least(flight->bytes, flight->info.bytes);

	flight->stamp.word = bytes ? flight->words[0] : 0;
	CHECK_EQ(flight->stamp.bytes, flight->info.bytes);
	check_contents(flight, bytes);
	CHECK_EQ(((unsigned char *)flight->words)[bytes], FILLER);
	memset(flight->words, FILLER, bytes);
	traffic->counts.gets += !flight->op.flags;
	traffic->counts.striped_gets += !flight->op.flags && bytes >= STRIPED_OBJECT_BYTES;
}

static bool is_missing(const struct traffic *traffic, int status, unsigned name, uint64_t published)
{
	if (status == -ENOENT && !traffic->plan.deletes &&
	    (published || traffic->last[name].version))
		FAIL("%s has vanished", name_of(name).text);
	return status == -ENOENT;
}

static int land(struct traffic *traffic, struct flight *flight)
{
	uint32_t kind = flight->op.kind;
	int status = kind ? kvl_wait(traffic->node, flight->request, -1) : 0;
	bool is_refused = kind == KVL_OP_PUT && status == -ENOMEM && traffic->plan.may_be_full &&
			  strstr(kvl_error(), "nothing was changed");

	if (!status && kind == KVL_OP_GET)
		check_get(traffic, flight);
	if (!status && kind == KVL_OP_OBJECT_READ)
		check_contents(flight, flight->bytes);
	else if (!status && kind)
		check_order(traffic, flight);
	if (!status && kind == KVL_OP_PUT) {
		CHECK_EQ(flight->info.bytes, flight->bytes);
		traffic->plan.bulletin->versions[flight->name] = flight->info.version;
		traffic->counts.puts++;
	}
	if (kind == KVL_OP_PUT || kind == KVL_OP_OBJECT_READ)
		memset(flight->words, FILLER, flight->bytes + 8);
	traffic->counts.refused_puts += is_refused;
	flight->op.kind = 0;
	return is_refused || is_missing(traffic, status, flight->name, flight->published) ? 0
											  : status;
}

/* ---- Ops ------------------------------------------------------------------------------------ */

/* A quarter of the buffers are given as several parts. */
static int launch(struct traffic *traffic, struct flight *flight, struct kvl_op op)
{
	struct kvl_part parts[PARTS];
	struct kvl_room rooms[PARTS];
	struct name name = name_of(flight->name);
	bool is_split = flight->bytes && !draw(traffic, 4);

	for (size_t i = 0, at = 0; i < PARTS; at += rooms[i++].bytes) {
		size_t rest = flight->bytes - at;

		rooms[i].data = (char *)flight->words + at;
		rooms[i].bytes =
			i + 1 < PARTS ? draw(traffic, (rest >> draw(traffic, 8)) + 1) : rest;
		parts[i] = (struct kvl_part){rooms[i].data, rooms[i].bytes};
	}
	if (op.kind == KVL_OP_PUT)
		op.src = is_split ? (void *)parts : flight->words;
	else if (flight->bytes)
		op.dst = is_split ? (void *)rooms : flight->words;
	op.part_count = is_split ? PARTS : 0;
	op.bytes = is_split ? 0 : flight->bytes;
	op.name = op.object ? NULL : name.text;
	op.info = op.object ? NULL : &flight->info;
	op.priority = (int32_t)draw(traffic, 3);
	flight->published = traffic->plan.bulletin->versions[flight->name];

	int status = kvl_submit(traffic->node, &op, 1, &flight->request);

	flight->op = KVL_OP(.kind = status ? 0 : op.kind, .flags = op.flags, .offset = op.offset);
	return status;
}

static size_t draw_size(struct traffic *traffic)
{
	if (draw(traffic, 64) < traffic->plan.striped_in_64)
		return STRIPED_OBJECT_BYTES + draw(traffic, MOST_BYTES - STRIPED_OBJECT_BYTES);
	if (draw(traffic, 2))
		return 8 + draw(traffic, UINT64_C(32768) << draw(traffic, 6));
	return draw(traffic, 16) ? 8 + draw(traffic, UINT64_C(16) << draw(traffic, 9)) : 0;
}

static int start_write(struct traffic *traffic, struct flight *flight)
{
	if (traffic->plan.deletes && !draw(traffic, 6))
		return launch(traffic, flight, KVL_OP(.kind = KVL_OP_DELETE));
	flight->bytes = draw_size(traffic);
	if (flight->bytes) {
		flight->stamp =
			(union stamp){{flight->bytes, traffic->steps, traffic->plan.writer}};
		fill(flight->words, 0, flight->bytes / 8 + 1, flight->name, flight->stamp);
	}
	return launch(traffic, flight, KVL_OP(.kind = KVL_OP_PUT));
}

static int land_all(struct traffic *traffic)
{
	int status = 0;

	for (unsigned i = 0; !status && i < TRAFFIC_FLIGHTS; i++)
		status = land(traffic, &traffic->flights[(traffic->steps + i) % TRAFFIC_FLIGHTS]);
	return status;
}

int traffic_rest(struct traffic *traffic)
{
	int status = land_all(traffic);

	if (!status)
		status = kvl_object_close(traffic->held, NULL);
	traffic->held = NULL;
	return status;
}

/* The version stays open for dozens of steps, so it is mostly read after it has been replaced. */
static int hold_another(struct traffic *traffic, unsigned name)
{
	struct flight open = {.name = name, .published = traffic->plan.bulletin->versions[name]};
	int status = traffic_rest(traffic);

	if (!status)
		status = kvl_object_open(traffic->node, name_of(name).text, &traffic->held,
					 &open.info, NULL);
	if (!status && open.info.bytes)
		status = kvl_object_read(traffic->held, 0, &(struct kvl_room){&open.stamp, 8}, 1,
					 NULL);
	if (status)
		return is_missing(traffic, status, name, open.published) ? 0 : status;
	CHECK_EQ(open.stamp.bytes, open.info.bytes);
	check_order(traffic, &open);
	traffic->held_name = name;
	traffic->held_stamp = open.stamp;
	return 0;
}

static int start_read(struct traffic *traffic, struct flight *flight)
{
	uint64_t choice = draw(traffic, 32);

	if (!choice)
		return hold_another(traffic, flight->name);
	if (choice == 1)
		return launch(traffic, flight, KVL_OP(.kind = KVL_OP_STAT));
	if (choice < 6 && traffic->held) {
		uint64_t bytes = traffic->held_stamp.bytes, offset = draw(traffic, bytes + 1);

		flight->name = traffic->held_name;
		flight->stamp = traffic->held_stamp;
		flight->bytes = draw(traffic, bytes - offset + 1);
		return launch(traffic, flight,
			      KVL_OP(.kind = KVL_OP_OBJECT_READ, .object = traffic->held,
				     .offset = offset));
	}
	flight->bytes = choice < 8 ? 8 + draw(traffic, 100000) : MOST_BYTES;
	return launch(traffic, flight,
		      KVL_OP(.kind = KVL_OP_GET, .flags = choice < 8 ? KVL_OP_RANGE : 0));
}

int traffic_step(struct traffic *traffic)
{
	struct flight *flight = &traffic->flights[traffic->steps++ % TRAFFIC_FLIGHTS];
	int status = land(traffic, flight);

	if (status)
		return status;
	*flight = (struct flight){flight->words, .name = draw(traffic, traffic->plan.names)};
	return draw(traffic, 8) < traffic->plan.writes_in_8 ? start_write(traffic, flight)
							    : start_read(traffic, flight);
}

/* ---- The beginning and the end -------------------------------------------------------------- */

enum { BUFFER_BYTES = MOST_BYTES + 8 };

static int open_buffer(kvl_node *node, struct flight *flight, enum memory memory)
{
	void *words = NULL;
	int status = memory == ALLOCATED ? kvl_alloc(node, BUFFER_BYTES, &words) : 0;

	if (status)
		return status;
	CHECK(words || (words = malloc(BUFFER_BYTES)));
	flight->words = memset(words, FILLER, BUFFER_BYTES);
	return memory == REGISTERED ? kvl_register(node, words, BUFFER_BYTES, 0) : 0;
}

int traffic_open(struct traffic **opened, kvl_node *node, const struct traffic_plan *plan)
{
	struct traffic *traffic = *opened = malloc(sizeof(*traffic));
	int status = 0;

	CHECK(traffic && plan->writer && plan->names <= MAX_TRAFFIC_NAMES);
	*traffic = (struct traffic){node, *plan, .random = plan->seed << 16 | plan->writer};
	for (unsigned i = 0; !status && i < TRAFFIC_FLIGHTS; i++)
		status = open_buffer(node, &traffic->flights[i], i % MEMORY_KINDS);
	return status;
}

const struct traffic_counts *traffic_counts(const struct traffic *traffic)
{
	return &traffic->counts;
}

static void check_fence(const struct traffic *traffic, const struct flight *flight)
{
	unsigned char *bytes = memset(flight->words, FILLER, BUFFER_BYTES);

	traffic->plan.await_late_writes();
	if (bytes[0] != FILLER || memcmp(bytes, bytes + 1, BUFFER_BYTES - 1) != 0)
		FAIL("a destination was written after its op had ended");
}

void traffic_close(struct traffic *traffic)
{
	for (unsigned i = 0; traffic && i < TRAFFIC_FLIGHTS && traffic->flights[i].words; i++) {
		const struct flight *flight = &traffic->flights[i];

		if (flight->op.kind)
			kvl_wait(traffic->node, flight->request, -1);
		if (traffic->plan.await_late_writes)
			check_fence(traffic, flight);
		if (i % MEMORY_KINDS == REGISTERED)
			kvl_unregister(traffic->node, flight->words); /* if it ever was */
		if (i % MEMORY_KINDS == ALLOCATED)
			CHECK_OK(kvl_free(traffic->node, flight->words));
		else
			free(flight->words);
	}
	free(traffic);
}

struct audit {
	kvl_node *node;
	int status;
};

static bool holds_what_it_lists(void *subject)
{
	static struct kvl_object_entry entries[MAX_TRAFFIC_NAMES];
	struct audit *audit = subject;
	struct kvl_object_usage usage;
	size_t count = MAX_TRAFFIC_NAMES;
	uint64_t bytes = 0;

	if ((audit->status = kvl_list(audit->node, NULL, NULL, entries, &count, NULL)) ||
	    (audit->status = kvl_get_object_usage(audit->node, &usage, NULL)))
		return true;
	for (size_t i = 0; i < count; i++)
		bytes += entries[i].info.bytes;
	return usage.objects == count && usage.bytes == bytes && usage.held_bytes == bytes;
}

int traffic_await_no_leak(struct process *self)
{
	struct audit audit = {self->node, 0};

	job_await_condition(self->job, holds_what_it_lists, &audit,
			    "the servers to free the old versions of objects");
	return audit.status;
}
