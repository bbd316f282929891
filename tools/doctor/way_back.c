#include <unistd.h>

#include "cluster.h"
#include "run/reserve.h"
#include "settings.h"

/* Where kvlane run would. Nothing is accepted: the kernel's handshake is the whole test. */
static int listen_for_hosts(const struct cluster *cluster, const struct host_port *scheduler,
			    struct address *address)
{
	struct words peers = {0};
	struct options options;

	load_settings(&options);
	for (size_t i = 0; i < cluster->count; i++)
		if (is_ready(cluster, i))
			words_add(&peers, "%s", json_field(cluster->profiles[i], "address"));

	int fd = words_check(&peers);

	if (!fd)
		fd = reserve_address(address, scheduler->host, scheduler->port, options.interface,
				     peers.items);
	words_free(&peers);
	if (fd < 0 || listen(fd, SOMAXCONN) == 0)
		return fd;

	int status = kvi_fail_errno("can't listen on %s", kvi_address_text(address).text);

	close(fd);
	return status;
}

static void report_knocks(const struct cluster *cluster, const struct address *address)
{
	struct report *report = cluster->report;
	size_t passed = 0;

	for (size_t i = 0; i < cluster->count; i++) {
		const struct contact *contact = &cluster->contacts[i];

		if (!number_field(contact->reply, "error")) {
			passed += contact->reply != NULL;
			continue;
		}
		report_add(report, GRADE_FAILURE, "scheduler",
			   "%s can't reach this machine, where kvlane run keeps the scheduler: %s",
			   contact->name.text, json_field(contact->reply, "message"));
		report_remedy(report, "give --scheduler an address and a port of this machine that "
				      "the hosts can reach, or start jobs from one of the hosts");
	}
	if (passed)
		report_add(report, GRADE_OK, "scheduler", "%zu host%s can reach this machine at %s",
			   passed, passed == 1 ? "" : "s", kvi_address_host(address).text);
}

void try_way_back(const struct cluster *cluster, const struct host_port *scheduler)
{
	struct address address;
	bool any_ready = false;

	for (size_t i = 0; i < cluster->count; i++)
		any_ready |= is_ready(cluster, i);
	if (!any_ready)
		return;

	int fd = listen_for_hosts(cluster, scheduler, &address);

	if (fd < 0) {
		report_add(cluster->report, GRADE_FAILURE, "scheduler", "%s", kvl_error());
		report_remedy(cluster->report,
			      "give --scheduler an address and a free port of this machine");
		return;
	}
	for (size_t i = 0; i < cluster->count; i++)
		if (is_ready(cluster, i))
			cluster->contacts[i].request = json_pack(
				"{s{ss si}}", "knock", "address", kvi_address_host(&address).text,
				"port", kvi_address_port(&address));
	contacts_exchange(cluster->contacts, cluster->count, cluster->timeout);
	close(fd);
	report_knocks(cluster, &address);
}
