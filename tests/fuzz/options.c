/*
 * An input is lines: "--name=value" goes to kvl_open, and any other is a variable. Loading options
 * resolves no name and opens no connection.
 */
#include <stdio.h>
#include <unistd.h>

#include "base/option_table.h"
#include "fuzz.h"

enum { MAX_LINES = 32 };

static int load(char **variables, char **given, struct options *options)
{
	char **own = environ;

	environ = variables;

	int status = kvi_options_load(options, (const char *const *)given);

	environ = own;
	return status;
}

static void check_address(const struct host_port *address)
{
	char text[HOST_MAX + 16];
	struct host_port again;

	require(strnlen(address->host, HOST_MAX) < HOST_MAX);
	if (!address->host[0])
		return;
	require(is_clean_text(address->host, HOST_MAX));
	snprintf(text, sizeof(text), address->port ? "[%s]:%u" : "[%s]", address->host,
		 address->port);
	require(kvi_parse_host_port(text, &again));
	require(!strcmp(again.host, address->host) && again.port == address->port);
}

static int count_keywords(const char *keywords)
{
	int count = 1;

	for (; *keywords; keywords++)
		count += *keywords == '|';
	return count;
}

/* A field has its default, or lies within its row's limits. */
static void check_field(const struct option_row *row, const void *field, const void *fallback)
{
	const struct port_range *ports = field;
	const uint64_t *bytes = field;
	const int *number = field;

	if (row->type == OPTION_INT && *number != *(const int *)fallback && *number != -1)
		require(*number >= row->low && *number <= row->high);
	else if (row->type == OPTION_KEYWORD && *number != *(const int *)fallback)
		require(*number >= row->low &&
			*number < row->low + count_keywords(row->doc.values));
	else if (row->type == OPTION_SWITCH)
		require(*number == 0 || *number == 1);
	else if (row->type == OPTION_TEXT)
		require(memchr(field, 0, (size_t)row->high));
	else if (row->type == OPTION_BYTES && *bytes)
		require(*bytes >= (uint64_t)row->low && *bytes <= (uint64_t)row->high);
	else if (row->type == OPTION_SECONDS)
		require(*bytes <= INT64_MAX / 4); /* deadlines are sums of these */
	else if (row->type == OPTION_PORTS)
		require(ports->first <= ports->last && !ports->first == !ports->last);
	else if (row->type == OPTION_HOST_PORT)
		check_address(field);
	else if (row->type == OPTION_HOSTS)
		check_address(&((const struct host_list *)field)->first);
}

static void check_job(const struct options *options)
{
	int max_workers = options->max_workers ? options->max_workers : options->workers;

	require(options->workers >= 1 && is_clean_text(options->local_job, HOST_MAX));
	if (options->alone) {
		require(options->workers == 1 && options->rank == 0);
		return;
	}
	require(options->local_job[0] || options->rendezvous[0] ||
		(options->scheduler.host[0] && options->scheduler.port));
	require(max_workers >= options->workers);
	if (options->role != KVL_ROLE_SCHEDULER)
		require(options->rank <
			(options->role == KVL_ROLE_SERVER ? options->servers : max_workers));
}

static void check_options(const struct options *options)
{
	static struct options defaults;
	const struct option_row *row;

	if (!defaults.workers)
		require(!fails(load(NULL, NULL, &defaults)));
	for (size_t i = 0; (row = kvi_option_row(i)); i++)
		check_field(row, (const char *)options + row->offset,
			    (const char *)&defaults + row->offset);
	check_job(options);
}

void fuzz_one(struct bytes input)
{
	char *variables[MAX_LINES + 1] = {0}, *given[MAX_LINES + 1] = {0};
	size_t variable_count = 0, given_count = 0;
	struct options options;

	while (input.size && variable_count + given_count < MAX_LINES) {
		struct bytes line = take_until(&input, '\n');

		if (line.size >= 2 && !memcmp(line.data, "--", 2))
			given[given_count++] = strndup(line.data + 2, line.size - 2);
		else
			variables[variable_count++] = strndup(line.data, line.size);
	}
	if (!fails(load(variables, given, &options)))
		check_options(&options);
	for (size_t i = 0; i < MAX_LINES; i++) {
		free(variables[i]);
		free(given[i]);
	}
}

void fuzz_write_seeds(void)
{
	static const char *const texts[] = {
		"--role=server\n--rank=1\n--scheduler=[fe80::1%lo]:9000\n--workers=2\n--servers=2",
		"--rendezvous=f\n--workers=2\n--max-workers=4\n--rank=3\n--observer=on\n--token=t",
		"--ports=9000-9010\n--ring_bytes=64 KiB\n--peer_timeout=0.5s\n--advertise=a:1",
		("KVLANE_TRANSPORT=tcp\nKVLANE_LANES=2\nKVLANE_TOKEN=t\nKVLANE_OTHER=1\n--token_"
		 "file=f"),
		("--job_name=ps\n--task_index=1\n--ps_hosts=a:1,b:2\n--worker_hosts=c:3, "
		 "d:4\n--rank=1"),
		("DMLC_ROLE=joint\nDMLC_NUM_WORKER=2\nDMLC_NUM_SERVER=2\nDMLC_PS_ROOT_URI=a\n"
		 "DMLC_PS_ROOT_PORT=9000\nDMLC_WORKER_ID=1\nDMLC_ENABLE_RDMA=1\nPS_VERBOSE=1"),
		("TF_CONFIG={\"cluster\":{\"ps\":[\"a:1\"],\"chief\":[\"b:2\"],\"worker\":[\"c:3\","
		 "\"d:4\"]},\"task\":{\"type\":\"worker\",\"index\":1}}"),
		"TF_CONFIG={\"cluster\":{\"worker\":[\"a:1\"]},\"task\":{\"type\":\"evaluator\"}}",
		"WORLD_SIZE=4\nRANK=1\nLOCAL_WORLD_SIZE=2\nMASTER_ADDR=a\nMASTER_PORT=29500",
		("OMPI_COMM_WORLD_SIZE=2\nOMPI_COMM_WORLD_RANK=1\nOMPI_COMM_WORLD_LOCAL_SIZE=2\n"
		 "PMIX_NAMESPACE=n"),
		"PMI_SIZE=2\nPMI_RANK=0\nMPI_LOCALNRANKS=2\nPMI_FD=0",
		("SLURM_STEP_NUM_TASKS=4\nSLURM_PROCID=3\nSLURM_STEP_NUM_NODES=2\nSLURM_JOB_ID=7\n"
		 "SLURM_STEP_ID=0\nSLURM_STEP_NODELIST=rack[2-3]-n[07,09],login"),
	};

	add_text_seeds(texts, ARRAY_SIZE(texts));
}
