/* Barriers, checkpoints, declarations, sends and changes of updater as ops, like any other. */
#include <ftw.h>
#include <poll.h>
#include <unistd.h>

#include "support.h"

/* Longer than it takes to prove a deadlock. */
enum { LONG_WAIT_US = 900000 };

#define BARRIER(...) KVL_OP(.kind = KVL_OP_BARRIER, __VA_ARGS__)
#define SAVE(...) KVL_OP(.kind = KVL_OP_SAVE, .name = folder, __VA_ARGS__)
#define RESTORE(...) KVL_OP(.kind = KVL_OP_RESTORE, .name = folder, __VA_ARGS__)
#define SEND(...) KVL_OP(.kind = KVL_OP_SEND, .src = KVL_ENVELOPE(__VA_ARGS__))
#define DECLARE(spec, handle) KVL_OP(.kind = KVL_OP_DECLARE, .src = (spec), .dst = (handle))
#define SET_UPDATER(handle, ...)                                                                   \
	KVL_OP(.kind = KVL_OP_SET_UPDATER, .key = (handle), .src = KVL_UPDATER(__VA_ARGS__))
#define PUSHPULL(handle, from, to)                                                                 \
	KVL_OP(.kind = KVL_OP_PUSHPULL, .key = (handle), .src = (from), .dst = (to), .bytes = 4)

static const int32_t one = 1;
static char folder[64];

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
	(void)info, (void)type, (void)walk;
	return remove(path);
}

static void make_folder(void)
{
	snprintf(folder, sizeof(folder), "/tmp/kvlane-test.XXXXXX");
	CHECK(mkdtemp(folder));
}

static void remove_folder(void)
{
	CHECK_OK(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}

static void run_with_folder(const struct job_plan *plan)
{
	make_folder();
	run_job(plan);
	remove_folder();
}

static kvl_request start(struct process *self, struct kvl_op op)
{
	kvl_request request;

	CHECK_OK(kvl_submit(self->node, &op, 1, &request));
	return request;
}

static void check_pending(struct process *self, kvl_request request)
{
	CHECK_FAILS(kvl_wait(self->node, request, 0), -EAGAIN, "pending");
	CHECK_FAILS(kvl_wait(self->node, request, 20), -EAGAIN, "pending");
}

static void check_ends_once(struct process *self, kvl_request request)
{
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_FAILS(kvl_wait(self->node, request, 0), -EINVAL, "taken");
}

/* Each op's cookie is its index. */
static kvl_queue *enqueue(struct process *self, struct kvl_op *ops, size_t count)
{
	kvl_queue *queue;

	for (size_t i = 0; i < count; i++)
		ops[i].user = i;
	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_OK(kvl_queue_submit(queue, ops, count));
	return queue;
}

/* Takes one event for each op, and closes the queue. `places` gets where each came, or is NULL. */
static void reap(kvl_queue *queue, size_t count, int status, const char *cause, size_t *places)
{
	struct kvl_event event;
	uint64_t seen = 0;

	for (size_t i = 0; i < count; i++) {
		CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
		if (event.status != status)
			FAIL("op %" PRIu64 " gave %d: %s", event.user, event.status,
			     kvl_queue_error(queue, 0));
		CHECK_CONTAINS(kvl_queue_error(queue, 0), cause);
		CHECK(event.user < count && !(seen >> event.user & 1));
		seen |= UINT64_C(1) << event.user;
		if (places)
			places[event.user] = i;
	}
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, 0), 0);
	CHECK_OK(kvl_queue_close(queue));
}

static void acknowledge(void *node, struct kvl_message *request)
{
	CHECK_OK(kvl_reply(node, request, NULL, 0));
}

static void count_reply(void *count, const struct kvl_message *reply)
{
	*(uint64_t *)count += reply->tag;
}

