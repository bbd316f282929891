/* Puts a node together, and takes it apart. */
#include "node.h"

#include <sodium.h>
#include <stdio.h>

#define TEXT(token) #token
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *kvl_version(void)
{
	return VERSION_TEXT(KVL_VERSION_MAJOR, KVL_VERSION_MINOR, KVL_VERSION_PATCH);
}

static bool serve_message(void *owner, const struct control_message *message)
{
	return kvi_server_handle(((kvl_node *)owner)->server, message);
}

static bool order_worker(void *owner, const struct control_message *message)
{
	return kvi_worker_handle(((kvl_node *)owner)->worker, message);
}

static void note_long_barrier(void *owner)
{
	kvi_worker_waits_in_barrier(((kvl_node *)owner)->worker);
}

static void take_relayed(void *owner, const struct control_message *message)
{
	kvi_messenger_relayed(((kvl_node *)owner)->messenger, message);
}

static void answer_query(void *owner, uint32_t query)
{
	kvl_node *node = owner;

	if (node->server)
		kvi_server_report(node->server, query);
	if (node->worker)
		kvi_worker_report(node->worker, query);
}

static void transmit_segment(void *owner, enum kvl_role to, struct segment *segment)
{
	kvl_node *node = owner;

	if (to == KVL_ROLE_SERVER)
		kvi_worker_send_segment(node->worker, segment);
	else
		kvi_server_carry(node->server, segment);
}

static bool serve_request(void *owner, struct kvl_message *request)
{
	kvl_node *node = owner;

	if (node->server)
		return kvi_service_serve(&node->server->service, request);
	kvi_messenger_refuse(node->messenger, request, kvi_fail(-EPROTO, "it is no server"));
	return true;
}

/* Each step stops something that uses the memory which the next gives back to the program. */
static void carry_out_end(void *owner, const struct failure *failure)
{
	kvl_node *node = owner;

	/* The program may exit as soon as it hears, and the others would blame the scheduler. */
	kvi_scheduler_await_end(node->scheduler);
	kvi_server_stop(node->server);
	if (node->worker && failure->status) {
		/* The program may be computing, and not hear of it for a long time. */
		if (!node->has_aborted)
			kvi_log(&node->logger, LOG_ERROR, "%s", failure->message);
		kvi_worker_fail(node->worker, failure);
	}
	kvi_messenger_end(node->messenger, failure);
}

static int check_interface(const struct options *options)
{
	bool listens = options->role == KVL_ROLE_SERVER;
	struct address address;
	struct secret secret;
	int status = kvi_address_of_interface(options->interface, &address);

	if (status || !listens || options->rendezvous[0]) /* that file will bring a token */
		return status;
	kvi_secret_from_token(options, &secret);
	return kvi_auth_check_listener(options, &secret, &address);
}

/* What can be known to be wrong before anyone else is kept waiting. */
static int check_machine(kvl_node *node)
{
	const struct options *options = &node->options;
	int status = kvi_sum_select(options->isa, &node->kernels);

	if (!status && options->interface[0])
		status = check_interface(options);
	if (!status && options->role != KVL_ROLE_SCHEDULER)
		status = kvi_link_devices_require(options, &node->devices);
	return status;
}

/*
 * In a TensorFlow cluster server 0 runs the scheduler, and in a joint job worker 0. Where ranks are
 * only wishes, or not given, any worker that might be rank 0 tries, and the one that gets the port
 * is.
 */
static int host_scheduler_if_ours(kvl_node *node)
{
	struct options *options = &node->options;
	bool may_be_first = options->rank_wish <= 0 || options->rank_wish >= options->workers;

	if (options->store)
		return options->also_server ? kvi_scheduler_open(options, &node->scheduler) : 0;
	if (options->server_schedules && options->role == KVL_ROLE_SERVER && options->rank == 0)
		return kvi_scheduler_open(options, &node->scheduler);
	if (options->servers || options->rank > 0 || (options->rank < 0 && !may_be_first))
		return 0;

	int status = kvi_scheduler_open(options, &node->scheduler);

	/* Two that begin to listen in the same instant can both be refused. */
	if (options->rank < 0 && status == -EADDRINUSE) {
		usleep(randombytes_uniform(2000));
		status = kvi_scheduler_open(options, &node->scheduler);
	}
	if (options->rank < 0 && (status == -EADDRINUSE || status == -EADDRNOTAVAIL)) {
		kvi_log(&node->logger, LOG_INFO, "looks for a scheduler, since %s", kvl_error());
		return 0;
	}
	return status;
}

