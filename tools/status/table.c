/* A snapshot, for a person. */
#include "snapshot.h"
#include "support/network.h"

enum { FEW_LINKS = 24, FEW_WAITS = 12 };
/* Shorter waits are how a healthy job looks. */
#define NOTABLE_WAIT (100 * MILLISECOND)

static struct phrase ports_of(const struct snapshot *snapshot, const struct status_node *node)
{
	if (node->role == KVL_ROLE_SCHEDULER)
		return phrase_of("%u", snapshot->job.port);
	if (node->lane_count)
		return phrase_of("%u%s", node->ports[0], node->lane_count > 1 ? "+" : "");
	return phrase_of("-");
}

static struct phrase transports_of(const struct status_node *node)
{
	struct phrase names = {""};

	for (enum transport each = TRANSPORT_RDMA; each <= TRANSPORT_TCP; each++)
		if (node->transports & 1U << each)
			kvi_text_append(names.text, sizeof(names.text), "%s%s",
					names.text[0] ? "," : "", kvi_transport_name(each));
	return names.text[0] ? names : (struct phrase){"-"};
}

static struct phrase amount(const struct snapshot *snapshot, uint64_t bytes)
{
	if (!snapshot->period)
		return kvi_bytes_text(bytes);
	return phrase_of(
		"%s/s",
		kvi_bytes_text((uint64_t)((double)bytes / in_seconds(snapshot->period))).text);
}

static void print_objects(const struct kvl_object_usage *usage)
{
	printf("It holds %" PRIu64 " object%s of %s, in %s of memory", usage->objects,
	       plural(usage->objects), kvi_bytes_text(usage->bytes).text,
	       kvi_bytes_text(usage->memory_bytes).text);
	if (usage->held_bytes > usage->bytes)
		printf(", with %s of older versions and puts under way",
		       kvi_bytes_text(usage->held_bytes - usage->bytes).text);
	puts(".");
}

static void print_heading(const struct snapshot *snapshot)
{
	const struct control_job *job = &snapshot->job;
	struct phrase workers =
		job->max_clients
			? phrase_of("with %u of %u clients", job->workers, job->max_clients)
			: phrase_of("of %u worker%s", job->workers, plural(job->workers));

	printf("The %s at %s:%u, %s and %u server%s, has %s for %.1f s.\n",
	       job->max_clients ? "store" : "job", bracketed(job->host).text, job->port,
	       workers.text, job->servers, plural(job->servers),
	       job->running ? "run" : "been starting", in_seconds(job->age));
	if (job->max_clients || snapshot->objects.objects || snapshot->objects.held_bytes)
		print_objects(&snapshot->objects);
	if (snapshot->period)
		printf("The counts are of the last %.1f s.\n", in_seconds(snapshot->period));
}

static void print_nodes(const struct snapshot *snapshot)
{
	size_t width = strlen("HOST");

	for (size_t i = 0; i < snapshot->node_count; i++)
		width = max_u64(width, strlen(snapshot->nodes[i].process.identity.host));
	printf("\n%-12s  %-*s  %7s  %6s  %-9s  %11s  %11s  %6s  %s\n", "NODE", (int)width, "HOST",
	       "PID", "PORT", "TRANSPORT", "SENT", "RECEIVED", "STALLS", "STATE");
	for (size_t i = 0; i < snapshot->node_count; i++) {
		const struct status_node *node = &snapshot->nodes[i];

		printf("%-12s  %-*s  %7u  %6s  %-9s  ", node_name(node->role, node->rank).text,
		       (int)width, node->process.identity.host, node->process.identity.pid,
		       ports_of(snapshot, node).text, transports_of(node).text);
		if (node->transports)
			printf("%11s  %11s  %6" PRIu64,
			       amount(snapshot, node->counters.bytes_sent).text,
			       amount(snapshot, node->counters.bytes_received).text,
			       node->counters.credit_stalls);
		else
			printf("%11s  %11s  %6s", "-", "-", "-");
		printf("  %s\n", status_node_state(snapshot, node));
	}
}

static void print_links(const struct snapshot *snapshot)
{
	printf("\n%6s  %6s  %4s  %-9s  %10s  %11s  %11s  %13s  %13s\n", "WORKER", "SERVER", "LANE",
	       "TRANSPORT", "REQUESTS", "TO SERVER", "TO WORKER", "WORKER STALLS", "SERVER STALLS");
	for (size_t i = 0; i < snapshot->link_count; i++) {
		const struct status_link *link = &snapshot->links[i];

		printf("%6u  %6u  %4u  %-9s  %10" PRIu64 "  %11s  %11s  %13" PRIu64 "  %13" PRIu64
		       "\n",
		       link->worker, link->server, link->lane, kvi_transport_name(link->transport),
		       link->counters.requests, amount(snapshot, link->counters.bytes_sent).text,
		       amount(snapshot, link->counters.bytes_received).text,
		       link->counters.credit_stalls, link->server_stalls);
	}
}