/* Worker 1 does its part only when worker 0 has seen the op time out. */
static void time_out_and_end(struct process *self, struct kvl_op op, int step)
{
	if (self->rank)
		job_await(self->job, "timed out", step);

	kvl_request request = start(self, op);

	if (!self->rank) {
		check_pending(self, request);
		job_post(self->job, "timed out");
	}
	check_ends_once(self, request);
}

static void wait_for_the_other(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("key", 4));
	char blob[8] = "";
	size_t length = sizeof(blob);
	uint64_t replies = 0;

	time_out_and_end(self, BARRIER(), 1);
	time_out_and_end(self, SET_UPDATER(key, .kind = KVL_UPDATE_ADD), 2);
	time_out_and_end(self, SAVE(.src = "blob", .bytes = 5), 3);
	time_out_and_end(self, RESTORE(.dst = blob, .length = &length), 4);
	CHECK_CONTAINS(blob, "blob");
	CHECK_EQ(length, 5);
	if (self->rank) {
		job_await(self->job, "timed out", 5);
		CHECK_OK(kvl_on_message(self->node, acknowledge, self->node));
	} else {
		time_out_and_end(self,
				 SEND(.roles = KVL_WORKERS, .rank = 1, .tag = 7,
				      .on_reply = count_reply, .context = &replies),
				 5);
		CHECK_EQ(replies, 7);
	}
	CHECK_OK(kvl_barrier(self->node));
}

TEST(ops_that_need_another_worker_time_out_and_then_complete)
{
	run_with_folder(JOB(.workers = 2, .servers = 2, .body = wait_for_the_other));
}

static void wait_for_the_scheduler(struct process *self)
{
	kvl_key *key = NULL, *old = declare(self->node, INT_KEY("old", 4));
	char name[] = "new", blob[8] = "";
	struct kvl_key_spec spec = *INT_KEY(name, 4);
	size_t length = sizeof(blob);
	int32_t value;

	CHECK_OK(kvl_save(self->node, folder, "blob", 5));
	ask_for_stop(self);

	const kvl_request requests[] = {
		start(self, KVL_OP(.kind = KVL_OP_DROP, .name = "old")),
		start(self, DECLARE(&spec, &key)),
		start(self, KVL_OP(.kind = KVL_OP_UNDECLARE, .key = old)),
		start(self, KVL_OP(.kind = KVL_OP_READ_BLOB, .name = folder, .dst = blob,
				   .length = &length)),
	};

	memset(&spec, 0xff, sizeof(spec)); /* both were copied */
	name[0] = 'f';
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		check_pending(self, requests[i]);
	job_post(self->job, "timed out");
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		check_ends_once(self, requests[i]);
	CHECK(key == declare(self->node, INT_KEY("new", 4)));
	CHECK_OK(kvl_pull(key, &value, 4, NULL));
	CHECK_FAILS(kvl_drop(self->node, "old"), -ENOENT, "old");
	CHECK_CONTAINS(blob, "blob");
	CHECK_EQ(length, 5);
}

TEST(ops_that_need_the_scheduler_time_out_and_then_complete)
{
	make_folder();

	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .options = "peer_timeout=0",
					.body = wait_for_the_scheduler));
	struct process *scheduler = job_process(job, KVL_ROLE_SCHEDULER, 0);

	stop_when_asked(scheduler);
	job_await(job, "timed out", 1);
	process_continue(scheduler);
	job_finish(job);
	remove_folder();
}