static int open_worker(kvl_node *node)
{
	int status = kvi_worker_open(node, &node->control, &node->completions, &node->strands,
				     &node->devices, &node->worker);

	return kvi_control_explain_start(&node->control, status);
}

static int start_roles(kvl_node *node)
{
	static const struct control_handler handler = {serve_message, order_worker,
						       take_relayed,  answer_query,
						       carry_out_end, note_long_barrier};
	static const struct messenger_hooks hooks = {transmit_segment, serve_request};
	struct control_client *control = &node->control;
	int status = kvi_messenger_open(control, &hooks, node, &node->messenger);

	node->strands.messenger = node->messenger;
	if (!status && control->assign.server >= 0) {
		if (!node->options.alone)
			kvi_link_devices_find(&node->options, &node->devices);
		status = kvi_server_open(control, node->messenger, &node->devices, node->kernels,
					 &node->server);
	}
	if (!status && control->assign.worker >= 0) {
		status = kvi_control_await_lanes(control);
		if (!status)
			status = open_worker(node);
	}
	if (!status)
		status = kvi_control_await_start(control, &handler, node);
	if (!status && node->server)
		status = kvi_server_start(node->server);
	if (!status && node->worker)
		status = kvi_worker_start(node->worker);
	if (!status)
		status = kvi_messenger_start(node->messenger);
	return status ? status : kvi_control_run(control);
}

/* If our own scheduler has shut us out, it knows better why. */
static int join(kvl_node *node)
{
	int status = kvi_control_join(&node->control, &node->options, node->scheduler);
	int cause = status && node->scheduler ? kvi_scheduler_failure(node->scheduler) : 0;

	return cause ? cause : status;
}

static int assemble(kvl_node *node)
{
	struct stopwatch stopwatch;
	int status = kvi_stopwatch_start(&stopwatch);

	if (status)
		return status;
	node->control.stopwatch = &stopwatch;
	status = join(node);
	if (!status)
		status = start_roles(node);
	node->control.stopwatch = NULL;
	kvi_stopwatch_stop(&stopwatch);
	return status;
}

static int start(kvl_node *node)
{
	int status = kvi_token_load(&node->options, &node->logger);

	if (!status)
		status = kvi_auth_check_hosts(&node->options);
	if (!status)
		status = check_machine(node);
	if (status)
		return status;
	status = node->options.role == KVL_ROLE_SCHEDULER
			 ? kvi_scheduler_open(&node->options, &node->scheduler)
			 : host_scheduler_if_ours(node);
	return status ? status : assemble(node);
}

/* Keeps this thread's error. */
static void destroy(kvl_node *node, int status)
{
	struct failure kept = {0};

	kvi_failure_set(&kept, status, "%s", kvl_error());
	kvi_thread_join(&node->control.thread);
	kvi_strands_stop(&node->strands);
	kvi_messenger_stop(node->messenger);
	kvi_server_close(node->server);
	kvi_worker_close(node->worker);
	kvi_messenger_close(node->messenger);
	kvi_control_close(&node->control);
	kvi_scheduler_close(node->scheduler);
	kvi_strands_destroy(&node->strands);
	kvi_completions_destroy(&node->completions);
	kvi_lock_destroy(&node->lock);
	kvi_fork_guard_close(&node->fork_guard);
	sodium_memzero(node->options.token, sizeof(node->options.token));
	free(node);
	kvi_failure_raise(&kept);
}

/* The others are waiting for us, and should hear why we won't come. */
static void give_up_start(kvl_node *node, int status)
{
	char what[REASON_MAX];

	snprintf(what, sizeof(what), "failed to start: %s", kvl_error());
	if (node->scheduler)
		kvi_scheduler_abort(node->scheduler, what);
	else
		kvi_control_abort(&node->control, status, what);
}

static const char *first_name(const struct options *options)
{
	if (!options->store || options->role != KVL_ROLE_WORKER)
		return kvi_role_name(options->role);
	return options->also_server ? "store" : "store client";
}

int kvi_node_open(kvl_node **opened, struct options *options)
{
	bool can_start = sodium_init() >= 0;
	kvl_node *node = can_start ? calloc(1, sizeof(*node)) : NULL;

	if (node)
		node->options = *options;
	sodium_memzero(options->token, sizeof(options->token));
	if (!node)
		return can_start ? kvi_fail_memory("a node")
				 : kvi_fail(-EIO, "libsodium can't start");
	node->logger.level = node->options.log;
	kvi_text_copy(node->logger.name, sizeof(node->logger.name), first_name(options));
	kvi_fork_guard_open(&node->fork_guard);
	kvi_lock_init(&node->lock);
	kvi_completions_init(&node->completions, &node->lock);
	kvi_strands_init(&node->strands, &node->lock);
	kvi_control_init(&node->control, &node->options, &node->logger);

	int status = start(node);

	if (status) {
		give_up_start(node, status);
		destroy(node, status);
		return status;
	}
	*opened = node;
	return 0;
}

