/* Readers and writers that are slow, or die, or just leave. */
#include "objects.h"

static struct job *start_with_observer(const size_t *bytes, process_function *member,
				       process_function *observer)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 2, .argument = bytes,
					 .options = "lanes=2 max_workers=2 peer_timeout=0"));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0, .body = member));
	job_spawn(job, PROCESS(.rank = 1, .options = "observer=on", .body = observer));
	return job;
}

static const size_t whole = MIB + 1, striped = 6 * MIB;

static size_t size_for(const struct process *self)
{
	return *(const size_t *)self->argument;
}

static void replace_under_a_reader(struct process *self)
{
	size_t bytes = size_for(self);

	PUT(self->node, "x", bytes, 0);
	job_await(self->job, "held", 1);
	for (uint64_t seed = 1; seed <= 3; seed++)
		PUT(self->node, "x", bytes, seed);
	CHECK_EQ(usage_of(self->node).held_bytes, 2 * bytes);
	job_post(self->job, "replaced");
	await_held_bytes(self, bytes);
	check_object(self->node, "x", bytes, 3);
}

static void hold(struct process *self)
{
	kvl_object *object;

	CHECK_OK(kvl_await_version(self->node, "x", 0, -1, NULL, NULL));
	CHECK_OK(kvl_object_open(self->node, "x", &object, NULL, NULL));
	job_post(self->job, "held");
	job_await(self->job, "may leave", 1);
}

TEST(a_reader_that_dies_or_leaves_lets_go_of_its_version)
{
	for (int variant = 0; variant < 4; variant++) {
		struct job *job = start_with_observer(variant % 2 ? &striped : &whole,
						      replace_under_a_reader, hold);

		job_await(job, "replaced", 1);
		if (variant / 2)
			process_kill(job_process(job, KVL_ROLE_WORKER, 1));
		job_post(job, "may leave");
		job_finish(job);
	}
}

static bool has_a_put_under_way(void *node)
{
	struct kvl_object_usage usage = usage_of(node);

	return usage.held_bytes > usage.bytes;
}

static void outlive_a_writer(struct process *self)
{
	size_t bytes = size_for(self);
	struct buffer dst = buffer_open(self->node, PLAIN, bytes);

	CHECK_OK(kvl_await_version(self->node, "x", 0, -1, NULL, NULL));
	for (int turn = 0; !job_count(self->job, "caught"); turn++) {
		job_await(self->job, "stopped", turn + 1);
		if (has_a_put_under_way(self->node))
			job_post(self->job, "caught");
		job_post(self->job, "looked");
	}
	job_await(self->job, "dropped", 1);
	await_held_bytes(self, bytes);
	CHECK_OK(kvl_get(self->node, "x", dst.data, &bytes, NULL));
	CHECK_EQ(bytes, dst.bytes);
	CHECK(memcmp(dst.data, dst.data + 1, bytes - 1) == 0);
	buffer_close(&dst);
}

static void write_for_ever(struct process *self)
{
	struct buffer src[] = {buffer_open(self->node, PLAIN, size_for(self)),
			       buffer_open(self->node, PLAIN, size_for(self))};

	memset(src[1].data, 1, src[1].bytes);
	for (unsigned i = 0;; i = !i) {
		CHECK_OK(kvl_put(self->node, "x", &(struct kvl_part){src[i].data, src[i].bytes}, 1,
				 NULL));
		job_post(self->job, "put");
	}
}

/* It is stopped again and again, until that is in the middle of a put. */
TEST(a_writer_that_dies_half_way_changes_nothing_and_leaks_nothing)
{
	for (int variant = 0; variant < 2; variant++) {
		struct job *job = start_with_observer(variant ? &striped : &whole, outlive_a_writer,
						      write_for_ever);
		struct process *writer = job_process(job, KVL_ROLE_WORKER, 1);

		for (int turn = 0; !job_count(job, "caught"); turn++) {
			process_continue(writer);
			job_await(job, "put", job_count(job, "put") + 1);
			process_stop(writer);
			job_post(job, "stopped");
			job_await(job, "looked", turn + 1);
		}
		process_kill(writer);
		job_await_log(job, "the job goes on without it");
		job_post(job, "dropped");
		job_finish(job);
	}
}
