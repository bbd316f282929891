#include "cluster.h"

#include <signal.h>

#include "support/process.h"
#include "support/settings.h"

/* The hosts are judged under the settings that a job started from here would have. */
static json_t *forwarded_variables(void)
{
	json_t *variables = json_object();

	for (char **entry = environ; *entry; entry++) {
		const char *value = strchr(*entry, '=');

		if (value && variable_matches(*entry, (const char *[]){"KVLANE_*", "DMLC_*", NULL}))
			json_object_setn_new(variables, *entry, value - *entry,
					     json_string(value + 1));
	}
	json_object_del(variables, "KVLANE_TOKEN");
	return variables;
}

static void report_loss(struct report *report, const struct contact *contact)
{
	const char *name = contact->name.text;
	int status = contact->lost.status;
	/* The launcher's messages end in their remedy, where it knows one. */
	const char *message = contact->lost.message, *remedy = strrchr(message, ';');

	if (remedy && strchr(remedy, '"'))
		remedy = NULL;
	report->host = name;
	report_add(report, GRADE_FAILURE,
		   status == -EPROTO || status == -ENOENT ? "version" : "ssh", "%.*s",
		   (int)(remedy ? (size_t)(remedy - message) : strlen(message)), message);
	if (remedy)
		report_remedy(report, "%s", remedy + 1 + (remedy[1] == ' '));
	else if (status == -ENOENT)
		report_remedy(report, "install kvlane %s there", kvl_version());
	else
		report_remedy(report,
			      "log in there with ssh, and run `kvlane doctor`; login scripts "
			      "must end by themselves and read no input");
}

static void examine_hosts(struct cluster *cluster)
{
	char token[TOKEN_MAX];

	make_token(token);
	for (size_t i = 0; i < cluster->count; i++)
		cluster->contacts[i].request =
			json_pack("{s{si ss so}}", "examine", "timeout", cluster->timeout, "token",
				  token, "variables", forwarded_variables());
	contacts_exchange(cluster->contacts, cluster->count, cluster->timeout);

	for (size_t i = 0; i < cluster->count; i++) {
		struct contact *contact = &cluster->contacts[i];

		cluster->report->host = contact->name.text;
		if (contact->greeted)
			report_add(cluster->report, GRADE_OK, "ssh",
				   "logs in without a password, and finds this version of kvlane");
		if (report_merge(cluster->report, json_object_get(contact->reply, "findings"))) {
			cluster->profiles[i] = json_incref(contact->reply);
		} else {
			kvi_failure_set(&contact->lost, -EBADMSG, "its answer has no findings");
			report_loss(cluster->report, contact);
		}
	}
}

struct names {
	char text[512];
	size_t count;
};

static void add_name(struct names *names, const struct contact *contact)
{
	enum { SHOWN = 8 };

	if (names->count < SHOWN)
		kvi_text_append(names->text, sizeof(names->text), "%s%s", names->count ? ", " : "",
				contact->name.text);
	else if (names->count == SHOWN)
		kvi_text_append(names->text, sizeof(names->text), " and more");
	names->count++;
}

static void compare_tokens(const struct cluster *cluster)
{
	struct names same = {0}, other = {0};
	const char *first = "";

	for (size_t i = 0; i < cluster->count && !*first; i++)
		first = text_at(cluster->profiles[i], "fingerprint");
	for (size_t i = 0; i < cluster->count && *first; i++) {
		const json_t *profile = cluster->profiles[i];

		if (profile)
			add_name(strcmp(first, text_at(profile, "fingerprint")) ? &other : &same,
				 &cluster->contacts[i]);
	}
	if (other.count) {
		report_add(cluster->report, GRADE_WARNING, "token",
			   "the token of %s is missing or different on %s", same.text, other.text);
		report_remedy(cluster->report, "copy one token file to every host; only jobs of "
					       "kvlane run do without it");
	} else if (same.count > 1) {
		report_add(cluster->report, GRADE_OK, "token", "%zu hosts have the same one",
			   same.count);
	}
}

static void compare_devices(const struct cluster *cluster)
{
	struct names with = {0}, without = {0};

	for (size_t i = 0; i < cluster->count; i++)
		if (is_ready(cluster, i))
			add_name(json_array_size(devices_of(cluster, i)) ? &with : &without,
				 &cluster->contacts[i]);
	if (!with.count || !without.count)
		return;
	report_add(cluster->report, GRADE_WARNING, "rdma",
		   "it is usable on %s but not on %s, and a round waits for its slowest link",
		   with.text, without.text);
	report_remedy(cluster->report, "follow those hosts' remedies, or leave them out");
}

