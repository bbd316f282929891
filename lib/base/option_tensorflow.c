/*
 * TensorFlow's description of a cluster. Its ps tasks are the servers, and its chief and then its
 * workers are the workers. It has no task for the scheduler, so the first ps runs that, or with
 * no ps the first worker, at its own address.
 */
#include <jansson.h>
#include <stdio.h>
#include <strings.h>

#include "base/option_sources.h"

static const char *const job_names[TF_JOB_COUNT] = {"",      "ps",     "worker",
						    "chief", "master", "evaluator"};

struct cluster {
	struct host_list jobs[TF_JOB_COUNT];
	enum tf_job job;
	int index; /* -1 if not given */
	const char *origin;
};

static bool is_word(const char *text, const char *word)
{
	return strcasecmp(kvi_value_text(text).text, word) == 0;
}

/* In any letter case. NULL if it is absent or null. */
static int find_field(json_t *object, const char *name, json_t **found)
{
	const char *key;
	json_t *value;
	int matches = 0;

	*found = NULL;
	json_object_foreach(object, key, value)
	{
		if (is_word(key, name) && !matches++ && !json_is_null(value))
			*found = value;
	}
	return matches > 1 ? kvi_fail(-EINVAL, "TF_CONFIG has \"%s\" twice", name) : 0;
}

static int find_object(json_t *config, const char *name, json_t **found)
{
	int status = find_field(config, name, found);

	if (!status && *found && !json_is_object(*found))
		return kvi_fail(-EINVAL, "TF_CONFIG's \"%s\" must be an object, in braces", name);
	return status;
}

static int read_tasks(json_t *tasks, const char *name, struct host_list *list)
{
	char source[64];
	size_t index;
	json_t *task;

	snprintf(source, sizeof(source), "TF_CONFIG's \"%s\"", name);
	if (tasks && !json_is_array(tasks))
		return kvi_fail(-EINVAL, "%s must be a list, such as [\"host:2222\"]", source);
	json_array_foreach(tasks, index, task)
	{
		int status = kvi_parse_hosts(json_is_string(task) ? json_string_value(task) : "",
					     source, list);

		if (status)
			return status;
		if ((size_t)list->count != index + 1)
			return kvi_fail(-EINVAL, "%s must have one \"HOST:PORT\" for task %zu",
					source, index);
	}
	return 0;
}

static int read_jobs(json_t *jobs, struct cluster *cluster)
{
	const char *key;
	json_t *tasks;
	int status = 0;

	/* To pass over a misspelt name would be to train with fewer workers than were meant. */
	json_object_foreach(jobs, key, tasks)
	{
		enum tf_job job = TF_PS;

		while (job < TF_JOB_COUNT && !is_word(key, job_names[job]))
			job++;
		if (job == TF_JOB_COUNT)
			return kvi_fail(-EINVAL,
					"TF_CONFIG's cluster has \"%s\", but its jobs must be ps, "
					"worker, chief, master or evaluator",
					kvi_value_text(key).text);
	}
	for (enum tf_job job = TF_PS; !status && job < TF_JOB_COUNT; job++) {
		status = find_field(jobs, job_names[job], &tasks);
		if (!status)
			status = read_tasks(tasks, job_names[job], &cluster->jobs[job]);
	}
	return status;
}

/* As the value of the option that means the same. */
static int read_task_field(json_t *task, const char *name, const char *option, struct options *into)
{
	char source[64];
	json_t *field;
	int status = find_field(task, name, &field);

	if (status || !field)
		return status;

	char text[32] = "";
	bool is_string = json_is_string(field);

	if (!is_string &&
	    json_dumpb(field, text, sizeof(text) - 1, JSON_ENCODE_ANY) >= sizeof(text))
		kvi_text_copy(text, sizeof(text), "...");
	snprintf(source, sizeof(source), "TF_CONFIG's task %s", name);
	return kvi_option_store(kvi_option_find(option, strlen(option)),
				is_string ? json_string_value(field) : text, source, into);
}

static int read_config(json_t *config, struct cluster *cluster)
{
	struct options parsed = {.task_index = -1};
	json_t *jobs, *task = NULL;
	int status = find_object(config, "cluster", &jobs);

	if (!status)
		status = find_object(config, "task", &task);
	if (!status)
		status = read_jobs(jobs, cluster);
	if (!status)
		status = read_task_field(task, "type", "job_name", &parsed);
	if (!status)
		status = read_task_field(task, "index", "task_index", &parsed);
	cluster->job = parsed.job_name;
	cluster->index = parsed.task_index;
	/* TensorFlow takes {} for no cluster, but other fields alone are more likely misspelt. */
	if (json_object_size(jobs) || json_object_size(task) ||
	    (!jobs && !task && json_object_size(config)))
		cluster->origin = "TF_CONFIG";
	return status;
}

static int parse_config(const char *text, struct cluster *cluster)
{
	json_error_t error;

	if (strncmp(text, "\xef\xbb\xbf", 3) == 0)
		text += 3;

	json_t *config = json_loads(text, JSON_REJECT_DUPLICATES, &error);
	int status;

	if (!config) {
		kvi_text_sanitize(error.text, sizeof(error.text));
		return kvi_fail(-EINVAL, "TF_CONFIG is not valid JSON at line %d, column %d: %s%s",
				error.line, error.column, error.text,
				strchr(text, '\'') || !strchr(text, '"')
					? "; JSON has double quotes around each name, and none "
					  "around the whole"
					: "");
	}
	status = json_is_object(config)
			 ? read_config(config, cluster)
			 : kvi_fail(-EINVAL, "TF_CONFIG must be an object, in braces");
	json_decref(config);
	return status;
}

