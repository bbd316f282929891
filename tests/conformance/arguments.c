/* Bad arguments get an error that names the cause, and leave the job as it was. */
#include "support.h"

static void pass_null_handles(struct process *self)
{
	struct kvl_event event;
	kvl_queue *queue;
	kvl_key *key;
	void *buffer;

	CHECK_FAILS(kvl_open(NULL, NULL), -EINVAL, "NULL");
	CHECK_FAILS(kvl_serve(NULL), -EINVAL, "kvl_serve");
	CHECK_FAILS(kvl_abort(NULL, NULL), -EINVAL, "kvl_abort");
	CHECK_FAILS(kvl_rank(NULL), -EINVAL, "kvl_rank");
	CHECK_FAILS(kvl_num_workers(NULL), -EINVAL, "kvl_num_workers");
	CHECK_FAILS(kvl_num_servers(NULL), -EINVAL, "kvl_num_servers");
	CHECK_FAILS(kvl_barrier(NULL), -EINVAL, "kvl_barrier");
	CHECK_FAILS(kvl_alloc(NULL, 4, &buffer), -EINVAL, "kvl_alloc");
	CHECK_FAILS(kvl_declare(NULL, INT_KEY("key", 4), &key), -EINVAL, "kvl_declare");
	CHECK_FAILS(kvl_undeclare(NULL), -EINVAL, "key is NULL");
	CHECK_FAILS(kvl_push(NULL, &event, 4, NULL), -EINVAL, "kvl_push");
	CHECK_FAILS(kvl_pull(NULL, &event, 4, NULL), -EINVAL, "kvl_pull");
	CHECK_FAILS(kvl_pushpull(NULL, &event, &event, 4, NULL), -EINVAL, "kvl_pushpull");
	CHECK_FAILS(kvl_set(NULL, &event, 4, NULL), -EINVAL, "kvl_set");
	CHECK_FAILS(kvl_broadcast(NULL, &event, 4, 0, NULL), -EINVAL, "kvl_broadcast");
	CHECK_FAILS(kvl_wait(NULL, 1, 0), -EINVAL, "kvl_wait");
	CHECK_FAILS(kvl_queue_submit(NULL, NULL, 0), -EINVAL, "queue is NULL");
	CHECK_FAILS(kvl_queue_poll(NULL, &event, 1, 0), -EINVAL, "queue is NULL");
	CHECK_FAILS(kvl_queue_fd(NULL), -EINVAL, "queue is NULL");
	CHECK(kvl_queue_error(NULL, 0) && !kvl_transport(NULL, 0));
	CHECK_EQ(kvl_node_role(NULL), 0);
	CHECK_OK(kvl_close(NULL));
	CHECK_OK(kvl_free(self->node, NULL));
	CHECK_OK(kvl_queue_close(NULL));

	CHECK_FAILS(kvl_alloc(self->node, 4, NULL), -EINVAL, "buffer is NULL");
	CHECK_FAILS(kvl_register(self->node, NULL, 4, 0), -EINVAL, "buffer is NULL");
	CHECK_FAILS(kvl_declare(self->node, NULL, &key), -EINVAL, "spec is NULL");
	CHECK_FAILS(kvl_declare(self->node, INT_KEY("key", 4), NULL), -EINVAL, "key is NULL");
	CHECK_FAILS(kvl_submit(self->node, NULL, 1, NULL), -EINVAL, "ops is NULL");
	CHECK_FAILS(kvl_queue_open(self->node, NULL), -EINVAL, "queue is NULL");
	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_FAILS(kvl_queue_submit(queue, NULL, 1), -EINVAL, "ops is NULL");
	CHECK_FAILS(kvl_queue_poll(queue, NULL, 1, 0), -EINVAL, "events is NULL");
	CHECK_FAILS(kvl_queue_poll(queue, &event, 0, 0), -EINVAL, "max is 0");
	CHECK_FAILS(kvl_queue_poll(queue, &event, 1, -2), -EINVAL, "timeout_ms is -2");
}

TEST(null_arguments_are_named)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = pass_null_handles));
}

