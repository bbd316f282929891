#include "agent.h"

#include <arpa/inet.h>
#include <signal.h>
#include <sodium.h>
#include <sys/time.h>

#include "examine.h"
#include "judge.h"
#include "support/command.h"
#include "support/network.h"
#include "support/settings.h"
#include "trial.h"

struct agent {
	struct trial common;    /* the token and the time-out */
	char address[HOST_MAX]; /* its name may be only an alias */
	struct examination found;
	struct forked servers[MAX_TRIALS];
};

/* Keyed by this run's token, so that it can be compared with other hosts' and with nothing else. */
static json_t *fingerprint(const struct agent *agent, const struct token_facts *token)
{
	uint8_t hash[crypto_generichash_BYTES_MIN];
	char hex[2 * sizeof(hash) + 1] = "";

	if (token->source == TOKEN_FILE || token->source == TOKEN_VARIABLE) {
		crypto_generichash(hash, sizeof(hash), (const uint8_t *)agent->common.token,
				   strlen(agent->common.token), token->key, sizeof(token->key));
		sodium_bin2hex(hex, sizeof(hex), hash, sizeof(hash));
	}
	return json_string(hex);
}

/* What must agree with the other hosts'. */
static json_t *list_roce_ports(const struct rdma_facts *rdma)
{
	json_t *ports = json_array();

	for (const struct port_facts *at = rdma->ports; at < rdma->ports + rdma->port_count; at++)
		if (is_roce_in_use(at))
			json_array_append_new(ports,
					      json_pack("{ss si si}", "address", at->address,
							"class", traffic_class_of(rdma, at),
							"version", roce_version_of_port(rdma, at)));
	return ports;
}

static json_t *answer_examine(struct agent *agent, json_t *request)
{
	json_t *variables = json_object_get(request, "variables"), *devices = json_array(), *value;
	struct report report = {0};
	struct examination *found = &agent->found;
	struct options options;
	const char *name;

	for_each_pair(name, value, variables)
		setenv(name, text_at(variables, name), 1);
	agent->common.timeout = integer_at(request, "timeout");
	kvi_text_copy(agent->common.token, TOKEN_MAX, text_at(request, "token"));
	examine(&report, agent->common.timeout, found);

	bool ready = found->opens_nodes;

	if (ready &&
	    (load_settings(&options) || find_own_address(options.interface, agent->address))) {
		ready = false;
		report_add(&report, GRADE_FAILURE, "network", "%s", kvl_error());
		report_remedy(&report, "set the interface option");
	}
	for (unsigned i = 0; i < found->rdma.port_count; i++) {
		const struct port_facts *port = &found->rdma.ports[i];

		if (is_in_use(port))
			json_array_append_new(
				devices,
				json_pack("{so ss}", "name",
					  string_of(device_option_for(&found->rdma, port).text),
					  "address", port->address[0] ? port->address : port->gid));
	}
	return json_pack("{so ss so so so sb}", "findings", report.findings, "address",
			 ready ? agent->address : "", "devices", devices, "roce",
			 list_roce_ports(&found->rdma), "fingerprint",
			 fingerprint(agent, &found->host.token), "ready", ready);
}

struct route_task {
	const struct rdma_facts *rdma;
	const json_t *peers;
};

/* For each port, the address of a peer if it has a route to none of them; else 0. */
struct unreached {
	struct in_addr peer[MAX_PORTS];
};

static struct in_addr nearest_unreached(const struct ip_facts *ip, const json_t *peers)
{
	struct in_addr nearest = {0}, peer;
	const json_t *item;

	for_each_item(item, peers) {
		if (inet_pton(AF_INET, text_at(item, "address"), &peer) != 1)
			continue;
		if (has_route(ip, peer))
			return (struct in_addr){0};
		if (!nearest.s_addr || ntohl(peer.s_addr ^ ip->address.s_addr) <
					       ntohl(nearest.s_addr ^ ip->address.s_addr))
			nearest = peer;
	}
	return nearest;
}

static void look_up_routes(const void *argument, int fd)
{
	const struct route_task *task = argument;
	struct unreached unreached = {0};

	for (unsigned i = 0; i < task->rdma->port_count; i++) {
		const struct port_facts *port = &task->rdma->ports[i];
		const struct ip_facts *ip = is_in_use(port) ? ip_of_port(task->rdma, port) : NULL;

		if (ip)
			unreached.peer[i] = nearest_unreached(ip, task->peers);
	}
	forked_reply(fd, &unreached, sizeof(unreached));
}

static json_t *answer_route(const struct agent *agent, const json_t *peers)
{
	const struct route_task task = {&agent->found.rdma, peers};
	struct unreached unreached;
	struct report report = {0};

	if (forked_run(look_up_routes, &task, agent->common.timeout * SECOND, &unreached,
		       sizeof(unreached))) {
		report_add(&report, GRADE_FAILURE, "route", "can't look up routes: %s",
			   kvl_error());
		report_remedy(&report, "see whether `ip route` answers, and dmesg if it doesn't");
		unreached = (struct unreached){0};
	}
	for (unsigned i = 0; i < task.rdma->port_count; i++)
		if (unreached.peer[i].s_addr)
			report_no_route(&report, task.rdma, &task.rdma->ports[i],
					unreached.peer[i]);
	return json_pack("{so*}", "findings", report.findings);
}

