/*
 * Pairs are tried in batches. In one, each host serves the few hosts before it in the list and
 * works for the few after it, so that no host is crowded however many there are. A batch goes over
 * TCP, and then, where that worked, over each RDMA device of the serving host.
 */
#include "agent.h"
#include "cluster.h"
#include "examine.h"
#include "support/settings.h"
#include "trial.h"

struct pair {
	size_t worker, server;
	bool blocked; /* TCP failed, and RDMA's set-up needs it */
	bool going;   /* in the present trial */
	size_t place; /* in the present request */
};

struct path_counts {
	size_t tried, passed;
};

/* One link, for every pair of a batch. */
struct pass {
	const struct cluster *cluster;
	struct pair *pairs;
	size_t count;
	enum transport link;
	size_t device; /* which of each server's, for RDMA */
	struct path_counts *counts;
};

static const json_t *device_of(const struct pass *pass, const struct pair *pair)
{
	if (pass->link != TRANSPORT_RDMA)
		return NULL;
	return json_array_get(devices_of(pass->cluster, pair->server), pass->device);
}

static void advise(const struct pass *pass, const struct pair *pair, const json_t *outcome)
{
	struct report *report = pass->cluster->report;
	const char *server = pass->cluster->contacts[pair->server].name.text;
	int stage = integer_at(outcome, "stage");

	if (advise_on_any_link(report, integer_at(outcome, "error")))
		return;
	if (stage == STAGE_LISTEN)
		report_remedy(report, "see the findings of %s, and set the interface option",
			      server);
	else if (stage == STAGE_CONNECT)
		report_remedy(report,
			      "open TCP ports in the firewall of %s, and name them in the ports "
			      "option; if that address is on the wrong network, set interface",
			      server);
	else if (pass->link == TRANSPORT_TCP)
		report_remedy(report, "the first connection was made, so see that the firewall "
				      "passes the whole range of ports, and that both hosts and "
				      "the switches between them agree on the MTU");
	else
		report_remedy(
			report,
			"follow both hosts' remedies for arp and route, if any. On RoCE, see "
			"that the addresses can reach each other and UDP port 4791 is open; on "
			"InfiniBand, that both are in one partition. Every switch must carry "
			"the MTU. The device option leaves a device out");
}

static void report_failure(const struct pass *pass, struct pair *pair, const json_t *outcome)
{
	const struct contact *contacts = pass->cluster->contacts;
	const char *from = contacts[pair->worker].name.text, *to = contacts[pair->server].name.text;
	const json_t *device = device_of(pass, pair);
	bool on_device = device && integer_at(outcome, "stage") == STAGE_TRANSFER;
	const char *address = text_at(on_device ? device : outcome, "address");
	struct report *report = pass->cluster->report;

	report_add(report, GRADE_FAILURE, "pair", "%s can't reach %s at %s over %s%s%s: %s", from,
		   to, address, kvi_transport_name(pass->link), device ? " on " : "",
		   text_at(device, "name"), text_at(outcome, "message"));
	report_detail(report, "from", from);
	report_detail(report, "to", to);
	report_detail(report, "address", address);
	report_detail(report, "link", kvi_transport_name(pass->link));
	advise(pass, pair, outcome);
	pair->blocked |= !on_device;
	pair->going = false;
	pass->counts->tried++;
}

/* Returns the item's place. */
static size_t add_to_request(struct contact *contact, const char *verb, json_t *item)
{
	if (!contact->request)
		contact->request = json_pack("{s[]}", verb);

	json_t *items = json_object_get(contact->request, verb);

	json_array_append_new(items, item);
	return json_array_size(items) - 1;
}

/* NULL if the pair's trial has ended: it failed, or a host was lost, which is reported later. */
static json_t *take_outcome(const struct pass *pass, struct pair *pair, size_t host)
{
	struct contact *contact = &pass->cluster->contacts[host];
	json_t *outcome = json_array_get(json_object_get(contact->reply, "outcomes"), pair->place);

	if (!pair->going)
		return NULL;
	if (!outcome)
		kvi_failure_set(&contact->lost, -EBADMSG, "its answer lacks a trial");
	else if (integer_at(outcome, "error"))
		report_failure(pass, pair, outcome);
	pair->going &= outcome != NULL;
	return pair->going ? outcome : NULL;
}

