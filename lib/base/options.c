/* Finds each option's value among its sources, and checks that together they describe a job. */
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/option_table.h"
#include "base/text.h"

#define PREFIX "KVLANE_"

struct setting {
	const char *value; /* NULL if no source has one */
	char source[64];
};

/* An empty variable counts as unset, as it does for a shell. */
static const char *variable(const char *name)
{
	const char *value = getenv(name);

	return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

static struct setting find_setting(const struct option_row *row, const char *const *given)
{
	struct setting setting = {0};

	for (; given && *given; given++) {
		size_t length = strcspn(*given, "=");

		if (kvi_option_find(*given, length) == row)
			setting.value = *given + length + 1;
	}
	snprintf(setting.source, sizeof(setting.source), "%s%s", setting.value ? "option " : PREFIX,
		 row->doc.name);
	if (setting.value)
		return setting;

	for (char *letter = setting.source; *letter; letter++)
		if (*letter >= 'a' && *letter <= 'z')
			*letter -= 'a' - 'A';
	setting.value = variable(setting.source);
	if (!setting.value && row->dmlc) {
		setting.value = variable(row->dmlc);
		kvi_text_copy(setting.source, sizeof(setting.source), row->dmlc);
	}
	return setting;
}

static struct setting setting_of(const char *name, const char *const *given)
{
	return find_setting(kvi_option_find(name, strlen(name)), given);
}

static int check_names(const char *const *given)
{
	for (; given && *given; given++) {
		size_t length = strcspn(*given, "=");
		int shown = (int)min_u64(length, 64);

		if (!(*given)[length])
			return kvi_fail(-EINVAL, "option \"%.*s\" must have the form name=value",
					shown, *given);
		if (!kvi_option_find(*given, length))
			return kvi_fail(-EINVAL, "\"%.*s\" is not an option: see kvlane run --help",
					shown, *given);
	}
	return 0;
}

static bool is_given(const char *name, const char *const *given)
{
	return strncmp(setting_of(name, given).source, "option ", 7) == 0;
}

/* Leaves `value` as it is if the variable is unset. */
static int number_variable(const char *name, long low, long high, int *value)
{
	const struct option_row row = {.type = OPTION_INT,
				       .low = low,
				       .high = high,
				       .offset = offsetof(struct options, rank)};
	struct options scratch = {.rank = *value};
	const char *text = variable(name);
	int status = text ? kvi_option_store(&row, text, name, &scratch) : 0;

	*value = scratch.rank;
	return status;
}

static bool variable_is(const char *name, const char *word)
{
	const char *value = variable(name);
	char text[32];

	return value && kvi_text_trim(text, sizeof(text), value) && strcasecmp(text, word) == 0;
}

/* The variables of ps-lite that aren't simply another name for an option. */
static int load_ps_lite_variables(struct options *options, const char *const *given)
{
	const char *id = options->role == KVL_ROLE_SERVER ? "DMLC_SERVER_ID" : "DMLC_WORKER_ID";
	int port = options->scheduler.port;
	int status = 0;

	if (!setting_of("transport", given).value &&
	    (variable_is("DMLC_PS_VAN_TYPE", "ibverbs") || variable_is("DMLC_ENABLE_RDMA", "1") ||
	     variable_is("DMLC_ENABLE_RDMA", "ibverbs")))
		options->transport = TRANSPORT_RDMA;
	if (!setting_of("log", given).value && variable("PS_VERBOSE") &&
	    !variable_is("PS_VERBOSE", "0"))
		options->log = variable_is("PS_VERBOSE", "1") ? LOG_INFO : LOG_DEBUG;

	if (!port || strcmp(setting_of("scheduler", given).source, "DMLC_PS_ROOT_URI") == 0)
		status = number_variable("DMLC_PS_ROOT_PORT", 1, UINT16_MAX, &port);
	options->scheduler.port = (uint16_t)port;

	if (status || options->rank >= 0 || options->role == KVL_ROLE_SCHEDULER)
		return status;
	return number_variable(variable(id) ? id : "DMLC_TASK_ID", 0, INT_MAX, &options->rank_wish);
}

/* Kubernetes injects variables named after services, so an unknown one can't be an error. */
static void warn_of_unknown_variables(const struct options *options)
{
	struct logger logger = {options->log, "options"};

	for (char **entry = environ; entry && *entry; entry++) {
		size_t length = strcspn(*entry, "=");

		if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
			continue;
		if (strspn(*entry, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_") != length ||
		    !kvi_option_find(*entry + strlen(PREFIX), length - strlen(PREFIX)))
			kvi_log(&logger, LOG_WARN, "ignoring %.*s, which is not an option",
				(int)length, *entry);
	}
}

/* Any setting that makes this process part of a job; value is NULL if there is none. */
static struct setting job_setting(const char *const *given)
{
	static const char *const names[] = {"role",    "scheduler", "workers",
					    "servers", "rank",      "rendezvous"};
	static const char *const others[] = {"DMLC_PS_ROOT_PORT", "DMLC_WORKER_ID",
					     "DMLC_SERVER_ID"};
	struct setting setting = {0};

	for (size_t i = 0; i < ARRAY_SIZE(names) && !setting.value; i++)
		setting = setting_of(names[i], given);
	for (size_t i = 0; i < ARRAY_SIZE(others) && !setting.value; i++) {
		setting.value = variable(others[i]);
		kvi_text_copy(setting.source, sizeof(setting.source), others[i]);
	}
	return setting;
}

static const char *missing_setting(const struct options *options, const char *const *given)
{
	bool ps_lite_style = strncmp(setting_of("workers", given).source, "DMLC_", 5) == 0;

	if (!options->scheduler.host[0] && !options->rendezvous[0])
		return "the scheduler's address is missing: set scheduler, KVLANE_SCHEDULER or "
		       "DMLC_PS_ROOT_URI";
	if (!options->scheduler.port && !options->rendezvous[0])
		return "the scheduler's port is missing: give scheduler as HOST:PORT or "
		       "[ADDRESS]:PORT, or set DMLC_PS_ROOT_PORT";
	if (!options->workers)
		return "the number of workers is missing: set workers, KVLANE_WORKERS or "
		       "DMLC_NUM_WORKER";
	if (!setting_of("servers", given).value &&
	    (ps_lite_style || options->role != KVL_ROLE_WORKER))
		return "the number of servers is missing: set servers, KVLANE_SERVERS or "
		       "DMLC_NUM_SERVER (0 runs them inside the workers)";
	return NULL;
}

/* The variable by which a launcher says that it started other ranks too, or NULL. */
static const char *sign_of_other_ranks(void)
{
	static const char *const sizes[] = {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
					    "SLURM_STEP_NUM_TASKS"};

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		const char *value = variable(sizes[i]);
		char text[32];
		int size;

		if (value && kvi_text_trim(text, sizeof(text), value) &&
		    kvi_parse_int(text, 2, INT_MAX, &size))
			return sizes[i];
	}
	return variable("TF_CONFIG") ? "TF_CONFIG" : NULL;
}

static int check_job(struct options *options, const char *const *given)
{
	struct setting cause = job_setting(given);

	if (!cause.value) {
		const char *sign = sign_of_other_ranks();

		if (sign)
			return kvi_fail(
				-EINVAL,
				"%s says that this process is one of several, but no setting "
				"describes their job: set KVLANE_SCHEDULER=HOST:PORT and "
				"KVLANE_WORKERS, or unset %s to run alone",
				sign, sign);
		options->alone = true;
		options->workers = 1;
		options->rank = 0;
		return 0;
	}

	const char *missing = missing_setting(options, given);
	int count = options->role == KVL_ROLE_WORKER ? options->workers : options->servers;

	if (missing)
		return kvi_fail(-EINVAL, "%s is set, but %s", cause.source, missing);
	if (options->role == KVL_ROLE_SCHEDULER)
		return 0;
	if (!count)
		return kvi_fail(-EINVAL, "this process is a server, but %s is 0",
				setting_of("servers", given).source);
	if (options->rank >= count)
		return kvi_fail(-EINVAL, "%s is %d, but the ranks of %d %ss end at %d",
				setting_of("rank", given).source, options->rank, count,
				kvi_role_name(options->role), count - 1);
	if (options->rendezvous[0] && !options->servers && options->rank < 0 &&
	    options->rank_wish < 0)
		return kvi_fail(-EINVAL,
				"with rendezvous and no servers, every worker needs a rank: "
				"rank 0 writes the file");
	return 0;
}

int kvi_options_load(struct options *options, const char *const *given)
{
	const struct option_row *row;
	int status = check_names(given);

	*options = (struct options){
		.role = KVL_ROLE_WORKER,
		.rank = -1,
		.rank_wish = -1,
		.traffic_class = -1,
		.ack_timeout = 18,
		.auth = true,
		.start_timeout = 300 * SECOND,
		.peer_timeout = 60 * SECOND,
		.stall_warning = 10 * SECOND,
		.pool_bytes = 16 * MiB,
		.spin_us = -1,
		.log = LOG_WARN,
	};
	for (size_t i = 0; !status && (row = kvi_option_row(i)); i++) {
		struct setting setting = find_setting(row, given);

		if (setting.value)
			status = kvi_option_store(row, setting.value, setting.source, options);
	}
	if (!status)
		status = load_ps_lite_variables(options, given);
	if (status)
		return status;

	/* They are two ways to say one thing, so a variable doesn't outrank an option. */
	if (is_given("token_file", given) && !is_given("token", given))
		memset(options->token, 0, sizeof(options->token));
	options->peer_timeout_given = setting_of("peer_timeout", given).value;
	if (!setting_of("stall_warning", given).value && options->peer_timeout)
		options->stall_warning = min_u64(options->stall_warning, options->peer_timeout);
	warn_of_unknown_variables(options);
	return check_job(options, given);
}