/* Worker 1 comes late, so the push after the save would be ready long before the save is. */
static void queue_a_whole_run(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("key", 4));
	kvl_key *own =
		declare(self->node, INT_KEY(self->rank ? "b" : "a", 4, .mode = KVL_MODE_ASYNC,
					    .update = KVL_UPDATE_ADD));
	int32_t sums[3], counts[3];
	struct kvl_op ops[] = {
		SET_UPDATER(key, .kind = KVL_UPDATE_ADD),
		PUSHPULL(key, &one, &sums[0]),
		PUSHPULL(own, &one, &counts[0]),
		SAVE(),
		PUSHPULL(key, &one, &sums[1]),
		PUSHPULL(own, &one, &counts[1]),
		BARRIER(),
		RESTORE(),
		PUSHPULL(key, &one, &sums[2]),
		PUSHPULL(own, &one, &counts[2]),
	};
	size_t places[ARRAY_SIZE(ops)];

	if (self->rank)
		job_await(self->job, "queued", 1);

	kvl_queue *queue = enqueue(self, ops, ARRAY_SIZE(ops));

	if (!self->rank)
		CHECK_FAILS(kvl_queue_close(queue), -EBUSY, "pending");
	job_post(self->job, "queued");
	reap(queue, ARRAY_SIZE(ops), 0, "", places);
	CHECK(sums[0] == 2 && sums[1] == 4 && sums[2] == 4);
	CHECK(counts[0] == 1 && counts[1] == 2 && counts[2] == 2);
	CHECK(places[1] < places[3] && places[2] < places[3]);
	CHECK(places[3] < places[6] && places[6] < places[7]);
}

TEST(a_queued_checkpoint_falls_between_the_ops_before_and_after_it)
{
	run_with_folder(JOB(.workers = 2, .servers = 2, .body = queue_a_whole_run));
}

static void declare_and_restore(struct process *self)
{
	enum { KEYS = 20 };
	struct kvl_key_spec specs[KEYS];
	struct kvl_op ops[KEYS + 1];
	kvl_key *keys[KEYS];
	char names[KEYS][8];
	int32_t value = 0;

	for (int i = 0; i < KEYS; i++) {
		snprintf(names[i], sizeof(names[i]), "key %d", i);
		specs[i] = *INT_KEY(names[i], 4);
		CHECK_OK(kvl_set(keys[i] = declare(self->node, &specs[i]), &one, 4, NULL));
		ops[i] = KVL_OP(.kind = KVL_OP_UNDECLARE, .key = keys[i]);
	}
	CHECK_OK(kvl_save(self->node, folder, NULL, 0));
	CHECK_OK(kvl_submit(self->node, ops, KEYS, NULL));
	CHECK_FAILS(kvl_submit(self->node, &RESTORE(), 1, NULL), -EINVAL, "no worker has declared");
	for (int i = 0; i < KEYS; i++)
		ops[i] = DECLARE(&specs[i], &keys[i]);
	ops[KEYS] = RESTORE();
	CHECK_OK(kvl_submit(self->node, ops, KEYS + 1, NULL));
	CHECK_OK(kvl_pull(keys[KEYS - 1], &value, 4, NULL));
	CHECK_EQ(value, 1);
}

TEST(a_restore_comes_after_the_declarations_of_its_batch)
{
	run_with_folder(JOB(.workers = 1, .servers = 1, .body = declare_and_restore));
}

static void queue_state_ops(struct process *self)
{
	kvl_key *table = declare(self->node, INT_KEY("table", 4, .flags = KVL_KEY_TABLE));
	const uint64_t id = 77, nine = 9;
	uint64_t steps = 0, pages[2][4];
	struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_SET, .key = table, .ids = &id, .src = &one, .bytes = 4),
		KVL_OP(.kind = KVL_OP_SET_STEPS, .key = table, .src = &nine),
		KVL_OP(.kind = KVL_OP_GET_STEPS, .key = table, .dst = &steps),
		KVL_OP(.kind = KVL_OP_SCAN_ROWS, .key = table, .dst = pages[0], .bytes = 32),
		KVL_OP(.kind = KVL_OP_CLEAR_ROWS, .key = table),
		KVL_OP(.kind = KVL_OP_SCAN_ROWS, .key = table, .dst = pages[1], .bytes = 32),
	};

	reap(enqueue(self, ops, ARRAY_SIZE(ops)), ARRAY_SIZE(ops), 0, "", NULL);
	CHECK_EQ(steps, 9);
	CHECK(pages[0][0] == KVL_SCAN_END && pages[0][1] == 1 && pages[0][2] == id);
	CHECK(pages[1][0] == KVL_SCAN_END && pages[1][1] == 0);
}