static void declare_badly(struct process *self)
{
	char long_name[257] = {0};
	const struct {
		const struct kvl_key_spec *spec;
		const char *cause;
	} cases[] = {
		{&(struct kvl_key_spec){.name = "k", .count = 1}, "size field"},
		{KVL_KEY(.count = 1), "name"},
		{KVL_KEY(.name = "", .count = 1), "name"},
		{KVL_KEY(.name = long_name, .count = 1), "255 bytes"},
		{KVL_KEY(.name = "k"), "count is 0"},
		{KVL_KEY(.name = "k", .count = UINT64_C(1) << 62), "count is 4611686018427387904"},
		{KVL_KEY(.name = "k", .count = 1, .dtype = KVL_MODE_SYNC), "dtype"},
		{KVL_KEY(.name = "k", .count = 1, .dtype = KVL_U8 + 1), "dtype"},
		{KVL_KEY(.name = "k", .count = 1, .mode = KVL_F32), "mode"},
		{KVL_KEY(.name = "k", .count = 1, .reduce = KVL_UPDATE_ADD), "reduce"},
		{KVL_KEY(.name = "k", .count = 1, .reduce = KVL_REDUCE_MAX), "for collectives"},
		{KVL_KEY(.name = "k", .count = 1, .update = KVL_REDUCE_SUM), "update"},
		{KVL_KEY(.name = "k", .count = 1, .flags = 1U << 31), "flags"},
	};
	kvl_key *key;

	memset(long_name, 'n', sizeof(long_name) - 1);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		CHECK_FAILS(kvl_declare(self->node, cases[i].spec, &key), -EINVAL, cases[i].cause);
	declare(self->node, KVL_KEY(.name = "k", .count = 2));
}

TEST(bad_declarations_name_the_field)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = declare_badly));
}

static void submit_badly(struct process *self)
{
	struct model model = model_open(self->node, INT_KEY("sync", 16, .update = KVL_UPDATE_ADD));
	kvl_key *key = model.key;
	kvl_key *async = declare(self->node, INT_KEY("async", 16, .mode = KVL_MODE_ASYNC));
	int32_t *array = alloc_ints(self->node, 32, 1);
	const struct {
		struct kvl_op op;
		const char *cause;
	} cases[] = {
		{{.kind = KVL_OP_PUSH, .key = key, .src = array, .bytes = 4}, "size field"},
		{KVL_OP(.kind = KVL_OP_PUSH, .src = array, .bytes = 4), "key is NULL"},
		{KVL_OP(.kind = KVL_F32, .key = key, .src = array, .bytes = 4), "kind is 0x20"},
		{KVL_OP(.key = key, .dst = array, .bytes = 4), "kind is 0"},
		{KVL_OP(.key = key, .src = array), "0 bytes at offset 0"},
		{KVL_OP(.key = key, .src = array, .bytes = 6), "6 bytes at offset 0"},
		{KVL_OP(.key = key, .src = array, .offset = 2, .bytes = 4), "at offset 2"},
		{KVL_OP(.key = key, .src = array, .offset = 16, .bytes = 4), "at offset 16"},
		{KVL_OP(.key = key, .src = array, .offset = UINT64_MAX - 3, .bytes = 8), "8 bytes"},
		{KVL_OP(.key = key, .src = array, .bytes = 4, .flags = 1ULL << 63), "flags"},
		{KVL_OP(.key = key, .src = array + 6, .bytes = 16), "overrun"},
	};
	kvl_request request;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		CHECK_FAILS(kvl_submit(self->node, &cases[i].op, 1, &request), -EINVAL,
			    cases[i].cause);
	CHECK_FAILS(kvl_push(key, array, 12, NULL), -EINVAL, "the length is 12 bytes");
	CHECK_CONTAINS(kvl_error(), "\"sync\"");
	CHECK_FAILS(kvl_pull(key, array, 20, NULL), -EINVAL, "the length is 20 bytes");
	CHECK_FAILS(kvl_pull(key, NULL, 16, NULL), -EINVAL, "dst is NULL");
	CHECK_FAILS(kvl_pushpull(key, array, NULL, 16, NULL), -EINVAL, "dst is NULL");
	CHECK_FAILS(kvl_pushpull(key, array, array + 3, 16, NULL), -EINVAL, "overlap");
	CHECK_FAILS(kvl_pushpull(key, array + 1, array, 16, NULL), -EINVAL, "overlap");
	CHECK_FAILS(kvl_set(key, NULL, 16, NULL), -EINVAL, "src is NULL");
	CHECK_FAILS(kvl_push(async, NULL, 16, NULL), -EINVAL, "src is NULL");
	CHECK_FAILS(kvl_broadcast(async, array, 16, 0, NULL), -EINVAL, "async");
	CHECK_FAILS(kvl_broadcast(key, NULL, 16, 0, NULL), -EINVAL, "NULL");
	CHECK_FAILS(kvl_broadcast(key, array, 16, 1, NULL), -EINVAL, "root is 1");
	CHECK_FAILS(kvl_broadcast(key, array, 16, -1, NULL), -EINVAL, "root is -1");

	CHECK_OK(kvl_pushpull(async, array, array + 4, 16, NULL)); /* neighbours don't overlap */
	model_exchange(&model, EXCHANGE(.seed = 1));
	model_close(&model);
	CHECK_OK(kvl_free(self->node, array));
}

