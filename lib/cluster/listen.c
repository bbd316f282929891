/* Where the scheduler listens. */
#include <arpa/inet.h>
#include <poll.h>

#include "base/stopwatch.h"
#include "cluster/job.h"
#include "cluster/local.h"
#include "cluster/rendezvous.h"
#include "net/acceptor.h"

#define LOOKUP_PAUSE (250 * MILLISECOND)

static int retry_lookup(const struct scheduler *job, struct stopwatch *stopwatch,
			struct address_list *addresses)
{
	const struct host_port *scheduler = &job->options.scheduler;
	uint64_t deadline = deadline_after(0, job->options.start_timeout);
	struct stall stall = stall_begin(0, job->options.stall_warning);
	int status = -EHOSTUNREACH;

	while (status == -EHOSTUNREACH) {
		uint64_t now = kvi_stopwatch_read(stopwatch);

		if (now >= deadline)
			return kvi_fail(-ETIMEDOUT,
					"found no scheduler in %g s (start_timeout): %s",
					in_seconds(job->options.start_timeout), kvl_error());
		if (stall_due(&stall, now))
			kvi_log(&job->logger, LOG_WARN, "has had no address for %g s: %s",
				stall_seconds(&stall, now), kvl_error());
		poll(NULL, 0, (int)div_up(min_u64(LOOKUP_PAUSE, deadline - now), MILLISECOND));
		status = kvi_address_resolve(scheduler->host, scheduler->port, addresses);
	}
	return status;
}

/* Kubernetes gives a pod its name some time after it has started. */
static int await_name(const struct scheduler *job, struct address_list *addresses)
{
	const struct host_port *scheduler = &job->options.scheduler;
	struct stopwatch stopwatch;
	int status = kvi_address_resolve(scheduler->host, scheduler->port, addresses);

	if (status != -EHOSTUNREACH)
		return status;
	kvi_log(&job->logger, LOG_INFO, "waits for its name: %s", kvl_error());
	status = kvi_stopwatch_start(&stopwatch);
	if (status)
		return status;
	status = retry_lookup(job, &stopwatch, addresses);
	kvi_stopwatch_stop(&stopwatch);
	return status;
}

/* For a rendezvous file, any address that other hosts may be able to reach. */
static int choose_outward(const struct options *options, struct address *address)
{
	struct interface *interfaces = NULL;
	int status = 0;

	if (options->interface[0])
		status = kvi_address_of_interface(options->interface, address);
	for (int i = options->interface[0] ? 0 : kvi_interfaces_list(&interfaces); i-- > 0;)
		if (!kvi_address_is_loopback(&interfaces[i].address))
			*address = interfaces[i].address;
	free(interfaces);
	kvi_address_set_port(address, options->scheduler.port);
	return status;
}

static int listen_at(struct scheduler *job, struct address *address)
{
	int status = kvi_auth_check_listener(&job->options, &job->secret, address);

	return status ? status : kvi_acceptor_listen(job->acceptor, address);
}

/* Gives the address by which this process reaches it. */
static int listen_everywhere(struct scheduler *job, struct address *address)
{
	uint16_t port = job->options.scheduler.port;

	*address = (struct address){.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)},
				    .size = sizeof(address->v6)};

	int status = listen_at(job, address);

	*address = (struct address){.v4 = {.sin_family = AF_INET, .sin_port = htons(port)},
				    .size = sizeof(address->v4)};
	if (status == -EAFNOSUPPORT)
		status = listen_at(job, address);
	address->v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	return status;
}

/* Debian's /etc/hosts gives a host's own name 127.0.1.1, while the others know its real address. */
static bool is_host_name_for_loopback(const char *host, const struct address *address)
{
	struct in_addr number;

	return *host && kvi_address_is_loopback(address) && !strchr(host, ':') &&
	       !inet_aton(host, &number) && !strcasestr(host, "localhost") &&
	       !strcasestr(host, "loopback");
}

static int listen_as_told(struct scheduler *job, struct address *address)
{
	const struct options *options = &job->options;
	const char *host = options->scheduler.host;
	/* Among workers with no ranks, the one that can listen at the address is the scheduler. */
	bool is_appointed =
		options->role != KVL_ROLE_WORKER || options->rank == 0 || options->rank_wish == 0;
	struct address_list addresses;

	if (options->listen_everywhere && is_appointed && *host && !options->rendezvous[0])
		return listen_everywhere(job, address);

	int status = *host ? await_name(job, &addresses)
			   : kvi_address_resolve("127.0.0.1", 0, &addresses);

	if (status)
		return status;

	bool is_misleading = is_host_name_for_loopback(host, &addresses.items[0]);

	if (options->rendezvous[0] && (!*host || is_misleading))
		status = choose_outward(options, &addresses.items[0]);
	else if (is_misleading && (job->secret.guards || !options->auth))
		return listen_everywhere(job, address);
	else
		job->loopback_by_name = is_misleading;
	for (unsigned i = 0; i == 0 ? !status : status == -EADDRNOTAVAIL && i < addresses.count;
	     i++) {
		*address = addresses.items[i];
		status = listen_at(job, address);
	}
	return status;
}

void kvi_job_close_local_socket(struct scheduler *job)
{
	if (job->local_socket >= 0)
		kvi_reactor_unwatch(&job->reactor, job->local_socket, &job->local_poller);
	kvi_socket_close(job->local_socket);
	job->local_socket = -1;
}

static void local_socket_ready(struct fd_poller *poller, uint32_t events)
{
	struct scheduler *job = container_of(poller, struct scheduler, local_poller);
	int status = kvi_local_answer(job->local_socket, &job->options);

	(void)events;
	if (!status)
		return;
	kvi_job_blame(job, NULL, status, "%s %s", kvi_job_scheduler_name(job).text, kvl_error());
	kvi_job_close_local_socket(job);
}

static int open_local_socket(struct scheduler *job)
{
	job->local_socket = kvi_local_listen(&job->options);
	if (job->local_socket < 0)
		return job->local_socket;
	job->local_poller.ready = local_socket_ready;
	return kvi_reactor_watch(&job->reactor, job->local_socket, EPOLLIN, &job->local_poller);
}

int kvi_job_listen(struct scheduler *job, struct options *options)
{
	struct address address;
	int status = listen_as_told(job, &address);

	if (status == -EADDRINUSE)
		return kvi_fail(status,
				"the scheduler %s; end what holds the port, or choose another%s",
				kvl_error(), options->origin ? " with KVLANE_SCHEDULER" : "");
	if (status == -EADDRNOTAVAIL)
		return kvi_fail(status,
				"the scheduler %s; this host's addresses: %s. If a Service or NAT "
				"leads here from that address, set DMLC_USE_KUBERNETES=1",
				kvl_error(), kvi_interfaces_text().text);
	if (status)
		return status;
	kvi_text_copy(options->scheduler.host, HOST_MAX, kvi_address_host(&address).text);
	options->scheduler.port = kvi_address_port(&address);
	kvi_log(&job->logger, LOG_INFO, "listening on %s", kvi_address_text(&address).text);
	if (options->local_job[0])
		return open_local_socket(job);
	return options->rendezvous[0] ? kvi_rendezvous_write(options, &address) : 0;
}