static void override_with_options(const struct options *options, struct cluster *cluster)
{
	if (options->task_index >= 0) {
		cluster->index = options->task_index;
		cluster->origin = cluster->origin ? cluster->origin : "task_index";
	}
	if (options->job_name) {
		cluster->job = options->job_name;
		cluster->origin = cluster->origin ? cluster->origin : "job_name";
	}
	if (options->ps_hosts.count) {
		cluster->jobs[TF_PS] = options->ps_hosts;
		cluster->origin = "ps_hosts";
	}
	if (options->worker_hosts.count) {
		cluster->jobs[TF_WORKER] = options->worker_hosts;
		cluster->origin = "worker_hosts";
	}
}

static int count_chiefs(const struct cluster *cluster)
{
	return cluster->jobs[TF_CHIEF].count + cluster->jobs[TF_MASTER].count;
}

static int check_cluster(const struct cluster *cluster)
{
	int workers = count_chiefs(cluster) + cluster->jobs[TF_WORKER].count;
	int count = cluster->jobs[cluster->job].count;
	const char *name = job_names[cluster->job];

	if (count_chiefs(cluster) > 1)
		return kvi_fail(
			-EINVAL,
			"TF_CONFIG has %d tasks as chief or master, but only one can be worker 0",
			count_chiefs(cluster));
	if (!workers)
		return kvi_fail(-EINVAL,
				"%s is set, but the workers are missing: set worker_hosts, or "
				"\"worker\" in TF_CONFIG's \"cluster\"",
				cluster->origin);
	if (workers > MAX_WORKERS || cluster->jobs[TF_PS].count > MAX_SERVERS)
		return kvi_fail(-EINVAL, "%s has more than %d workers or %d ps tasks",
				cluster->origin, MAX_WORKERS, MAX_SERVERS);
	if (!cluster->job)
		return kvi_fail(-EINVAL,
				"%s is set, but the kind of this task is missing: set job_name, or "
				"\"type\" in TF_CONFIG's \"task\"",
				cluster->origin);
	if (cluster->index < 0 && count > 1)
		return kvi_fail(-EINVAL,
				"%s is set, but which of the %d %s tasks this is, is missing: set "
				"task_index, or \"index\" in TF_CONFIG's \"task\"",
				cluster->origin, count, name);
	if (!count || cluster->index >= count)
		return kvi_fail(-EINVAL,
				"this is %s %d by job_name and task_index or by TF_CONFIG, but the "
				"cluster has %d %s task%s, counted from 0",
				name, cluster->index < 0 ? 0 : cluster->index, count, name,
				count == 1 ? "" : "s");
	return 0;
}

/* A setting may repeat what the cluster implies. If it differs, nobody can tell which is meant. */
static int adopt(const char *name, int implied, int *value, const struct cluster *cluster,
		 const char *const *given)
{
	struct setting setting = kvi_setting_of(name, given);

	if (setting.value && *value != implied)
		return kvi_fail(-EINVAL,
				"%s is %s, which doesn't fit %s %d of the cluster in %s: drop one "
				"of the two",
				setting.source, kvi_value_text(setting.value).text,
				job_names[cluster->job], cluster->index, cluster->origin);
	*value = implied;
	return 0;
}

static int join_cluster(const struct cluster *cluster, struct options *options,
			const char *const *given)
{
	static const enum tf_job may_schedule[] = {TF_PS, TF_CHIEF, TF_MASTER, TF_WORKER};
	int chiefs = count_chiefs(cluster);
	int role = (int)options->role;
	int status = adopt("role", cluster->job == TF_PS ? KVL_ROLE_SERVER : KVL_ROLE_WORKER, &role,
			   cluster, given);

	if (!status)
		status = adopt("workers", chiefs + cluster->jobs[TF_WORKER].count,
			       &options->workers, cluster, given);
	if (!status)
		status = adopt("servers", cluster->jobs[TF_PS].count, &options->servers, cluster,
			       given);
	if (!status)
		status = adopt("rank", cluster->index + (cluster->job == TF_WORKER ? chiefs : 0),
			       &options->rank, cluster, given);
	for (size_t i = 0; i < ARRAY_SIZE(may_schedule) && !has_meeting_place(options); i++)
		options->scheduler = cluster->jobs[may_schedule[i]].first;
	options->role = role;
	options->server_schedules = options->servers > 0;
	return status;
}

int kvi_tensorflow_load(struct options *options, const char *const *given, bool read_tf_config)
{
	struct cluster cluster = {.index = -1};
	const char *config = read_tf_config ? kvi_variable("TF_CONFIG") : NULL;
	int status = config ? parse_config(config, &cluster) : 0;

	override_with_options(options, &cluster);
	if (status || !cluster.origin)
		return status;
	options->origin = cluster.origin;
	if (options->role == KVL_ROLE_SCHEDULER)
		return kvi_fail(-EINVAL,
				"the cluster in %s needs no scheduler process: its first ps, or "
				"with none its first worker, runs the scheduler",
				cluster.origin);
	if (!cluster.job && kvi_setting_of("role", given).value)
		cluster.job = options->role == KVL_ROLE_SERVER ? TF_PS : TF_WORKER;
	/* As in TensorFlow, nobody waits for an evaluator: it reads the others' checkpoints. */
	if (cluster.job == TF_EVALUATOR && options->role == KVL_ROLE_WORKER) {
		options->alone = true;
		options->servers = 0;
		options->scheduler = (struct host_port){0};
		options->rendezvous[0] = '\0';
		return 0;
	}
	status = check_cluster(&cluster);
	cluster.index = cluster.index < 0 ? 0 : cluster.index;
	return status ? status : join_cluster(&cluster, options, given);
}
