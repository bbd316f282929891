#include "base/option_table.h"

#include <stdio.h>
#include <strings.h>

#include "base/error.h"
#include "base/text.h"

#define FIELD(kind, name) .type = OPTION_##kind, .offset = offsetof(struct options, name)
#define TEXT(name) FIELD(TEXT, name), .high = sizeof(((struct options *)0)->name)

static const struct option_row rows[] = {
	{{"role", "worker|server|scheduler|joint", "worker",
	  "What this process is. Joint is a worker that is also one of the servers."},
	 FIELD(KEYWORD, role),
	 .low = KVL_ROLE_WORKER,
	 .dmlc = "DMLC_ROLE"},
	{{"rank", "N", "assigned", "This node's rank within its role."},
	 FIELD(INT, rank),
	 .high = MAX_WORKERS - 1},
	{{"scheduler", "HOST:PORT", "none", "Where the scheduler listens."},
	 FIELD(HOST_PORT, scheduler),
	 .dmlc = "DMLC_PS_ROOT_URI"},
	{{"workers", "N", "none", "How many workers the job has, observers included."},
	 FIELD(INT, workers),
	 .low = 1,
	 .high = MAX_WORKERS,
	 .dmlc = "DMLC_NUM_WORKER"},
	{{"servers", "N", "0", "How many servers; with 0, one worker on each host runs one."},
	 FIELD(INT, servers),
	 .high = MAX_SERVERS,
	 .dmlc = "DMLC_NUM_SERVER"},
	{{"max_workers", "N", "none",
	  "Makes the job elastic: workers may be lost, and may join later, up to this many."},
	 FIELD(INT, max_workers),
	 .low = 1,
	 .high = MAX_WORKERS},
	{{"observer", "on|off", "off", "This worker is in no round."}, FIELD(SWITCH, observer)},
	{{"rendezvous", "FILE", "none", "A shared file for the scheduler's address and the token."},
	 TEXT(rendezvous)},
	{{"job_name", "ps|worker|chief|master|evaluator", "from TF_CONFIG",
	  "This process's kind of task in a TensorFlow cluster."},
	 FIELD(KEYWORD, job_name),
	 .low = TF_PS},
	{{"task_index", "N", "from TF_CONFIG", "Its place among the tasks of that kind."},
	 FIELD(INT, task_index),
	 .high = MAX_WORKERS - 1},
	{{"ps_hosts", "HOST:PORT[,...]", "from TF_CONFIG",
	  "That cluster's servers; the first runs the scheduler there."},
	 FIELD(HOSTS, ps_hosts)},
	{{"worker_hosts", "HOST:PORT[,...]", "from TF_CONFIG", "That cluster's workers."},
	 FIELD(HOSTS, worker_hosts)},
	{{"transport", "auto|rdma|shm|tcp", "auto",
	  "The link between any two nodes that exchange data."},
	 FIELD(KEYWORD, transport)},
	{{"interface", "NAME[,NAME...]", "the one that routes to the scheduler",
	  "The network interfaces that the data goes by. TCP takes the first."},
	 TEXT(interface),
	 .dmlc = "DMLC_INTERFACE"},
	{{"advertise", "HOST[:PORT]", "the address it listens on",
	  "The address at which workers reach this server."},
	 FIELD(HOST_PORT, advertise),
	 .dmlc = "DMLC_NODE_HOST"},
	{{"ports", "FIRST[-LAST]", "any", "The ports that a server's lanes may listen on."},
	 FIELD(PORTS, ports)},
	{{"device", "NAME[:PORT][,...]", "the fastest", "The RDMA devices to use."}, TEXT(device)},
	{{"traffic_class", "N", "the device's", "RoCE's type of service (DSCP times 4)."},
	 FIELD(INT, traffic_class),
	 .high = 255},
	{{"service_level", "N", "the path's, or 0",
	  "InfiniBand's service level, or a VLAN's priority."},
	 FIELD(INT, service_level),
	 .high = 15},
	{{"partition", "HEX", "the path's, or the port's first",
	  "InfiniBand's partition key, such as 0x8001."},
	 FIELD(HEX, partition),
	 .low = 1,
	 .high = UINT16_MAX},
	{{"roce_version", "N", "the highest that both ends have", "The version of RoCE."},
	 FIELD(INT, roce_version),
	 .low = 1,
	 .high = 2},
	{{"rdma_cm", "on|off", "on", "Ask rdma_cm for each link's path, where it can serve."},
	 FIELD(SWITCH, rdma_cm)},
	{{"relaxed_ordering", "on|off", "on", "Let a card reorder its PCIe accesses to bulk data."},
	 FIELD(SWITCH, relaxed_ordering)},
	{{"ack_timeout", "N", "20; on Soft-RoCE, 18",
	  "RDMA resends after 4.096 us times 2 to this power."},
	 FIELD(INT, ack_timeout),
	 .low = 1,
	 .high = 31},
	{{"token", "TEXT", "from token_file", "The job's secret."}, TEXT(token)},
	{{"token_file", "FILE", "~/.config/kvlane/token", "A file that holds the job's secret."},
	 TEXT(token_file)},
	{{"auth", "on|off", "on", "Off lets anyone who can reach the ports join the job."},
	 FIELD(SWITCH, auth)},
	{{"start_timeout", "SECONDS", "300",
	  "How long the job may take to assemble; 0 is no limit."},
	 FIELD(SECONDS, start_timeout)},
	{{"peer_timeout", "SECONDS", "60", "How long a node may be silent; 0 is no limit."},
	 FIELD(SECONDS, peer_timeout),
	 .dmlc = "PS_HEARTBEAT_TIMEOUT"},
	{{"stall_warning", "SECONDS", "10, or peer_timeout if less",
	  "When a wait logs who is missing; 0 is never."},
	 FIELD(SECONDS, stall_warning)},
	{{"lanes", "N", "by NUMA nodes, cards and workers", "A server's summing threads."},
	 FIELD(INT, lanes),
	 .low = 1,
	 .high = MAX_LANES},
	{{"bind", "numa|core|none", "numa",
	  "What a lane is bound to. With numa, lanes on one node may divide its cores."},
	 FIELD(KEYWORD, bind)},
	{{"isa", "auto|portable|avx2|avx512|neon", "auto", "The kernels' instruction set."},
	 FIELD(KEYWORD, isa)},
	{{"ring_bytes", "BYTES", "256K, less with many links",
	  "Each direction of a link; rounded down to a power of two."},
	 FIELD(BYTES, ring_bytes),
	 .low = 4 * KiB,
	 .high = 4 * MiB},
	{{"read_bytes", "BYTES", "1M, or 2M from 200 Gb/s on",
	  "How much a host may be reading by RDMA through one port at a time."},
	 FIELD(BYTES, read_bytes),
	 .low = 64 * KiB,
	 .high = 1 * GiB},
	{{"pool_bytes", "BYTES", "16M; up to 48M with over 85 workers", "A lane's staging memory."},
	 FIELD(BYTES, pool_bytes),
	 .low = 1 * MiB,
	 .high = 1 * GiB},
	{{"spin_us", "N", "100", "Microseconds of polling before a sleep."},
	 FIELD(INT, spin_us),
	 .high = 1000000},
	{{"trace", "FOLDER", "none", "Where each worker writes a trace of its ops, for Perfetto."},
	 TEXT(trace)},
	{{"log", "off|error|warn|info|debug", "warn", "What goes to standard error."},
	 FIELD(KEYWORD, log)},
};