TEST(bad_ops_name_the_cause_and_change_nothing)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = submit_badly));
}

static void manage_memory_badly(struct process *self)
{
	static char own[300];
	kvl_node *node = self->node;
	int32_t *allocated = alloc_ints(node, 100, 0);
	void *buffer;

	CHECK_FAILS(kvl_alloc(node, 0, &buffer), -EINVAL, "bytes is 0");
	CHECK_FAILS(kvl_alloc(node, SIZE_MAX, &buffer), -ENOMEM, "more than");
	CHECK_FAILS(kvl_alloc(node, (size_t)1 << 50, &buffer), -ENOMEM, "more than");
	CHECK_FAILS(kvl_register(node, own, 0, 0), -EINVAL, "bytes is 0");
	CHECK_FAILS(kvl_register(node, own, 100, 1U << 31), -EINVAL, "flags");
	CHECK_FAILS(kvl_register(node, own, SIZE_MAX, 0), -EFAULT, "not all mapped");
	CHECK_FAILS(kvl_register(node, allocated + 1, 4, 0), -EEXIST, "kvl_alloc");

	CHECK_OK(kvl_register(node, own + 100, 100, 0));
	CHECK_FAILS(kvl_register(node, own, 101, 0), -EEXIST, "overlap");
	CHECK_FAILS(kvl_register(node, own + 199, 10, 0), -EEXIST, "overlap");
	CHECK_FAILS(kvl_register(node, own, 300, 0), -EEXIST, "overlap");
	CHECK_OK(kvl_register(node, own, 100, 0));
	CHECK_OK(kvl_register(node, own + 200, 100, 0));

	CHECK_FAILS(kvl_free(node, own), -EINVAL, "kvl_alloc");
	CHECK_FAILS(kvl_free(node, allocated + 1), -EINVAL, "kvl_alloc");
	CHECK_FAILS(kvl_unregister(node, allocated), -EINVAL, "kvl_register");
	CHECK_FAILS(kvl_unregister(node, own + 1), -EINVAL, "kvl_register");
	CHECK_OK(kvl_free(node, allocated));
	CHECK_OK(kvl_unregister(node, own));
	CHECK_EQ(kvl_free(node, allocated), -EINVAL);
	CHECK_EQ(kvl_unregister(node, own), -EINVAL);
}

TEST(bad_allocations_and_registrations_name_the_cause)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = manage_memory_badly));
}

static void pass_grown_structs(struct process *self)
{
	struct {
		struct kvl_key_spec known;
		uint64_t later;
	} spec = {*INT_KEY("grown", 4), 1};
	struct {
		struct kvl_op known;
		uint64_t later;
	} ops[2] = {0};
	int32_t five = 5, value = 0;
	kvl_key *key;

	spec.known.size = sizeof(spec);
	CHECK_FAILS(kvl_declare(self->node, &spec.known, &key), -EINVAL, kvl_version());
	spec.later = 0;
	key = declare(self->node, &spec.known);

	ops[0].known = KVL_OP(.kind = KVL_OP_SET, .key = key, .src = &five, .bytes = 4);
	ops[1].known = KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = &value, .bytes = 4);
	ops[0].known.size = sizeof(ops[0]);
	CHECK_FAILS(kvl_submit(self->node, &ops[0].known, 2, NULL), -EINVAL, "size field");
	ops[1].known.size = sizeof(ops[1]);
	ops[1].later = 1;
	CHECK_FAILS(kvl_submit(self->node, &ops[0].known, 2, NULL), -EINVAL, kvl_version());
	ops[1].later = 0;
	CHECK_OK(kvl_submit(self->node, &ops[0].known, 2, NULL));
	CHECK_EQ(value, 5);
}

