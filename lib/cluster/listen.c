/* Where the scheduler listens. */
#include <strings.h>

#include "cluster/job.h"
#include "cluster/rendezvous.h"
#include "net/gate.h"

/* With only a rendezvous file, any address that other hosts may be able to reach. */
static int choose_addresses(const struct options *options, struct address_list *addresses)
{
	struct interface *interfaces = NULL;

	if (options->scheduler.host[0])
		return kvi_address_resolve(options->scheduler.host, options->scheduler.port,
					   addresses);

	int status = kvi_address_resolve("127.0.0.1", 0, addresses);

	if (status || options->alone)
		return status;
	if (options->interface[0])
		return kvi_address_of_interface(options->interface, &addresses->items[0]);
	for (int i = kvi_interfaces_list(&interfaces); i-- > 0;)
		if (!kvi_address_is_loopback(&interfaces[i].address))
			addresses->items[0] = interfaces[i].address;
	free(interfaces);
	return 0;
}

int kvi_job_listen(struct scheduler *job, struct options *options)
{
	struct address_list addresses;
	struct address *address = addresses.items;
	int status = choose_addresses(options, &addresses);

	for (unsigned i = 0; i == 0 ? !status : status == -EADDRNOTAVAIL && i < addresses.count;
	     i++) {
		address = &addresses.items[i];
		status = kvi_auth_check_listener(options, &job->secret, address);
		if (!status)
			status = kvi_gate_listen(job->gate, address);
	}
	if (status == -EADDRINUSE)
		return kvi_fail(status,
				"the scheduler %s; end what holds the port, or choose another",
				kvl_error());
	if (status == -EADDRNOTAVAIL)
		return kvi_fail(status, "the scheduler %s; this host's addresses: %s", kvl_error(),
				kvi_interfaces_text().text);
	if (status)
		return status;
	job->loopback_by_name =
		kvi_address_is_loopback(address) && options->scheduler.host[0] &&
		strcasecmp(options->scheduler.host, "localhost") != 0 &&
		strcmp(options->scheduler.host, kvi_address_host(address).text) != 0;
	kvi_text_copy(options->scheduler.host, HOST_MAX, kvi_address_host(address).text);
	options->scheduler.port = kvi_address_port(address);
	kvi_log(&job->logger, LOG_INFO, "listening on %s", kvi_address_text(address).text);
	return options->rendezvous[0] ? kvi_rendezvous_write(options, address) : 0;
}