const struct option_row *kvi_option_row(size_t index)
{
	return index < ARRAY_SIZE(rows) ? &rows[index] : NULL;
}

const struct option_doc *kvi_option_doc(size_t index)
{
	return index < ARRAY_SIZE(rows) ? &rows[index].doc : NULL;
}

const struct option_row *kvi_option_find(const char *name, size_t length)
{
	char wanted[64];

	if (length >= sizeof(wanted))
		return NULL;
	memcpy(wanted, name, length);
	wanted[length] = '\0';
	kvi_text_trim(wanted, sizeof(wanted), wanted);
	for (char *hyphen = wanted; (hyphen = strchr(hyphen, '-'));)
		*hyphen = '_';
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
		if (strcasecmp(wanted, rows[i].doc.name) == 0)
			return &rows[i];
	return NULL;
}

/* The place of `word` in "a|b|c", or -1. */
static int keyword_index(const char *keywords, const char *word)
{
	for (int index = 0; *keywords; index++) {
		size_t length = strcspn(keywords, "|");

		if (length == strlen(word) && strncasecmp(keywords, word, length) == 0)
			return index;
		keywords += length + (keywords[length] == '|');
	}
	return -1;
}

static bool parse_ports(char *text, struct port_range *ports)
{
	char *hyphen = strchr(text, '-');
	int first, last;

	if (hyphen) {
		*hyphen++ = '\0';
		hyphen += strspn(hyphen, " \t");
		kvi_text_trim(text, PATH_BYTES, text);
	}
	if (!kvi_parse_int(text, 1, UINT16_MAX, &first) ||
	    !kvi_parse_int(hyphen ? hyphen : text, first, UINT16_MAX, &last))
		return false;
	*ports = (struct port_range){(uint16_t)first, (uint16_t)last};
	return true;
}

