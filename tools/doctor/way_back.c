#include <sys/socket.h>

#include "cluster.h"
#include "support/network.h"
#include "support/settings.h"

/* Where kvlane run would. Nothing is accepted: the kernel's handshake is the whole test. */
static int listen_for_hosts(const struct cluster *cluster, struct host_port *address)
{
	struct words peers = {0};
	struct options options;

	load_settings(&options);
	for (size_t i = 0; i < cluster->count; i++)
		if (is_ready(cluster, i))
			words_add(&peers, "%s", text_at(cluster->profiles[i], "address"));

	int fd = words_check(&peers);

	if (!fd)
		fd = reserve_address(address, options.interface, peers.items);
	words_free(&peers);
	if (fd < 0 || listen(fd, SOMAXCONN) == 0)
		return fd;

	int status = kvi_fail_errno("can't listen on %s:%u", bracketed(address->host).text,
				    address->port);

	close(fd);
	return status;
}

static void report_knocks(const struct cluster *cluster, const struct host_port *address)
{
	struct report *report = cluster->report;
	size_t passed = 0;

	for (size_t i = 0; i < cluster->count; i++) {
		const struct contact *contact = &cluster->contacts[i];

		if (!integer_at(contact->reply, "error")) {
			passed += contact->reply != NULL;
			continue;
		}
		report_add(report, GRADE_FAILURE, "scheduler",
			   "%s can't reach this machine, where kvlane run keeps the scheduler: %s",
			   contact->name.text, text_at(contact->reply, "message"));
		report_remedy(report, "give --scheduler an address and a port of this machine that "
				      "the hosts can reach, or start jobs from one of the hosts");
	}
	if (passed)
		report_add(report, GRADE_OK, "scheduler", "%zu host%s can reach this machine at %s",
			   passed, plural(passed), address->host);
}

void try_way_back(const struct cluster *cluster, const struct host_port *scheduler)
{
	struct host_port address = *scheduler;
	bool any_ready = false;

	for (size_t i = 0; i < cluster->count; i++)
		any_ready |= is_ready(cluster, i);
	if (!any_ready)
		return;

	int fd = listen_for_hosts(cluster, &address);

	if (fd < 0) {
		report_add(cluster->report, GRADE_FAILURE, "scheduler", "%s", kvl_error());
		report_remedy(cluster->report,
			      "give --scheduler an address and a free port of this machine");
		return;
	}
	for (size_t i = 0; i < cluster->count; i++)
		if (is_ready(cluster, i))
			cluster->contacts[i].request =
				json_pack("{s{ss si}}", "knock", "address", address.host, "port",
					  address.port);
	contacts_exchange(cluster->contacts, cluster->count, cluster->timeout);
	close(fd);
	report_knocks(cluster, &address);
}
