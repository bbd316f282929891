/* The settings of a store's nodes, which owe nothing to a job that their process is also in. */
#include "base/clock.h"
#include "base/option_sources.h"

/* These describe the host, so their KVLANE_ variables hold for a store too. */
static const char *const of_the_host[] = {
	"interface",
	"device",
	"traffic_class",
	"service_level",
	"partition",
	"rdma_cm",
	"relaxed_ordering",
	"roce_version",
	"ack_timeout",
	"read_bytes",
	"isa",
	"spin_us",
	"log",
	NULL,
};

const char *const kvi_options_of_jobs[] = {
	"role",        "rank",         "scheduler",  "workers",  "servers",
	"max_workers", "observer",     "rendezvous", "job_name", "task_index",
	"ps_hosts",    "worker_hosts", NULL,
};

static bool is_among(const char *const *names, const char *name)
{
	while (*names && strcmp(*names, name) != 0)
		names++;
	return *names;
}

static int load_row(const struct option_row *row, const char *const *given, struct options *options)
{
	struct setting setting = kvi_setting_given(row, given);

	if (is_among(kvi_options_of_jobs, row->doc.name))
		return setting.value
			       ? kvi_fail(-EINVAL, "%s describes a job; a store takes none such",
					  setting.source)
			       : 0;
	if (!setting.value)
		setting = kvi_setting_of_variable(row, STORE_PREFIX);
	if (!setting.value && is_among(of_the_host, row->doc.name))
		setting = kvi_setting_find(row, NULL);
	return setting.value ? kvi_option_store(row, setting.value, setting.source, options) : 0;
}

int kvi_options_load_store(struct options *options, const char *const *given)
{
	const struct option_row *row;
	int status = kvi_option_check_names(given);

	kvi_options_default(options);
	options->store = true;
	options->workers = options->servers = 1;
	options->observer = true;
	for (size_t i = 0; !status && (row = kvi_option_row(i)); i++)
		status = load_row(row, given, options);
	if (!status)
		kvi_options_prefer_given_token(options, given);
	if (!options->token_file[0])
		kvi_text_copy(options->token_file, sizeof(options->token_file), STORE_TOKEN_FILE);
	return status;
}

int kvi_options_load_client(struct options *options, const char *address, const char *const *given)
{
	const struct option_row *patience =
		kvi_option_find("start_timeout", strlen("start_timeout"));
	const char *source = address ? "the store's address" : STORE_VARIABLE;
	int status = kvi_options_load_store(options, given);
	char text[HOST_MAX + 16];

	if (status)
		return status;
	/* A store is meant to be there already. */
	if (!kvi_setting_given(patience, given).value &&
	    !kvi_setting_of_variable(patience, STORE_PREFIX).value)
		options->start_timeout = 30 * SECOND;
	if (!address && !(address = kvi_variable(STORE_VARIABLE)))
		return kvi_fail(-EINVAL,
				"the store's address is missing: give it, or set " STORE_VARIABLE
				" to the HOST:PORT that kvlane store prints");
	if (!kvi_text_trim(text, sizeof(text), address) ||
	    !kvi_parse_host_port(text, &options->scheduler) || !options->scheduler.port)
		return kvi_fail(-EINVAL, "%s is \"%s\", but must be HOST:PORT or [ADDRESS]:PORT",
				source, kvi_value_text(address).text);
	return 0;
}
