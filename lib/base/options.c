/* Finds each option's value among its sources, and checks that together they describe a job. */
#include <unistd.h>

#include "base/log.h"
#include "base/option_sources.h"

enum { ROLE_JOINT = KVL_ROLE_SCHEDULER + 1 }; /* the last keyword of the option */

/* Kubernetes injects variables named after services, so an unknown one can't be an error. */
static void warn_of_unknown_variables(const struct options *options)
{
	struct logger logger = {options->log, "options"};

	for (char **entry = environ; entry && *entry; entry++) {
		size_t length = strcspn(*entry, "=");

		if (strncmp(*entry, OPTION_PREFIX, strlen(OPTION_PREFIX)) != 0)
			continue;
		if (strspn(*entry, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_") != length ||
		    !kvi_option_find(*entry + strlen(OPTION_PREFIX),
				     length - strlen(OPTION_PREFIX)))
			kvi_log(&logger, LOG_WARN, "ignoring %.*s, which is not an option",
				(int)length, *entry);
	}
}

/* Any setting that makes this process part of a job; value is NULL if there is none. */
static struct setting job_setting(const char *const *given)
{
	static const char *const names[] = {"role",    "scheduler", "workers",
					    "servers", "rank",      "rendezvous"};
	const char *dmlc = kvi_dmlc_job_variable();
	struct setting setting = {0};

	for (size_t i = 0; i < ARRAY_SIZE(names) && !setting.value; i++)
		setting = kvi_setting_of(names[i], given);
	if (!setting.value && dmlc) {
		setting.value = kvi_variable(dmlc);
		kvi_text_copy(setting.source, sizeof(setting.source), dmlc);
	}
	return setting;
}

static const char *missing_setting(const struct options *options, const char *const *given)
{
	bool ps_lite_style = strncmp(kvi_setting_of("workers", given).source, "DMLC_", 5) == 0;

	if (!has_meeting_place(options))
		return "the scheduler's address is missing: set scheduler, KVLANE_SCHEDULER or "
		       "DMLC_PS_ROOT_URI";
	if (!options->scheduler.port && !options->rendezvous[0])
		return "the scheduler's port is missing: give scheduler as HOST:PORT or "
		       "[ADDRESS]:PORT, or set DMLC_PS_ROOT_PORT";
	if (!options->workers)
		return "the number of workers is missing: set workers, KVLANE_WORKERS or "
		       "DMLC_NUM_WORKER";
	if (!options->origin && !kvi_setting_of("servers", given).value &&
	    (ps_lite_style || options->role != KVL_ROLE_WORKER))
		return "the number of servers is missing: set servers, KVLANE_SERVERS or "
		       "DMLC_NUM_SERVER (0 runs them inside the workers)";
	return NULL;
}

static int check_job(struct options *options, const char *const *given)
{
	struct setting cause = job_setting(given);

	if (options->alone || (!cause.value && !options->origin)) {
		options->alone = true;
		options->workers = 1;
		options->rank = 0;
		return 0;
	}

	const char *missing = options->local_job[0] ? NULL : missing_setting(options, given);
	int count = options->role != KVL_ROLE_WORKER ? options->servers
		    : options->max_workers           ? options->max_workers
						     : options->workers;

	if (missing)
		return kvi_fail(-EINVAL, "%s is set, but %s", cause.source, missing);
	if (options->max_workers && options->max_workers < options->workers)
		return kvi_fail(-EINVAL, "%s is %d, but the job starts with %d workers",
				kvi_setting_of("max_workers", given).source, options->max_workers,
				options->workers);
	if (options->role == KVL_ROLE_SCHEDULER)
		return 0;
	if (!count)
		return kvi_fail(-EINVAL, "this process is a server, but %s is 0",
				kvi_setting_of("servers", given).source);
	if (options->rank >= count)
		return kvi_fail(-EINVAL, "%s is %d, but the ranks of %d %ss end at %d",
				kvi_setting_of("rank", given).source, options->rank, count,
				kvi_role_name(options->role), count - 1);
	if (options->rendezvous[0] && !options->servers && options->rank < 0 &&
	    options->rank_wish < 0)
		return kvi_fail(-EINVAL,
				"with rendezvous and no servers, every worker needs a rank: "
				"rank 0 writes the file");
	return 0;
}

/* A job that is spelt out, or is in ps-lite's style, owes nothing to what it was started by. */
static int load_other_systems(struct options *options, const char *const *given)
{
	bool spelt_out =
		kvi_dmlc_job_variable() || (options->workers && has_meeting_place(options));
	int status = kvi_tensorflow_load(options, given, !spelt_out);

	if (status || spelt_out || options->origin || options->role != KVL_ROLE_WORKER)
		return status;
	return kvi_launcher_load(options);
}

int kvi_options_load(struct options *options, const char *const *given)
{
	const struct option_row *row;
	int status = kvi_option_check_names(given);

	kvi_options_default(options);
	for (size_t i = 0; !status && (row = kvi_option_row(i)); i++) {
		struct setting setting = kvi_setting_find(row, given);

		if (setting.value)
			status = kvi_option_store(row, setting.value, setting.source, options);
	}
	if ((int)options->role == ROLE_JOINT) {
		options->role = KVL_ROLE_WORKER;
		options->also_server = options->servers;
	}
	if (!status)
		status = kvi_dmlc_load(options, given);
	if (!status)
		status = load_other_systems(options, given);
	if (status)
		return status;

	kvi_options_prefer_given_token(options, given);
	options->peer_timeout_given = kvi_setting_of("peer_timeout", given).value;
	if (!kvi_setting_of("stall_warning", given).value && options->peer_timeout)
		options->stall_warning = min_u64(options->stall_warning, options->peer_timeout);
	warn_of_unknown_variables(options);
	return check_job(options, given);
}
