#include "objects.h"

enum { FILLER = 0x5a, GUARD_BYTES = 64 };

struct buffer buffer_open(kvl_node *node, enum memory memory, size_t bytes)
{
	void *data = NULL;

	if (memory == ALLOCATED)
		CHECK_OK(kvl_alloc(node, bytes + GUARD_BYTES, &data));
	else
		CHECK((data = malloc(bytes + GUARD_BYTES)));
	memset(data, FILLER, bytes + GUARD_BYTES);
	if (memory == REGISTERED)
		CHECK_OK(kvl_register(node, data, bytes + GUARD_BYTES, 0));
	return (struct buffer){node, memory, data, bytes};
}

void check_untouched(const char *data, size_t bytes)
{
	CHECK(!bytes || (data[0] == FILLER && memcmp(data, data + 1, bytes - 1) == 0));
}

void buffer_close(struct buffer *buffer)
{
	check_untouched(buffer->data + buffer->bytes, GUARD_BYTES);
	if (buffer->memory == REGISTERED)
		CHECK_OK(kvl_unregister(buffer->node, buffer->data));
	if (buffer->memory == ALLOCATED)
		CHECK_OK(kvl_free(buffer->node, buffer->data));
	else
		free(buffer->data);
}

void fill_contents(char *data, size_t bytes, uint64_t seed, uint64_t offset)
{
	uint64_t base = next_random(&seed);

	for (size_t at = 0, run; at < bytes; at += run) {
		uint64_t word = base + (offset + at) / 8 * UINT64_C(0x9e3779b97f4a7c15);
		size_t skipped = (offset + at) % 8;

		run = 8 - skipped < bytes - at ? 8 - skipped : bytes - at;
		if (run == 8)
			memcpy(data + at, &word, 8);
		else
			memcpy(data + at, (const char *)&word + skipped, run);
	}
}

void check_contents(const char *data, size_t bytes, uint64_t seed, uint64_t offset)
{
	char expected[4096];

	for (size_t at = 0, run; at < bytes; at += run) {
		run = bytes - at < sizeof(expected) ? bytes - at : sizeof(expected);
		fill_contents(expected, run, seed, offset + at);
		if (memcmp(data + at, expected, run) != 0)
			FAIL("of %zu bytes, the %zu from %zu on are wrong", bytes, run, at);
	}
}

int try_put(kvl_node *node, const char *name, size_t bytes, uint64_t seed)
{
	struct buffer src = buffer_open(node, PLAIN, bytes);

	fill_contents(src.data, bytes, seed, 0);

	int status = kvl_put(node, name, &(struct kvl_part){src.data, bytes}, 1, NULL);

	buffer_close(&src);
	return status;
}

void check_object(kvl_node *node, const char *name, size_t bytes, uint64_t seed)
{
	struct buffer dst = buffer_open(node, PLAIN, bytes);
	size_t length = bytes;

	CHECK_OK(kvl_get(node, name, dst.data, &length, NULL));
	CHECK_EQ(length, bytes);
	check_contents(dst.data, bytes, seed, 0);
	buffer_close(&dst);
}

struct kvl_object_usage usage_of(kvl_node *node)
{
	struct kvl_object_usage usage;

	CHECK_OK(kvl_get_object_usage(node, &usage, NULL));
	return usage;
}

struct holding {
	kvl_node *node;
	uint64_t bytes;
};

static bool holds(void *subject)
{
	const struct holding *holding = subject;

	return usage_of(holding->node).held_bytes == holding->bytes;
}

void await_held_bytes(struct process *self, uint64_t bytes)
{
	job_await_condition(self->job, holds, &(struct holding){self->node, bytes},
			    "the servers to hold the right number of bytes");
}

static bool has_no_memory(void *node)
{
	return !usage_of(node).memory_bytes;
}

void await_no_memory(struct process *self)
{
	job_await_condition(self->job, has_no_memory, self->node, "the memory to be given back");
}

static void in_a_small_cgroup(struct process *self)
{
	(void)self;
	pretend_cgroup_limit("50331648");
}

void run_in_cgroups(int servers, process_function *body, const void *argument)
{
	NEED_CGROUP_FILES();

	struct job *job =
		job_create(JOB(.workers = 1, .servers = servers, .options = "lanes=2 pool_bytes=1M",
			       .body = body, .argument = argument));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	for (int rank = 0; rank < servers; rank++)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = rank,
				       .before_open = in_a_small_cgroup));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

int fill_up(kvl_node *node, const char *prefix, size_t bytes)
{
	for (int count = 0;; count++) {
		int status =
			try_put(node, formatted("%s%d", prefix, count), bytes, (uint64_t)count);

		if (status == -ENOMEM)
			return count;
		CHECK_OK(status);
	}
}
