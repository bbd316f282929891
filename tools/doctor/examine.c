#include "examine.h"

#include "judge.h"
#include "support/settings.h"
#include "trial.h"

static void gather_host_call(const void *task, int fd)
{
	struct host_facts host;

	(void)task;
	gather_host(&host);
	forked_reply(fd, &host, sizeof(host));
}

static void gather_rdma_call(const void *host, int fd)
{
	struct rdma_facts rdma;

	gather_rdma(host, &rdma);
	forked_reply(fd, &rdma, sizeof(rdma));
}

bool advise_on_any_link(struct report *report, int error)
{
	if (error == -EMFILE)
		report_remedy(report, "raise `ulimit -n`");
	else if (error == -EADDRINUSE)
		report_remedy(report, "widen the ports option: a trial needs two free ports");
	else if (error == -EBADMSG)
		report_remedy(report, "data was damaged: run no job on this link until the memory, "
				      "the card and its driver have been checked");
	else
		return false;
	return true;
}

static void advise(struct report *report, enum transport transport, const struct outcome *outcome)
{
	if (advise_on_any_link(report, outcome->failure.status))
		return;
	if (outcome->stage != STAGE_TRANSFER || transport == TRANSPORT_TCP)
		report_remedy(report, "`ip link set lo up`, and let the firewall pass loopback");
	else if (transport == TRANSPORT_SHM)
		report_remedy(report, "a sandbox must allow memfd_create and Unix sockets; or set "
				      "transport to tcp");
	else
		report_remedy(report, "follow the remedies for memlock and the port, if any; see "
				      "dmesg; and try the device with ibv_rc_pingpong");
}

/* `device` is "" for all but RDMA. */
static void try_link(struct report *report, enum transport transport, const char *device,
		     int timeout)
{
	struct trial trial = {transport, .server.host = "127.0.0.1", .timeout = timeout};
	struct forked server = {0}, worker = {0};
	struct outcome outcome;
	const struct phrase link =
		phrase_of("%s%s%s", kvi_transport_name(transport), *device ? " on " : "", device);

	kvi_text_copy(trial.device, sizeof(trial.device), device);
	make_token(trial.token);
	if (trial_start_server(&server, &trial, &outcome) && trial_await(&server, &outcome)) {
		trial.server.port = outcome.port;
		if (trial_start_worker(&worker, &trial, &outcome))
			trial_await(&worker, &outcome);
	}
	forked_stop(&worker);
	forked_stop(&server);

	if (outcome.failure.status) {
		report_add(report, GRADE_FAILURE, "transfer", "%s: %s", link.text,
			   outcome.failure.message);
		advise(report, transport, &outcome);
	} else {
		report_add(report, GRADE_OK, "transfer",
			   "%s: pushed and pulled %s, and it is intact", link.text,
			   kvi_bytes_text(TRIAL_BYTES).text);
	}
}

struct phrase device_option_for(const struct rdma_facts *rdma, const struct port_facts *port)
{
	for (const struct port_facts *at = rdma->ports; at < rdma->ports + rdma->port_count; at++)
		if (at != port && !strcmp(at->device, port->device))
			return phrase_of("%s:%u", port->device, port->number);
	return phrase_of("%s", port->device);
}

void examine(struct report *report, int timeout, struct examination *found)
{
	struct host_facts *host = &found->host;
	struct rdma_facts *rdma = &found->rdma;

	*found = (struct examination){0};
	if (forked_run(gather_host_call, NULL, timeout * SECOND, host, sizeof(*host))) {
		*host = (struct host_facts){0};
		report_add(report, GRADE_FAILURE, "host", "can't look at this host: %s",
			   kvl_error());
		report_remedy(report, "see that the token file, the home directory and /sys can be "
				      "read; on a busy host, raise --timeout");
		return;
	}
	judge_host(report, host);

	if (allows(host->transport, TRANSPORT_RDMA)) {
		if (forked_run(gather_rdma_call, host, timeout * SECOND, rdma, sizeof(*rdma))) {
			*rdma = (struct rdma_facts){0};
			report_add(report, GRADE_FAILURE, "rdma",
				   "can't look at the RDMA devices: %s", kvl_error());
			report_remedy(report, "see dmesg for the driver's errors; until it is "
					      "mended, set transport to tcp");
		} else {
			judge_rdma(report, host, rdma);
		}
	}

	found->opens_nodes = can_open_node(host);
	if (!found->opens_nodes) {
		report_add(report, GRADE_NOTE, "transfer", "not tried, since no node could start");
		report_remedy(report, "mend the failures above, and run this again");
		return;
	}
	if (allows(host->transport, TRANSPORT_SHM))
		try_link(report, TRANSPORT_SHM, "", timeout);
	if (allows(host->transport, TRANSPORT_TCP))
		try_link(report, TRANSPORT_TCP, "", timeout);
	for (unsigned i = 0; i < rdma->port_count; i++)
		if (is_in_use(&rdma->ports[i]))
			try_link(report, TRANSPORT_RDMA,
				 device_option_for(rdma, &rdma->ports[i]).text, timeout);
}
