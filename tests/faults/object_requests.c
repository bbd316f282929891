/* A worker that breaks the protocol for objects. These tests reach into it to make it. */
#include "node.h"
#include "support.h"
#include "worker/modules.h"

enum { BYTES = 100 };

/* In place of a handle. Both workers have the object "x" open. */
enum { OWN_LEASE = 1, OTHERS_LEASE };

#define AT_HOME(lease) .flags = OBJECT_AT_HOME, .handle = (lease)
#define INLINE(count) .access = ACCESS_INLINE, .bytes = (count)

static const struct forged_request {
	const char *complaint;
	struct object_request request;
	const char *rest;
	unsigned repeats;
} requests[] = {
	{"impossible fields", {.step = OBJECT_USAGE + 1}, "", 0},
	{"impossible fields",
	 {.step = OBJECT_PUT, .name_bytes = 1, INLINE(9), .stripe_bytes = 9},
	 "x12345678",
	 0},
	{"impossible fields",
	 {.step = OBJECT_PUT, .name_bytes = 1, INLINE(8), .stripe_bytes = 8, .offset = 64},
	 "x12345678",
	 0},
	{"not printable UTF-8", {.step = OBJECT_STAT, .name_bytes = 2}, "x\n", 0},
	{"a lease that it doesn't have", {.step = OBJECT_RELEASE, .handle = 77}, "", 0},
	{"a lease that it doesn't have", {.step = OBJECT_RELEASE, .handle = OTHERS_LEASE}, "", 0},
	{"writes outside", {.step = OBJECT_WRITE, AT_HOME(OWN_LEASE), INLINE(2)}, "12", 0},
	{"writes outside",
	 {.step = OBJECT_WRITE, .handle = 77, INLINE(2), .offset = 63, .stripe_bytes = 64},
	 "12",
	 0},
	{"hasn't written", {.step = OBJECT_COMMIT, .handle = OWN_LEASE, .name_bytes = 1}, "y", 0},
	{"reads outside", {.step = OBJECT_READ, AT_HOME(OWN_LEASE), INLINE(BYTES + 1)}, "", 0},
	{"reads outside",
	 {.step = OBJECT_READ, AT_HOME(OWN_LEASE), INLINE(2), .offset = -1},
	 "",
	 0},
	{"reads outside", {.step = OBJECT_READ, AT_HOME(OTHERS_LEASE), INLINE(2)}, "", 0},
	{"reads outside", {.step = OBJECT_READ, .handle = 77, INLINE(2)}, "", 0},
	{"too many requests",
	 {.step = OBJECT_AWAIT, .name_bytes = 1, .timeout_ms = -1},
	 "y",
	 MAX_OBJECT_WAITS - 1},
};

/* False if the link has no room. */
static bool send_request(struct worker *worker, struct object_request request, const char *rest)
{
	request.type = RECORD_OBJECT_REQUEST;
	worker_lock(worker);

	struct link *link = worker->routes.to->link;
	bool sent = !link || kvi_link_send(link, &request, sizeof(request), rest, strlen(rest));

	kvi_poll_group_flush(&worker->routes.group);
	worker_unlock(worker);
	return sent;
}

static void forge_or_suffer(struct process *self)
{
	static const char contents[BYTES];
	const struct forged_request *forgery = self->argument;
	struct object_request request = forgery->request;
	uint64_t *leases = self->job->shared;
	kvl_request wait;
	kvl_object *object;

	CHECK_OK(kvl_put(self->node, "x", &(struct kvl_part){contents, BYTES}, 1, NULL));
	CHECK_OK(kvl_object_open(self->node, "x", &object, NULL, NULL));
	leases[self->rank ? OWN_LEASE : OTHERS_LEASE] = object->version.lease;
	/* It keeps the links driven, and ends with the job. */
	CHECK_OK(kvl_await_version(self->node, "never", 0, -1, NULL, &wait));
	job_post(self->job, "open");
	job_await(self->job, "open", 2);
	if (request.handle <= OTHERS_LEASE)
		request.handle = leases[request.handle];
	for (unsigned sent = 0; self->rank && sent <= forgery->repeats;)
		sent += send_request(self->node->worker, request, forgery->rest) || usleep(100);
	CHECK_FAILS(kvl_wait(self->node, wait, -1), -ECONNRESET, forgery->complaint);
	CHECK_CONTAINS(kvl_error(), "broke the protocol");
	CHECK_CONTAINS(kvl_error(), "worker 1");
}

TEST_ON(ON_SHM | ON_TCP, a_forged_request_about_an_object_fails_the_job_by_name)
{
	struct job *jobs[ARRAY_SIZE(requests)];

	/* Together, since each waits for the scheduler's verdict. */
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		jobs[i] = job_start(JOB(.workers = 2, .servers = 1, .argument = &requests[i],
					.options = "lanes=1 pool_bytes=1M spin_us=0",
					.body = forge_or_suffer, .end_status = ANY_ERROR));
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		job_finish(jobs[i]);
}