static bool can_try(const struct pass *pass, const struct pair *pair)
{
	const struct cluster *cluster = pass->cluster;

	if (pair->blocked || !is_ready(cluster, pair->worker) || !is_ready(cluster, pair->server))
		return false;
	return pass->link == TRANSPORT_TCP ||
	       (device_of(pass, pair) && json_array_size(devices_of(cluster, pair->worker)));
}

static void run_pass(const struct pass *pass)
{
	const struct cluster *cluster = pass->cluster;
	const char *link = kvi_transport_name(pass->link);
	struct pair *end = pass->pairs + pass->count;

	for (struct pair *pair = pass->pairs; pair < end; pair++) {
		pair->going = can_try(pass, pair);
		if (pair->going)
			pair->place = add_to_request(
				&cluster->contacts[pair->server], "serve",
				json_pack("{ss ss ss}", "link", link, "device",
					  text_at(device_of(pass, pair), "name"), "toward",
					  text_at(cluster->profiles[pair->worker], "address")));
	}
	contacts_exchange(cluster->contacts, cluster->count, cluster->timeout);

	for (struct pair *pair = pass->pairs; pair < end; pair++) {
		const json_t *server = take_outcome(pass, pair, pair->server);

		if (server)
			pair->place =
				add_to_request(&cluster->contacts[pair->worker], "work",
					       json_pack("{ss ss si}", "link", link, "address",
							 text_at(server, "address"), "port",
							 integer_at(server, "port")));
	}
	contacts_exchange(cluster->contacts, cluster->count, cluster->timeout);

	for (struct pair *pair = pass->pairs; pair < end; pair++) {
		if (take_outcome(pass, pair, pair->worker)) {
			pass->counts->tried++;
			pass->counts->passed++;
		}
	}
}

/* Each trial takes two of a host's ports. */
static size_t batch_width(const struct port_range *ports)
{
	return ports->first ? clamp_u64((ports->last - ports->first + 1) / 2, 1, MAX_TRIALS)
			    : MAX_TRIALS;
}

static void report_counts(struct report *report, const char *link, const struct path_counts *counts)
{
	if (counts->passed)
		report_add(report, GRADE_OK, "pair",
			   "%s: %zu of %zu paths from one host to another carried %s intact", link,
			   counts->passed, counts->tried, kvi_bytes_text(TRIAL_BYTES).text);
}

void try_pairs(const struct cluster *cluster)
{
	struct pair *pairs = calloc(cluster->count * MAX_TRIALS, sizeof(*pairs));
	struct path_counts tcp = {0}, rdma = {0};
	struct options options;
	size_t devices = 0;

	load_settings(&options); /* the hosts have reported any bad one, and aren't ready */
	cluster->report->incomplete |= !pairs;
	for (size_t i = 0; i < cluster->count; i++)
		devices = max_u64(devices, json_array_size(devices_of(cluster, i)));

	for (size_t distance = 1; pairs && distance < cluster->count;) {
		size_t last = min_u64(distance + batch_width(&options.ports), cluster->count);
		size_t count = 0;

		for (size_t host = 0; host < cluster->count; host++)
			for (size_t step = distance; step < last; step++)
				pairs[count++] = (struct pair){
					.worker = host, .server = (host + step) % cluster->count};
		if (allows(options.transport, TRANSPORT_TCP))
			run_pass(&(struct pass){cluster, pairs, count, TRANSPORT_TCP, 0, &tcp});
		for (size_t i = 0; i < devices; i++)
			run_pass(&(struct pass){cluster, pairs, count, TRANSPORT_RDMA, i, &rdma});
		distance = last;
	}
	report_counts(cluster->report, "tcp", &tcp);
	report_counts(cluster->report, "rdma", &rdma);
	free(pairs);
}