int kvl_open(kvl_node **opened, const char *const *options)
{
	struct options settings;

	if (!opened)
		return kvi_fail(-EINVAL, "kvl_open: node is NULL");
	*opened = NULL;

	int status = kvi_options_load(&settings, options);

	return status ? status : kvi_node_open(opened, &settings);
}

int kvl_connect(kvl_node **opened, const char *address, const char *const *options)
{
	struct options settings;

	if (!opened)
		return kvi_fail(-EINVAL, "kvl_connect: node is NULL");
	*opened = NULL;

	int status = kvi_options_load_client(&settings, address, options);

	return status ? status : kvi_node_open(opened, &settings);
}

void kvi_node_seal(kvl_node *node)
{
	kvi_messenger_seal(node->messenger);
	node_seal_updaters(node);
}

int kvi_node_await_end(kvl_node *node)
{
	kvi_node_seal(node);
	return kvi_control_await_end(&node->control);
}

int kvl_serve(kvl_node *node)
{
	int status = node_check(node, __func__);

	if (!status)
		status = check_serves(node, __func__);
	return status ? status : node_returns(node, kvi_node_await_end(node));
}

static int await_unknown_failure(kvl_node *node)
{
	int status = kvi_node_await_end(node);

	return node->has_aborted || node->control.failure_returned ? 0 : status;
}

static void abort_job(kvl_node *node, const char *what)
{
	node->has_aborted = true;
	kvi_control_abort(&node->control, -ECANCELED, what);
	kvi_node_await_end(node);
}

int kvl_abort(kvl_node *node, const char *reason)
{
	char what[REASON_MAX];
	int status = node_check(node, __func__);

	if (status)
		return status;
	snprintf(what, sizeof(what), "aborted: %s", reason && *reason ? reason : "no reason given");
	kvi_text_sanitize(what, sizeof(what));
	abort_job(node, what);
	return 0;
}

static int leave(kvl_node *node)
{
	struct control_message message = {.type = CONTROL_LEAVE};
	char what[64];

	kvi_node_seal(node);

	unsigned pending = kvi_messenger_drain(node->messenger);

	if (!pending)
		pending = kvi_worker_retire(node->worker);

	if (kvi_control_failure(&node->control))
		return await_unknown_failure(node);
	if (pending) {
		bool spared =
			node->control.assign.elastic && node->options.observer && !node->server;

		snprintf(what, sizeof(what), "closed with %u op%s pending", pending,
			 pending == 1 ? "" : "s");
		abort_job(node, what);
		return kvi_fail(-EBUSY, "%s %s, which %s: wait for every request first",
				node->logger.name, what,
				node->options.store ? "cancels them"
				: spared            ? "drops it from the job"
						    : "fails the job");
	}
	kvi_control_call(&node->control, &message, CONTROL_LEAVE,
			 "for the scheduler to let it leave");
	return kvi_control_await_end(&node->control);
}

int kvl_close(kvl_node *node)
{
	int status = node ? node_check(node, __func__) : 0;

	if (!node || status)
		return status;
	status = node->worker ? leave(node) : await_unknown_failure(node);
	destroy(node, status);
	return status;
}

enum kvl_role kvl_node_role(const kvl_node *node)
{
	return node ? node->options.role : 0;
}

int kvl_rank(const kvl_node *node)
{
	if (!node)
		return node_check(node, __func__);
	if (node->options.role == KVL_ROLE_SCHEDULER)
		return 0;
	return node->worker ? node->control.assign.worker : node->control.assign.server;
}

int kvl_num_workers(const kvl_node *node)
{
	return node ? (int)node->control.assign.max_workers : node_check(node, __func__);
}

int kvl_num_members(const kvl_node *node)
{
	int status = check_worker(node, __func__);

	return status ? status : (int)control_standing(&node->control).members;
}

int kvl_member_rank(const kvl_node *node)
{
	int status = check_worker(node, __func__);
	int place = status ? status : control_standing(&node->control).place;

	if (!status && place < 0)
		return kvi_fail(-EPERM, "%s is no member: it is an observer, or joined late",
				node->logger.name);
	return place;
}

int kvl_num_servers(const kvl_node *node)
{
	if (!node)
		return node_check(node, __func__);

	return (int)node->control.assign.servers;
}