TEST(ops_on_state_keep_their_place_on_the_key)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = queue_state_ops));
}

static void subtract(void *context, const struct kvl_update_call *call)
{
	(void)context;
	*(int32_t *)call->value -= *(const int32_t *)call->sum;
}

static void register_late(struct process *self)
{
	job_await(self->job, "timed out", 1);
	CHECK_OK(kvl_register_updater(self->node, "subtract", 0, subtract, NULL));
}

static kvl_key *customized;

static void try_behind_the_lookup(void *node, struct kvl_message *request)
{
	int32_t value;

	CHECK_FAILS(kvl_pull(customized, &value, 4, NULL), -EDEADLK, "behind the first use");
	CHECK_FAILS(kvl_submit(node,
			       &SET_UPDATER(customized, .kind = KVL_UPDATE_CUSTOM, .name = "x"), 1,
			       NULL),
		    -EDEADLK, "the first to use");
	acknowledge(node, request);
}

static void queue_custom_updaters(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("key", 4));
	int32_t value = 0;
	kvl_request change =
		start(self, SET_UPDATER(key, .kind = KVL_UPDATE_CUSTOM, .name = "subtract"));
	kvl_request push = start(self, PUSHPULL(key, &one, &value));

	check_pending(self, change);
	check_pending(self, push);
	customized = key;
	CHECK_OK(kvl_on_message(self->node, try_behind_the_lookup, self->node));
	CHECK_OK(kvl_send(self->node, KVL_ENVELOPE(.roles = KVL_WORKERS), NULL));
	job_post(self->job, "timed out");
	check_ends_once(self, push);
	check_ends_once(self, change);
	CHECK_EQ(value, -1);

	change = start(self, SET_UPDATER(key, .kind = KVL_UPDATE_CUSTOM, .name = "missing"));
	CHECK_OK(kvl_pushpull(key, &one, &value, 4, NULL));
	CHECK_EQ(value, -2);
	CHECK_FAILS(kvl_wait(self->node, change, -1), -ENOENT, "missing");
}

TEST(a_custom_updaters_first_use_holds_its_key_and_not_its_caller)
{
	struct job *job =
		job_create(JOB(.workers = 1, .servers = 1, .body = queue_custom_updaters));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = register_late));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

static void drop_during_the_lookup(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("key", 4));
	kvl_request change =
		start(self, SET_UPDATER(key, .kind = KVL_UPDATE_CUSTOM, .name = "subtract"));

	check_pending(self, change);
	CHECK_OK(kvl_drop(self->node, "key"));
	CHECK_FAILS(kvl_wait(self->node, change, -1), -ENOENT, "dropped");
	CHECK_OK(kvl_close(self->node));
	self->node = NULL;
	job_post(self->job, "timed out");
}

TEST(a_custom_updaters_first_use_is_not_pending_once_its_key_is_dropped)
{
	struct job *job =
		job_create(JOB(.workers = 1, .servers = 1, .body = drop_during_the_lookup));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = register_late));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

static void meet_every_role(struct process *self)
{
	const struct kvl_op barrier = BARRIER(.flags = KVL_WORKERS | KVL_SERVERS | KVL_SCHEDULER);
	kvl_key *key;

	if (self->plan.role == KVL_ROLE_WORKER) {
		CHECK_FAILS(kvl_submit(self->node, &KVL_OP(.kind = KVL_OP_SERVE), 1, NULL), -EPERM,
			    "worker");
		job_await(self->job, "timed out", 2);
		CHECK_OK(kvl_submit(self->node, &barrier, 1, NULL));
		return;
	}
	CHECK_FAILS(kvl_submit(self->node, &DECLARE(INT_KEY("key", 4), &key), 1, NULL), -EPERM,
		    "for workers");
	CHECK_FAILS(kvl_submit(self->node, &KVL_OP(.kind = KVL_OP_PULL), 1, NULL), -EPERM,
		    "for workers");

	kvl_request end = start(self, KVL_OP(.kind = KVL_OP_SERVE)), meeting = start(self, barrier);

	check_pending(self, end);
	check_pending(self, meeting);
	job_post(self->job, "timed out");
	check_ends_once(self, meeting);
	check_ends_once(self, end);
}