static void print_peers(const struct snapshot *snapshot)
{
	printf("\n%6s  %5s  %-9s  %11s  %11s  %6s\n", "WORKER", "PEERS", "TRANSPORT", "TO PEERS",
	       "FROM PEERS", "STALLS");
	for (size_t i = 0; i < snapshot->peers_count; i++) {
		const struct status_peers *peers = &snapshot->peers[i];

		printf("%6u  %5u  %-9s  %11s  %11s  %6" PRIu64 "\n", peers->worker, peers->count,
		       kvi_transport_name(peers->transport),
		       amount(snapshot, peers->counters.bytes_sent).text,
		       amount(snapshot, peers->counters.bytes_received).text,
		       peers->counters.credit_stalls);
	}
}

static void print_wait(const struct status_wait *wait)
{
	const struct report_wait *what = &wait->what;
	double seconds = in_seconds(what->time);

	if (what->kind == WAIT_START)
		printf("The start has waited %.1f s: %s.\n", seconds, wait->cause);
	else if (what->kind == WAIT_BARRIER)
		printf("A barrier has waited %.1f s %s.\n", seconds, wait->cause);
	else if (what->kind == WAIT_KEY)
		printf("Key \"%s\" has waited %.1f s %s.\n", what->key, seconds, wait->cause);
	else if (what->kind == WAIT_GROUP)
		printf("Group \"%s\" has waited %.1f s %s.\n", what->key, seconds, wait->cause);
	else
		printf("Worker %u has waited %.1f s %s of %s \"%s\".\n", wait->from.rank, seconds,
		       wait->cause, what->kind == WAIT_OBJECT ? "object" : "key", what->key);
}

/* A key that waits for a worker says more than the others' waiting for that key. */
static bool is_explained(const struct snapshot *snapshot, const struct report_wait *request)
{
	for (size_t i = 0; i < snapshot->wait_count; i++)
		if (snapshot->waits[i].what.kind == WAIT_KEY &&
		    strcmp(snapshot->waits[i].what.key, request->key) == 0)
			return true;
	return false;
}

/* The members of a group mostly wait for the same, and the longest wait speaks for all. */
static bool is_repetition(const struct snapshot *snapshot, const struct status_wait *wait)
{
	for (const struct status_wait *other = snapshot->waits; other < wait; other++)
		if (other->what.kind == WAIT_GROUP &&
		    strcmp(other->what.key, wait->what.key) == 0 &&
		    strcmp(other->cause, wait->cause) == 0)
			return true;
	return false;
}

static void print_findings(const struct snapshot *snapshot)
{
	const struct status_node *slowest = snapshot->slowest;
	size_t notable = 0;

	putchar('\n');
	if (slowest)
		printf("The slowest is worker %d: rounds have waited %.3g s for it alone.\n",
		       slowest->rank, in_seconds(slowest->counters.waited));
	for (size_t i = 0; i < snapshot->wait_count; i++) {
		const struct report_wait *what = &snapshot->waits[i].what;

		if ((what->kind != WAIT_START && what->time < NOTABLE_WAIT) ||
		    (what->kind == WAIT_REQUEST && is_explained(snapshot, what)) ||
		    (what->kind == WAIT_GROUP && is_repetition(snapshot, &snapshot->waits[i])))
			continue;
		if (notable++ < FEW_WAITS)
			print_wait(&snapshot->waits[i]);
	}
	if (notable > FEW_WAITS)
		printf("--json has %zu more waits.\n", notable - FEW_WAITS);
	if (!notable)
		puts("Nothing has waited long.");
}

void snapshot_print_table(const struct snapshot *snapshot, bool all_links)
{
	print_heading(snapshot);
	print_nodes(snapshot);
	if (snapshot->link_count > FEW_LINKS && !all_links)
		printf("\n--links shows each of the %zu links.\n", snapshot->link_count);
	else if (snapshot->link_count)
		print_links(snapshot);
	if (snapshot->peers_count > FEW_LINKS && !all_links)
		puts("\n--links shows each worker's traffic with the others.");
	else if (snapshot->peers_count)
		print_peers(snapshot);
	print_findings(snapshot);
}
