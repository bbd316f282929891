/* The jobs that launchers' variables and TensorFlow's clusters describe. */
#include "../unit/unit.h"

#include "../unit/environment.h"
#include "base/text.h"

#define TORCHRUN "WORLD_SIZE=4", "RANK=3", "MASTER_ADDR=head", "MASTER_PORT=29500"
#define MPIRUN "OMPI_COMM_WORLD_SIZE=5", "OMPI_COMM_WORLD_RANK=4"
#define HYDRA "PMI_SIZE=6", "PMI_RANK=5"
#define SRUN "SLURM_STEP_NUM_TASKS=7", "SLURM_PROCID=6", "SLURM_JOB_ID=12", "SLURM_STEP_ID=1"
#define DMLC                                                                                       \
	"DMLC_PS_ROOT_URI=head", "DMLC_PS_ROOT_PORT=9000", "DMLC_NUM_WORKER=4", "DMLC_NUM_SERVER=2"
#define HOSTS "ps_hosts=p0:1,p1:2", "worker_hosts=w0:3,w1:4,w2:5"
#define CLUSTER "'cluster': {'ps': ['p0:1', 'p1:2'], 'chief': ['c:3'], 'worker': ['w0:4', 'w1:5']}"

enum { MAX_VARIABLES = 12 };

static struct options options;

static int load(const char *const *variables, const char *const *given)
{
	return load_with_only(variables, given, &options);
}

/* Single quotes stand for double ones. It lasts until the next call. */
static const char *tf_config(const char *json)
{
	static char variable[512];

	snprintf(variable, sizeof(variable), "TF_CONFIG=%s", json);
	for (char *quote = variable; (quote = strchr(quote, '\''));)
		*quote = '"';
	return variable;
}

static int load_tf(const char *json)
{
	return load(STRINGS(tf_config(json)), NULL);
}

static void assert_job(int status, const char *expected)
{
	char text[512];

	if (status)
		fail_msg("%s", kvl_error());
	snprintf(text, sizeof(text), "%s %d of %d+%d", kvi_role_name(options.role), options.rank,
		 options.workers, options.servers);
	if (options.scheduler.host[0])
		kvi_text_append(text, sizeof(text), " at %s:%u", options.scheduler.host,
				options.scheduler.port);
	kvi_text_append(text, sizeof(text), "%s%s", options.alone ? " alone" : "",
			options.local_job[0] ? " here" : "");
	assert_string_equal(text, expected);
}

TEST(the_innermost_launcher_gives_the_rank)
{
	const char *const *all = STRINGS("LOCAL_WORLD_SIZE=4", TORCHRUN, MPIRUN, HYDRA, SRUN);

	assert_job(load(all, NULL), "worker 3 of 4+0 here");
	assert_job(load(all + 5, NULL), "worker 4 of 5+0 here");
	assert_job(load(all + 7, NULL), "worker 5 of 6+0 here");
	assert_job(load(all + 9, NULL), "worker 6 of 7+0 here");
	assert_job(load(STRINGS("WORLD_SIZE=1", "RANK=0", SRUN), NULL), "worker 0 of 1+0 alone");
	assert_job(load(STRINGS("WORLD_SIZE=7", SRUN), NULL), "worker 6 of 7+0 here");
}

TEST(a_batch_script_or_an_interactive_shell_is_one_process)
{
	const char *const *shell =
		STRINGS("SLURM_STEP_NUM_TASKS=1", "SLURM_PROCID=0", "SLURM_PTY_PORT=4000");

	assert_job(load(STRINGS("SLURM_NTASKS=4", "SLURM_PROCID=0", "SLURM_JOB_ID=1"), NULL),
		   "worker 0 of 1+0 alone");
	assert_job(load(shell, NULL), "worker 0 of 1+0 alone");
	assert_refused(load(shell, STRINGS("scheduler=head:1")), -EINVAL, "workers is missing");
}