static json_t *roce_ports_of(const struct cluster *cluster, size_t host)
{
	return is_ready(cluster, host) ? json_object_get(cluster->profiles[host], "roce") : NULL;
}

/* Hosts whose first RoCE port has the first host's value of a field, and hosts with another. */
struct division {
	struct names same, other;
	int value, other_value; /* of the first in each */
};

static struct division divide_by(const struct cluster *cluster, const char *field)
{
	struct division division = {0};

	for (size_t i = 0; i < cluster->count; i++) {
		const json_t *port = json_array_get(roce_ports_of(cluster, i), 0);
		int value = integer_at(port, field);

		if (port && (!division.same.count || value == division.value)) {
			division.value = value;
			add_name(&division.same, &cluster->contacts[i]);
		} else if (port) {
			division.other_value = division.other.count ? division.other_value : value;
			add_name(&division.other, &cluster->contacts[i]);
		}
	}
	return division;
}

void compare_roce(const struct cluster *cluster)
{
	struct division class = divide_by(cluster, "class");
	struct division version = divide_by(cluster, "version");
	struct report *report = cluster->report;

	if (class.other.count) {
		report_add(
			report, GRADE_WARNING, "class",
			"workers would use traffic class %d on %s, but another, such as %d, on %s",
			class.value, class.same.text, class.other_value, class.other.text);
		report_remedy(report, "set traffic_class for the whole job, to the class that has "
				      "PFC or ECN");
	} else if (class.same.count > 1) {
		report_add(report, GRADE_OK, "class", "%zu hosts use traffic class %d",
			   class.same.count, class.value);
	}
	if (version.other.count) {
		report_add(report, GRADE_WARNING, "roce",
			   "it is v%d on %s but v%d on %s, and both ends of a link need the same",
			   version.value, version.same.text, version.other_value,
			   version.other.text);
		report_remedy(report, "enable v2 on every host, and unset roce_version");
	}
}

/* Each host looks up the routes from its RoCE ports to those of the hosts after it. */
static void examine_routes(const struct cluster *cluster)
{
	enum { ENOUGH_PEERS = 128 }; /* a request must fit a pipe */

	for (size_t host = 0; host < cluster->count; host++) {
		if (!json_array_size(roce_ports_of(cluster, host)))
			continue;

		json_t *peers = json_array();

		for (size_t step = 1;
		     step < cluster->count && json_array_size(peers) < ENOUGH_PEERS; step++)
			json_array_extend(peers,
					  roce_ports_of(cluster, (host + step) % cluster->count));
		cluster->contacts[host].request = json_pack("{so}", "route", peers);
	}
	contacts_exchange(cluster->contacts, cluster->count, cluster->timeout);
	for (size_t host = 0; host < cluster->count; host++) {
		const struct contact *contact = &cluster->contacts[host];

		cluster->report->host = contact->name.text;
		report_merge(cluster->report, json_object_get(contact->reply, "findings"));
	}
}

static void examine_together(const struct cluster *cluster, const struct host_port *scheduler)
{
	examine_routes(cluster);
	cluster->report->host = NULL;
	compare_tokens(cluster);
	compare_devices(cluster);
	compare_roce(cluster);
	try_way_back(cluster, scheduler);
	try_pairs(cluster);
	for (size_t i = 0; i < cluster->count; i++)
		if (cluster->profiles[i] && cluster->contacts[i].lost.status)
			report_loss(cluster->report, &cluster->contacts[i]);
	cluster->report->host = NULL;
}

void examine_cluster(struct report *report, const struct hosts *hosts,
		     const struct host_port *scheduler, int timeout)
{
	struct cluster cluster = {report, timeout, hosts->count,
				  calloc(hosts->count, sizeof(struct contact)),
				  calloc(hosts->count, sizeof(json_t *))};

	signal(SIGPIPE, SIG_IGN);
	raise_file_limit();

	if (cluster.contacts && cluster.profiles) {
		for (size_t i = 0; i < cluster.count; i++)
			contact_open(&cluster.contacts[i], &hosts->items[i]);
		examine_hosts(&cluster);
		examine_together(&cluster, scheduler);
		contacts_close(cluster.contacts, cluster.count);
		for (size_t i = 0; i < cluster.count; i++)
			json_decref(cluster.profiles[i]);
	} else {
		report->incomplete = true;
	}
	free(cluster.contacts);
	free(cluster.profiles);
}