TEST(servers_and_the_scheduler_time_out_barriers_and_serving)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .body = meet_every_role));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .body = meet_every_role));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = meet_every_role));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

static void serve_without_waiting(struct process *self)
{
	kvl_request request;
	kvl_node *node;

	CHECK_OK(job_open_node(self->job, &self->plan, &node));
	CHECK_OK(kvl_submit(node, &KVL_OP(.kind = KVL_OP_SERVE), 1, &request));
	job_post(self->job, "serving");
	if (self->rank) {
		CHECK_FAILS(kvl_wait(node, request, -1), -ECONNRESET, "out of data");
		CHECK_OK(kvl_close(node));
		return;
	}
	job_await(self->job, "aborted", 1);
	usleep(LONG_WAIT_US); /* only so that the op is likely to have ended */
	CHECK_FAILS(kvl_close(node), -ECONNRESET, "out of data");
}

static void abort_the_servers(struct process *self)
{
	job_await(self->job, "serving", 2);
	CHECK_OK(kvl_abort(self->node, "out of data"));
	job_post(self->job, "aborted");
}

TEST(a_servers_close_gives_the_failure_unless_the_result_of_serving_was_taken)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 2, .body = abort_the_servers));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .end_status = -ECONNRESET));
	for (int rank = 0; rank < 2; rank++)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = rank,
				       .main = serve_without_waiting));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

enum { STUCK_OPS = 6 };

/* None of these can end without worker 1. */
static kvl_queue *enqueue_stuck_ops(struct process *self)
{
	static int32_t sum;
	kvl_key *key = declare(self->node, INT_KEY("key", 4));
	struct kvl_op ops[STUCK_OPS] = {
		SET_UPDATER(key, .kind = KVL_UPDATE_ADD),
		SEND(.roles = KVL_WORKERS, .rank = 1),
		BARRIER(),
		SAVE(),
		PUSHPULL(key, &one, &sum),
		RESTORE(),
	};

	return enqueue(self, ops, STUCK_OPS);
}

static void abort_beside_pending_ops(struct process *self)
{
	struct kvl_event event;

	if (self->rank) {
		job_await(self->job, "queued", 1);
		CHECK_OK(kvl_abort(self->node, "out of data"));
		return;
	}

	kvl_queue *queue = enqueue_stuck_ops(self);
	kvl_request request = start(self, BARRIER());

	CHECK_EQ(kvl_queue_poll(queue, &event, 1, 20), 0);
	job_post(self->job, "queued");
	reap(queue, STUCK_OPS, -ECONNRESET, "out of data", NULL);
	CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, "out of data");
	CHECK_FAILS(kvl_submit(self->node, &BARRIER(), 1, NULL), -ECONNRESET, "out of data");
}

TEST(every_pending_op_fails_once_with_the_job)
{
	run_with_folder(JOB(.workers = 2, .servers = 1, .body = abort_beside_pending_ops,
			    .end_status = -ECONNRESET));
}

static void close_with_pending_ops(struct process *self)
{
	kvl_key *never_set = declare(self->node, INT_KEY("never", 4, .flags = KVL_KEY_NEEDS_INIT));
	kvl_request request;
	int32_t value;

	if (self->rank) {
		CHECK_OK(kvl_pull(never_set, &value, 4, &request));
		job_post(self->job, "waiting");
		CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, "pending");
		return;
	}
	job_await(self->job, "waiting", 1);
	if (self->argument)
		enqueue_stuck_ops(self);
	else
		start(self, BARRIER());
	CHECK_FAILS(kvl_close(self->node), -EBUSY, "pending");
	self->node = NULL;
}

