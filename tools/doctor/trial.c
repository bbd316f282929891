#include "trial.h"

#include <poll.h>

#include "support/network.h"
#include "support/settings.h"
#include "support/words.h"

enum { ELEMENTS = TRIAL_BYTES / sizeof(uint32_t) };

static uint64_t trial_time_limit(int timeout)
{
	return (2 * (uint64_t)timeout + 1) * SECOND; /* to start, to transfer, and to say why not */
}

static int open_node(const struct trial *trial, enum kvl_role role, kvl_node **node)
{
	struct words settings = {0};

	words_add_all(&settings, "rank=0", "workers=1", "servers=1", "observer=off", "lanes=1",
		      "auth=on");
	words_add(&settings, "role=%s", kvi_role_name(role));
	words_add(&settings, "scheduler=%s:%u", bracketed(trial->server.host).text,
		  trial->server.port);
	words_add(&settings, "token=%s", trial->token);
	words_add(&settings, "transport=%s", kvi_transport_name(trial->transport));
	/* The others wait until they are stopped: the worker's host may be slow to get its turn. */
	words_add(&settings, "start_timeout=%d", role == KVL_ROLE_WORKER ? trial->timeout : 0);
	words_add(&settings, "peer_timeout=%d", trial->timeout);
	if (trial->device[0])
		words_add(&settings, "device=%s", trial->device);
	if (!getenv("KVLANE_LOG"))
		words_add(&settings, "log=off");

	int status = words_check(&settings);

	if (!status)
		status = kvl_open(node, (const char *const *)settings.items);
	words_free(&settings);
	return status;
}

int trial_knock(const struct trial *trial)
{
	return try_connect(&trial->server, clock_now() + trial->timeout * SECOND);
}

/* Within the `ports` option, since a firewall may leave no others open. It is held until exit. */
static int choose_port(struct trial *trial)
{
	struct options options;
	int fd = load_settings(&options);

	if (!fd)
		fd = reserve_port(&trial->server, options.ports.first, options.ports.last);
	return fd < 0 ? fd : 0;
}

struct service {
	struct trial trial;
	struct failure failure;
	_Atomic bool failed;
};

static void *run_scheduler(void *argument)
{
	struct service *service = argument;
	kvl_node *node;
	int status = open_node(&service->trial, KVL_ROLE_SCHEDULER, &node);

	if (status) {
		keep_failure(&service->failure, status);
		service->failed = true;
	} else {
		kvl_serve(node);
	}
	return NULL;
}

static int start_scheduler(struct service *service, pthread_t *thread)
{
	int status = choose_port(&service->trial);

	if (status)
		return status;
	errno = pthread_create(thread, NULL, run_scheduler, service);
	if (errno)
		return kvi_fail_errno("can't start a thread");
	while ((status = trial_knock(&service->trial)) == -ECONNREFUSED && !service->failed)
		poll(NULL, 0, 2);
	return service->failed ? kvi_failure_raise(&service->failure) : status;
}

static void serve(const void *task, int fd)
{
	static struct service service;
	struct outcome outcome = {.stage = STAGE_LISTEN};
	pthread_t scheduler;
	kvl_node *node;

	service.trial = *(const struct trial *)task;
	forget_job();
	/* The lane then listens where the scheduler does. */
	unset_variables((const char *[]){"KVLANE_INTERFACE", "DMLC_INTERFACE", NULL});

	int status = start_scheduler(&service, &scheduler);

	keep_failure(&outcome.failure, status);
	outcome.port = service.trial.server.port;
	forked_reply(fd, &outcome, sizeof(outcome));
	if (status)
		return;
	/* From here on the scheduler tells the worker of any failure. */
	if (!open_node(&service.trial, KVL_ROLE_SERVER, &node))
		kvl_serve(node);
	pthread_join(scheduler, NULL);
}

/* No two elements are alike, so data in the wrong place shows. */
static uint32_t element(size_t index)
{
	return (uint32_t)(index + 1) * 2654435761U;
}

static int verify(const uint32_t *values, uint32_t pushes)
{
	for (size_t i = 0; i < ELEMENTS; i++)
		if (values[i] != pushes * element(i))
			return kvi_fail(-EBADMSG, "element %zu came back as %u, not %u", i,
					values[i], pushes * element(i));
	return 0;
}

/* Two pushes are added up, so an answer that merely echoes the last one is wrong. */
static int exchange(kvl_node *node)
{
	const struct kvl_key_spec *spec = KVL_KEY(.name = "doctor", .count = ELEMENTS,
						  .dtype = KVL_I32, .update = KVL_UPDATE_ADD);
	kvl_key *key;
	void *buffer;
	int status = kvl_declare(node, spec, &key);

	if (status || (status = kvl_alloc(node, 2 * TRIAL_BYTES, &buffer)))
		return status;

	uint32_t *sent = buffer, *received = sent + ELEMENTS;

	for (size_t i = 0; i < ELEMENTS; i++)
		sent[i] = element(i);
	memset(received, 0, TRIAL_BYTES);
	status = kvl_pushpull(key, sent, received, TRIAL_BYTES, NULL);
	if (!status)
		status = verify(received, 1);
	if (!status)
		status = kvl_push(key, sent, TRIAL_BYTES, NULL);
	if (!status)
		status = kvl_pull(key, received, TRIAL_BYTES, NULL);
	return status ? status : verify(received, 2);
}

static void work(const void *task, int fd)
{
	struct outcome outcome = {.stage = STAGE_CONNECT};
	kvl_node *node;
	int status = trial_knock(task);

	forget_job();
	if (!status) {
		outcome.stage = STAGE_TRANSFER;
		status = open_node(task, KVL_ROLE_WORKER, &node);
	}
	if (!status)
		status = exchange(node);
	if (!status)
		status = kvl_close(node);
	keep_failure(&outcome.failure, status);
	forked_reply(fd, &outcome, sizeof(outcome));
}

static bool record(struct outcome *outcome, int status)
{
	keep_failure(&outcome->failure, status);
	return !outcome->failure.status;
}

bool trial_start_server(struct forked *call, const struct trial *trial, struct outcome *outcome)
{
	*outcome = (struct outcome){.stage = STAGE_LISTEN};
	return record(outcome, forked_start(call, serve, trial, trial_time_limit(trial->timeout)));
}

bool trial_start_worker(struct forked *call, const struct trial *trial, struct outcome *outcome)
{
	*outcome = (struct outcome){.stage = STAGE_TRANSFER};
	return record(outcome, forked_start(call, work, trial, trial_time_limit(trial->timeout)));
}

bool trial_await(struct forked *call, struct outcome *outcome)
{
	struct outcome answer;
	int status = forked_receive(call, &answer, sizeof(answer));

	if (!status)
		*outcome = answer;
	return record(outcome, status);
}