static struct trial read_trial(const struct agent *agent, const json_t *item)
{
	struct trial trial = agent->common;

	trial.transport = strcmp(text_at(item, "link"), "rdma") ? TRANSPORT_TCP : TRANSPORT_RDMA;
	trial.server.port = integer_at(item, "port");
	kvi_text_copy(trial.server.host, HOST_MAX, text_at(item, "address"));
	kvi_text_copy(trial.device, HOST_MAX, text_at(item, "device"));
	return trial;
}

static json_t *write_outcome(const struct trial *trial, const struct outcome *outcome)
{
	return json_pack("{si si so ss si}", "error", outcome->failure.status, "stage",
			 outcome->stage, "message", string_of(outcome->failure.message), "address",
			 trial->server.host, "port", outcome->port);
}

static void stop_servers(struct agent *agent)
{
	for (size_t i = 0; i < MAX_TRIALS; i++)
		forked_stop(&agent->servers[i]);
}

/* One after another, so that no two choose the same port. */
static json_t *answer_serve(struct agent *agent, const json_t *items)
{
	json_t *outcomes = json_array();

	stop_servers(agent);
	for (size_t i = 0; i < json_array_size(items) && i < MAX_TRIALS; i++) {
		const json_t *item = json_array_get(items, i);
		struct trial trial = read_trial(agent, item);
		struct outcome outcome;

		kvi_text_copy(trial.server.host, HOST_MAX, agent->address);
		/* A host that is listed as localhost needs another address for its peers. */
		turn_address_toward(text_at(item, "toward"), trial.server.host);
		if (trial_start_server(&agent->servers[i], &trial, &outcome))
			trial_await(&agent->servers[i], &outcome);
		json_array_append_new(outcomes, write_outcome(&trial, &outcome));
	}
	return json_pack("{so}", "outcomes", outcomes);
}

/* All at once, so that several blocked paths cost one time-out. */
static json_t *answer_work(const struct agent *agent, const json_t *items)
{
	size_t count = min_u64(json_array_size(items), MAX_TRIALS);
	struct trial trials[MAX_TRIALS];
	struct forked workers[MAX_TRIALS];
	struct outcome results[MAX_TRIALS];
	json_t *outcomes = json_array();

	for (size_t i = 0; i < count; i++) {
		trials[i] = read_trial(agent, json_array_get(items, i));
		trial_start_worker(&workers[i], &trials[i], &results[i]);
	}
	for (size_t i = 0; i < count; i++) {
		if (!results[i].failure.status)
			trial_await(&workers[i], &results[i]);
		forked_stop(&workers[i]);
		json_array_append_new(outcomes, write_outcome(&trials[i], &results[i]));
	}
	return json_pack("{so}", "outcomes", outcomes);
}

static json_t *answer_knock(const struct agent *agent, const json_t *item)
{
	struct trial trial = read_trial(agent, item);
	int status = trial_knock(&trial);

	return json_pack("{si so}", "error", status, "message",
			 string_of(status ? kvl_error() : ""));
}

static json_t *answer(struct agent *agent, const json_t *request)
{
	json_t *body;

	if ((body = json_object_get(request, "examine")))
		return answer_examine(agent, body);
	if ((body = json_object_get(request, "route")))
		return answer_route(agent, body);
	if ((body = json_object_get(request, "serve")))
		return answer_serve(agent, body);
	if ((body = json_object_get(request, "work")))
		return answer_work(agent, body);
	if ((body = json_object_get(request, "knock")))
		return answer_knock(agent, body);
	return NULL;
}

/* If the doctor has gone, this ends us, and so our forked calls, within a second. */
static void show_life(int signal_number)
{
	int cause = errno;

	(void)signal_number;
	if (write(STDOUT_FILENO, " ", 1) < 0 && errno == EPIPE)
		_exit(EXIT_FAILURE);
	errno = cause;
}

static bool send_reply(const json_t *reply)
{
	sigset_t alarm;

	sigemptyset(&alarm);
	sigaddset(&alarm, SIGALRM);
	sigprocmask(SIG_BLOCK, &alarm, NULL);

	bool sent = !json_dumpf(reply, stdout, JSON_COMPACT) && puts("") >= 0 && !fflush(stdout);

	sigprocmask(SIG_UNBLOCK, &alarm, NULL);
	return sent;
}

int answer_requests(void)
{
	const struct timeval second = {.tv_sec = 1};
	struct agent agent = {0};
	char *line = NULL;
	size_t capacity = 0;
	bool going = true;

	sigaction(SIGALRM, &(struct sigaction){.sa_handler = show_life, .sa_flags = SA_RESTART},
		  NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){second, second}, NULL);
	while (going && getline(&line, &capacity, stdin) > 0) {
		json_t *request = json_loads(line, 0, NULL), *reply = answer(&agent, request);

		going = reply && send_reply(reply);
		json_decref(request);
		json_decref(reply);
	}
	setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
	stop_servers(&agent);
	free(line);
	if (going)
		return EXIT_SUCCESS;
	kvi_error_set("%s takes only the requests of kvlane doctor -H", AGENT_FLAG);
	return runtime_error("kvlane doctor");
}