TEST(a_close_with_a_barrier_or_a_checkpoint_pending_fails_the_job)
{
	for (int all = 0; all < 2; all++)
		run_with_folder(JOB(.workers = 2, .servers = 1, .body = close_with_pending_ops,
				    .argument = all ? "all" : NULL, .end_status = -ECONNRESET));
}

static void submit_badly(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("key", 4)), *unmade = NULL;
	kvl_key *table = declare(self->node, INT_KEY("table", 4, .flags = KVL_KEY_TABLE));
	uint64_t page[3] = {UINT64_MAX};
	size_t length = 1;
	const struct {
		struct kvl_op op;
		const char *cause;
	} cases[] = {
		{KVL_OP(.kind = KVL_OP_SERVE + 1), "kind is"},
		{KVL_OP(.kind = KVL_OP_SCAN_DELETIONS + 1, .key = key), "kind is"},
		{BARRIER(.flags = 1), "roles is 0x1"},
		{BARRIER(.flags = UINT64_C(1) << 32 | KVL_WORKERS), "roles is"},
		{KVL_OP(.kind = KVL_OP_SAVE), "folder is NULL"},
		{SAVE(.bytes = 1), "blob is NULL"},
		{SAVE(.src = page, .bytes = GiB + 1), "1 GiB"},
		{SAVE(.flags = 1), "flags"},
		{RESTORE(.dst = page), "is NULL"},
		{RESTORE(.length = &length), "blob is NULL"},
		{KVL_OP(.kind = KVL_OP_READ_BLOB, .name = folder), "is NULL"},
		{DECLARE(NULL, &unmade), "spec is NULL"},
		{DECLARE(INT_KEY("other", 4), NULL), "key is NULL"},
		{DECLARE(KVL_KEY(.name = "other"), &unmade), "count is 0"},
		{KVL_OP(.kind = KVL_OP_UNDECLARE), "key is NULL"},
		{KVL_OP(.kind = KVL_OP_DROP), "name is NULL"},
		{KVL_OP(.kind = KVL_OP_DROP, .name = ""), "1 to 255 bytes"},
		{KVL_OP(.kind = KVL_OP_SEND), "envelope is NULL"},
		{SEND(.roles = KVL_SERVERS, .rank = 9), "no server 9"},
		{SEND(.roles = KVL_SERVERS, .part_count = 1), "parts is NULL"},
		{KVL_OP(.kind = KVL_OP_SET_UPDATER, .key = key), "src is NULL"},
		{SET_UPDATER(key, .kind = KVL_UPDATE_ADAM), "floating"},
		{KVL_OP(.kind = KVL_OP_GET_STEPS, .key = key), "dst is NULL"},
		{KVL_OP(.kind = KVL_OP_SET_STEPS, .key = key, .src = page), "2^63"},
		{KVL_OP(.kind = KVL_OP_CLEAR_ROWS, .key = key), "no table"},
		{KVL_OP(.kind = KVL_OP_CLEAR_ROWS, .key = table, .flags = KVL_OP_STATE0), "flags"},
		{KVL_OP(.kind = KVL_OP_SCAN_ROWS, .key = table, .dst = page, .bytes = 16), "room"},
		{KVL_OP(.kind = KVL_OP_SCAN_ROWS, .key = table, .dst = page, .bytes = 24,
			.offset = KVL_SCAN_END),
		 "cursor"},
	};
	struct kvl_event event;
	kvl_request request;
	kvl_queue *queue;
	int32_t value;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct kvl_op batch[] = {DECLARE(INT_KEY("unmade", 4), &unmade), SAVE(),
					       KVL_OP(.key = key, .src = &one, .bytes = 4),
					       cases[i].op};

		CHECK_FAILS(kvl_submit(self->node, &cases[i].op, 1, NULL), -EINVAL, cases[i].cause);
		CHECK_FAILS(kvl_submit(self->node, batch, 4, &request), -EINVAL, cases[i].cause);
		CHECK_FAILS(kvl_queue_submit(queue, batch, 4), -EINVAL, "op 3: ");
	}
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, 0), 0);
	CHECK_OK(kvl_pull(key, &value, 4, NULL));
	CHECK(!value && !unmade);
	CHECK_FAILS(kvl_submit(self->node, &RESTORE(), 1, NULL), -ENOENT, folder);
}