TEST(structs_of_a_later_header_work_while_their_new_fields_are_zero)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = pass_grown_structs));
}

/* As release 0.1 had them, on a 64-bit machine. */
enum { SPEC_BYTES = 72, OP_BYTES = 80, UPDATER_BYTES = 88, ENVELOPE_BYTES = 56, LINK_BYTES = 72 };
enum { LATER_BYTES = 24 };

/* Gives it that size. What lies beyond would be refused, or crash, if it were read. */
static void *resized(const void *known, size_t known_bytes, uint32_t size)
{
	static uint64_t room[32];

	memset(room, 0xff, sizeof(room));
	memset(room, 0, size);
	memcpy(room, known, size < known_bytes ? size : known_bytes);
	if (size < known_bytes) /* a field that is cut short is missing too */
		memset((char *)room + size / 8 * 8, 0xff, size % 8);
	return memcpy(room, &size, sizeof(size));
}

/* `call` gets the struct as `given`. */
#define FOR_EVERY_SIZE(known, released, call, success)                                             \
	for (uint32_t size = 0; size <= sizeof(known) + LATER_BYTES; size++) {                     \
		void *given = resized(&(known), sizeof(known), size);                              \
                                                                                                   \
		if (size < (released))                                                             \
			CHECK_FAILS(call, -EINVAL, "size field");                                  \
		else                                                                               \
			CHECK_EQ(call, success);                                                   \
	}

static void pass_every_size(struct process *self)
{
	kvl_node *node = self->node;
	int32_t one = 1, value = 0;
	const struct kvl_key_spec spec = *INT_KEY("sized", 4);
	const struct kvl_updater updater = *KVL_UPDATER(.kind = KVL_UPDATE_ADD);
	const struct kvl_envelope envelope = *KVL_ENVELOPE(.roles = KVL_SERVERS);
	const struct kvl_link_counters counters = {0};
	const struct kvl_op barrier = KVL_OP(.kind = KVL_OP_BARRIER);
	struct kvl_op op = KVL_OP(.kind = KVL_OP_PUSHPULL, .src = &one, .dst = &value, .bytes = 4);

	FOR_EVERY_SIZE(spec, SPEC_BYTES, kvl_declare(node, given, &op.key), 0)
	FOR_EVERY_SIZE(updater, UPDATER_BYTES, kvl_set_updater(op.key, given, NULL), 0)
	FOR_EVERY_SIZE(op, OP_BYTES, kvl_submit(node, given, 1, NULL), 0)
	FOR_EVERY_SIZE(barrier, OP_BYTES, kvl_submit(node, given, 1, NULL), 0)
	FOR_EVERY_SIZE(envelope, ENVELOPE_BYTES, kvl_send(node, given, NULL), -ENOSYS)
	FOR_EVERY_SIZE(counters, LINK_BYTES, kvl_counters(node, 0, given), 0)
	CHECK_EQ(value, sizeof(op) + LATER_BYTES - OP_BYTES + 1);

	/* An array's stride is the caller's size. */
	_Alignas(struct kvl_op) char batch[3][OP_BYTES];

	memcpy(batch[0], resized(&op, sizeof(op), OP_BYTES), OP_BYTES);
	memcpy(batch[1], resized(&barrier, sizeof(op), OP_BYTES), OP_BYTES);
	memcpy(batch[2], batch[0], OP_BYTES);
	CHECK_OK(kvl_submit(node, (const void *)batch, 3, NULL));
	CHECK_EQ(value, sizeof(op) + LATER_BYTES - OP_BYTES + 3);
}

TEST(structs_may_have_any_size_from_the_released_one_on)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = pass_every_size));
}