TEST(rank_0_of_several_hosts_is_found_where_the_variables_say)
{
	assert_job(load(STRINGS(TORCHRUN, "LOCAL_WORLD_SIZE=2"), NULL),
		   "worker 3 of 4+0 at head:22500");
	assert_job(load(STRINGS(TORCHRUN), NULL), "worker 3 of 4+0 at head:22500");
	assert_job(load(STRINGS("MASTER_ADDR=LocalHost", TORCHRUN), NULL), "worker 3 of 4+0 here");
	assert_job(load(STRINGS(TORCHRUN), STRINGS("scheduler=other:9")),
		   "worker 3 of 4+0 at other:9");
	assert_job(load(STRINGS(SRUN, "SLURM_STEP_NUM_NODES=4",
				"SLURM_STEP_NODELIST=rack[2-3]-n[07,09],login"),
			NULL),
		   "worker 6 of 7+0 at rack2-n07:20193");
	assert_job(load(STRINGS(SRUN, "PMI_SIZE=7", "PMI_RANK=6", "SLURM_STEP_NUM_NODES=2",
				"SLURM_STEP_NODELIST=a,b[1-2]"),
			NULL),
		   "worker 6 of 7+0 at a:20193");
	assert_refused(
		load(STRINGS(SRUN, "SLURM_STEP_NUM_NODES=2", "SLURM_STEP_NODELIST=n[1-"), NULL),
		-EINVAL, "SLURM_STEP_NODELIST", "\"n[1-\"");
	assert_refused(load(STRINGS(HYDRA, "MPI_LOCALNRANKS=3"), NULL), -EINVAL, "PMI_SIZE",
		       "KVLANE_RENDEZVOUS", "KVLANE_SCHEDULER");
	assert_job(load(STRINGS(HYDRA, "MPI_LOCALNRANKS=3"), STRINGS("rendezvous=file")),
		   "worker 5 of 6+0");
}

TEST(a_job_that_is_spelt_out_ignores_all_else)
{
	const char *const *noise =
		STRINGS(DMLC, "WORLD_SIZE=x", "RANK=y", MPIRUN, SRUN, "TF_CONFIG={");

	assert_job(load(noise, NULL), "worker -1 of 4+2 at head:9000");
	assert_int_equal(options.rank_wish, -1);
	assert_job(load(noise + 4, STRINGS("workers=5", "scheduler=head:1")),
		   "worker -1 of 5+0 at head:1");
}

TEST(a_launcher_never_completes_another_job)
{
	assert_refused(load(STRINGS("DMLC_PS_ROOT_URI=head", "DMLC_PS_ROOT_PORT=1", SRUN), NULL),
		       -EINVAL, "DMLC_NUM_WORKER");
	assert_refused(load(STRINGS(SRUN), STRINGS("workers=2")), -EINVAL, "address is missing");
	assert_refused(load(STRINGS(SRUN), STRINGS("servers=2")), -EINVAL, "address is missing");
	assert_refused(load(STRINGS(SRUN), STRINGS("role=server", "scheduler=head:1", "servers=1")),
		       -EINVAL, "workers is missing");
	assert_job(load(STRINGS(SRUN), STRINGS("workers=7", "rank=2")), "worker 2 of 7+0 here");
}

/* Each variable is spoilt in turn. The first `required` of them must not be dropped either. */
static void try_spoiling(const char *const *clean, size_t required, const char *job)
{
	assert_job(load(clean, NULL), job);
	for (size_t i = 0; clean[i]; i++) {
		const char *variables[MAX_VARIABLES] = {0};
		char name[64] = "", spoilt[128];

		for (size_t j = 0; clean[j]; j++)
			variables[j] = j == i ? spoilt : clean[j];
		memcpy(name, clean[i], strcspn(clean[i], "="));

		const char *value = clean[i] + strlen(name) + 1;

		snprintf(spoilt, sizeof(spoilt), "%s= %s \r", name, value);
		assert_job(load(variables, NULL), job);
		for (const char *const *junk = STRINGS("?!", " x", "\x1b[0m"); *junk; junk++) {
			snprintf(spoilt, sizeof(spoilt), "%s=%s%s", name, value, *junk);
			assert_refused(load(variables, NULL), -EINVAL, name, "must be");
			assert_null(strchr(kvl_error(), '\x1b'));
		}
		snprintf(spoilt, sizeof(spoilt), "%s=", name);
		if (i < required)
			assert_refused(load(variables, NULL), -EINVAL, name, "is missing");
	}
}