TEST(a_bad_op_of_any_kind_is_named_and_starts_nothing)
{
	run_with_folder(JOB(.workers = 1, .servers = 1, .body = submit_badly));
}

static void compute_in_a_barrier(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("key", 4));

	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	if (self->rank) {
		CHECK_OK(kvl_push(key, &one, 4, NULL));
		CHECK_OK(kvl_barrier(self->node));
		return;
	}

	kvl_queue *queue = enqueue(self, &BARRIER(), 1);

	usleep(LONG_WAIT_US);
	CHECK_OK(kvl_push(key, &one, 4, NULL));
	CHECK_EQ(poll(&(struct pollfd){kvl_queue_fd(queue), POLLIN, 0}, 1, -1), 1);
	reap(queue, 1, 0, "", NULL);
}

TEST(a_barrier_that_nobody_waits_for_is_no_deadlock)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = compute_in_a_barrier));
}

static void wait_against_a_round(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("key", 4));
	int status;

	CHECK_OK(kvl_set_sole_caller(self->node, 1));
	if (self->rank) {
		status = kvl_push(key, &one, 4, NULL);
	} else {
		kvl_request request = start(self, self->argument ? SAVE() : BARRIER());

		while ((status = kvl_wait(self->node, request, 30)) == -EAGAIN)
			continue;
	}
	CHECK_FAILS(status, -EDEADLK, self->argument ? "is in kvl_save" : "waits in a barrier");
}

TEST(a_wait_for_a_barrier_or_a_save_against_a_round_is_a_deadlock)
{
	for (int saves = 0; saves < 2; saves++)
		run_with_folder(JOB(.workers = 2, .servers = 1, .body = wait_against_a_round,
				    .argument = saves ? "save" : NULL, .end_status = -EDEADLK));
}

static _Atomic kvl_request handlers_save;

static void wait_in_the_handler(void *context, struct kvl_message *request)
{
	struct process *self = context;
	struct kvl_event event;
	kvl_queue *queue = enqueue(self, &SEND(.roles = KVL_SERVERS), 1);

	CHECK_FAILS(kvl_queue_poll(queue, &event, 1, -1), -EDEADLK, "handler");
	CHECK_FAILS(kvl_submit(self->node, (struct kvl_op[]){BARRIER(), SAVE()}, 2, NULL), -EDEADLK,
		    "handler");
	handlers_save = start(self, SAVE());
	CHECK_FAILS(kvl_wait(self->node, handlers_save, -1), -EDEADLK, "handler");
	*(kvl_queue **)self->job->shared = queue;
	acknowledge(self->node, request);
}

static void call_own_handler(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, wait_in_the_handler, self));
	CHECK_OK(kvl_submit(self->node, &SEND(.roles = KVL_WORKERS), 1, NULL));
	check_ends_once(self, handlers_save);
	reap(*(kvl_queue **)self->job->shared, 1, -ENOSYS, "no message handler", NULL);
}

TEST(a_handler_can_start_ops_that_need_its_thread_but_not_wait_for_them)
{
	run_with_folder(JOB(.workers = 1, .servers = 1, .body = call_own_handler));
}