static bool parse(const struct option_row *row, char *text, void *field)
{
	uint64_t *bytes = field;
	int *number = field;
	int index;

	switch (row->type) {
	case OPTION_INT:
		return kvi_parse_int(text, row->low, row->high, number);
	case OPTION_HEX:
		return kvi_parse_hex(text, row->low, row->high, number);
	case OPTION_KEYWORD:
		index = keyword_index(row->doc.values, text);
		*number = (int)row->low + index;
		return index >= 0;
	case OPTION_SWITCH:
		index = keyword_index("off|on|0|1|no|yes|false|true", text);
		*number = index % 2;
		return index >= 0;
	case OPTION_TEXT:
		return *text && kvi_text_trim(field, (size_t)row->high, text);
	case OPTION_SECONDS:
		return kvi_parse_seconds(text, field);
	case OPTION_BYTES:
		return kvi_parse_bytes(text, bytes) && *bytes >= (uint64_t)row->low &&
		       *bytes <= (uint64_t)row->high;
	case OPTION_HOST_PORT:
		return kvi_parse_host_port(text, field);
	case OPTION_PORTS:
		return parse_ports(text, field);
	case OPTION_HOSTS: /* which may be longer than any `text` */
		break;
	}
	return false;
}

static struct phrase expectation(const struct option_row *row)
{
	struct phrase phrase;
	char *text = phrase.text;
	size_t size = sizeof(phrase.text);

	if (row->type == OPTION_INT)
		snprintf(text, size, "a whole number from %ld to %ld", row->low, row->high);
	else if (row->type == OPTION_HEX)
		snprintf(text, size, "a hexadecimal number from %#lx to %#lx", row->low, row->high);
	else if (row->type == OPTION_BYTES)
		snprintf(text, size, "a size from %s to %s",
			 kvi_bytes_text((uint64_t)row->low).text,
			 kvi_bytes_text((uint64_t)row->high).text);
	else if (row->type == OPTION_SECONDS)
		snprintf(text, size, "a number of seconds, such as 30 or 0.5");
	else if (row->type == OPTION_HOST_PORT || row->type == OPTION_PORTS)
		snprintf(text, size, "%s, with ports from 1 to 65535", row->doc.values);
	else
		snprintf(text, size, "%s", row->doc.values);
	return phrase;
}

struct phrase kvi_value_text(const char *value)
{
	enum { SHOWN = 80 };
	struct phrase phrase;

	if (!kvi_text_trim(phrase.text, SHOWN, value))
		kvi_text_copy(phrase.text, SHOWN, value);
	kvi_text_sanitize(phrase.text, SHOWN);
	return phrase;
}

int kvi_option_store(const struct option_row *row, const char *value, const char *source,
		     struct options *options)
{
	void *field = (char *)options + row->offset;
	char text[PATH_BYTES];

	if (row->type == OPTION_HOSTS)
		return kvi_parse_hosts(value, source, memset(field, 0, sizeof(struct host_list)));
	if (kvi_text_trim(text, sizeof(text), value) && parse(row, text, field))
		return 0;
	if (row->type == OPTION_TEXT) /* not shown: it may be the token */
		return kvi_fail(-EINVAL, "%s must have 1 to %ld bytes", source, row->high - 1);
	return kvi_fail(-EINVAL, "%s is \"%s\", but must be %s", source, kvi_value_text(value).text,
			expectation(row).text);
}

int kvi_option_check(const char *name, const char *value, const char *source)
{
	const struct option_row *row = kvi_option_find(name, strlen(name));
	struct options scratch;

	if (!row)
		return kvi_fail(-EINVAL, "%s is not an option", source);
	return kvi_option_store(row, value, source, &scratch);
}

const char *kvi_transport_name(enum transport transport)
{
	static const char *const names[] = {"auto", "rdma", "shm", "tcp"};

	return names[transport];
}

const char *kvi_isa_name(enum isa isa)
{
	static const char *const names[] = {"auto", "portable", "avx2", "avx512", "neon"};

	return names[isa];
}

const char *kvi_role_name(enum kvl_role role)
{
	static const char *const names[] = {"worker", "server", "scheduler"};

	return names[role - KVL_ROLE_WORKER];
}