TEST(each_variable_that_is_garbled_or_dropped_is_named)
{
	try_spoiling(STRINGS(DMLC, "DMLC_ROLE=Joint", "DMLC_WORKER_ID=1", "DMLC_USE_KUBERNETES=1"),
		     4, "worker -1 of 4+2 at head:9000");
	try_spoiling(STRINGS("KVLANE_SCHEDULER=head:1", "KVLANE_WORKERS=2", "KVLANE_SERVERS=1",
			     "KVLANE_ROLE=SERVER", "KVLANE_RANK=0"),
		     3, "server 0 of 2+1 at head:1");
	try_spoiling(STRINGS("RANK=3", "WORLD_SIZE=4", "MASTER_ADDR=head", "MASTER_PORT=29500",
			     "LOCAL_WORLD_SIZE=2"),
		     4, "worker 3 of 4+0 at head:22500");
	try_spoiling(STRINGS(MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE=5"), 2, "worker 4 of 5+0 here");
	try_spoiling(STRINGS(HYDRA, "MPI_LOCALNRANKS=6"), 2, "worker 5 of 6+0 here");
	try_spoiling(STRINGS("SLURM_STEP_NODELIST=n[1-2]", SRUN, "SLURM_STEP_NUM_NODES=2"), 3,
		     "worker 6 of 7+0 at n1:20193");
	assert_refused(load(STRINGS("WORLD_SIZE=2", "RANK=2"), NULL), -EINVAL, "RANK", "0 to 1");
}

TEST(tf_config_numbers_the_chief_first)
{
	assert_job(load_tf("{" CLUSTER ", 'task': {'type': 'chief'}}"), "worker 0 of 3+2 at p0:1");
	assert_job(load_tf("{" CLUSTER ", 'task': {'type': 'worker', 'index': 1}}"),
		   "worker 2 of 3+2 at p0:1");
	assert_job(load_tf("{" CLUSTER
			   ", 'task': {'type': 'ps', 'index': 1}, 'environment': 'cloud'}"),
		   "server 1 of 3+2 at p0:1");
	assert_job(load_tf("{" CLUSTER ", 'task': {'type': 'evaluator', 'index': 0}}"),
		   "worker 0 of 1+0 alone");
	assert_job(load_tf("{'cluster': {'worker': ['w:1'], 'master': ['[::1]:2']}, 'task': "
			   "{'type': 'worker'}}"),
		   "worker 1 of 2+0 at ::1:2");
	assert_job(load_tf("{}"), "worker 0 of 1+0 alone");
	assert_job(load(STRINGS("TF_CONFIG={}", SRUN), NULL), "worker 6 of 7+0 here");
}

TEST(tf_config_reads_the_same_as_people_type_it)
{
	assert_job(load_tf("\xef\xbb\xbf {\r\n 'Cluster': {'PS ': [' p0:1\\r'], 'chief': null,\r\n "
			   "'Worker': ['w0:2', 'w1:3']},\r\n"
			   " 'TASK': {'Type': ' Worker', 'index': '1 '}}\r\n"),
		   "worker 1 of 2+1 at p0:1");
}

TEST(a_tf_config_that_is_wrong_or_ambiguous_names_the_cause)
{
	static const char *const cases[][2] = {
		{"{" CLUSTER ",\r\n}", "line 2"},
		{"{cluster: {}}", "double quotes"},
		{"[]", "must be an object"},
		{"{'cluster': []}", "\"cluster\" must be an object"},
		{"{'clutser': {'worker': ['w:1']}}", "workers are missing"},
		{"{'task': {'type': 'worker', 'index': 0}}", "workers are missing"},
		{"{'cluster': {'workers': ['w:1']}}", "has \"workers\""},
		{"{'cluster': {'ps': [], 'PS': []}}", "\"ps\" twice"},
		{"{'cluster': {'ps': [], 'ps': []}}", "duplicate"},
		{"{'cluster': {'ps': {'0': 'p:1'}}}", "must be a list"},
		{"{'cluster': {'ps': ['p:1', 'q']}}", "\"q\" for task 1"},
		{"{'cluster': {'ps': ['p:1,q:2']}}", "one \"HOST:PORT\" for task 0"},
		{"{'cluster': {'ps': [2222]}}", "one \"HOST:PORT\" for task 0"},
		{"{'cluster': {'chief': ['c:1'], 'master': ['m:1']}}", "only one can be worker 0"},
		{"{" CLUSTER "}", "kind of this task is missing"},
		{"{" CLUSTER ", 'task': {'type': 'worker'}}", "which of the 2 worker tasks"},
		{"{" CLUSTER ", 'task': {'type': 'worker', 'index': 2}}", "has 2 worker tasks"},
		{"{" CLUSTER ", 'task': {'type': 'master'}}", "has 0 master tasks"},
		{"{" CLUSTER ", 'task': {'type': 'boss'}}", "task type is \"boss\""},
		{"{" CLUSTER ", 'task': {'type': 'ps', 'index': 0.5}}", "task index is \"0.5\""},
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_refused(load_tf(cases[i][0]), -EINVAL, "TF_CONFIG", cases[i][1]);
}

TEST(tensorflows_flags_give_the_same_cluster)
{
	const char *const *config = STRINGS(tf_config("{" CLUSTER ", 'task': {'type': 'chief'}}"));

	assert_job(load(NULL, STRINGS(HOSTS, "job_name=worker", "task_index=2")),
		   "worker 2 of 3+2 at p0:1");
	assert_job(load(NULL, STRINGS(HOSTS, "role=server", "task_index=1", "scheduler=s:9")),
		   "server 1 of 3+2 at s:9");
	assert_job(load(NULL, STRINGS("ps_hosts=", "worker_hosts= w0:3 , w1:4,\r",
				      "job_name=Worker", "task_index=1")),
		   "worker 1 of 2+0 at w0:3");
	assert_job(load(config, STRINGS("job_name=worker", "task_index=0")),
		   "worker 1 of 3+2 at p0:1");

	assert_refused(load(config, STRINGS("role=server")), -EINVAL, "option role", "chief 0");
	assert_refused(load(config, STRINGS("workers=2")), -EINVAL, "option workers is 2");
	assert_refused(load(config, STRINGS("role=scheduler")), -EINVAL, "no scheduler process");
	assert_refused(load(NULL, STRINGS("job_name=worker")), -EINVAL, "job_name", "worker_hosts");
	assert_refused(load(NULL, STRINGS("ps_hosts=a:1,,b:2")), -EINVAL, "ps_hosts", "task 1");
	assert_refused(load(NULL, STRINGS("ps_hosts=a:1 b:2")), -EINVAL, "ps_hosts", "commas");
}

TEST(a_list_of_hosts_may_be_long)
{
	static char list[32 * MAX_WORKERS] = "worker_hosts=";
	char *end = strchr(list, '\0');

	for (int i = 0; i < MAX_WORKERS; i++)
		end += snprintf(end, 32, "node%d:2222,", i);
	assert_job(load(NULL, STRINGS(list, "job_name=worker", "task_index=16383")),
		   "worker 16383 of 16384+0 at node0:2222");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_innermost_launcher_gives_the_rank),
		cmocka_unit_test(a_batch_script_or_an_interactive_shell_is_one_process),
		cmocka_unit_test(rank_0_of_several_hosts_is_found_where_the_variables_say),
		cmocka_unit_test(a_job_that_is_spelt_out_ignores_all_else),
		cmocka_unit_test(a_launcher_never_completes_another_job),
		cmocka_unit_test(each_variable_that_is_garbled_or_dropped_is_named),
		cmocka_unit_test(tf_config_numbers_the_chief_first),
		cmocka_unit_test(tf_config_reads_the_same_as_people_type_it),
		cmocka_unit_test(a_tf_config_that_is_wrong_or_ambiguous_names_the_cause),
		cmocka_unit_test(tensorflows_flags_give_the_same_cluster),
		cmocka_unit_test(a_list_of_hosts_may_be_long),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
