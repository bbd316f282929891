#include "suite.h"

#include "document.h"
#include "machine.h"
#include "peers.h"
#include "stats.h"
#include "step.h"
#include "transfer.h"

#define STEP_LIMIT (900 * SECOND)
#define LONG_STEP_LIMIT (7200 * SECOND)

/* The pairs of a large cluster take their turns faster, so that a map takes about this long. */
enum { MAP_MILLISECONDS = 120000, FIGURES_OF_A_PAIR = 6 };

struct work {
	uint64_t size; /* 0 ends a list */
	int keys;
};

static const struct effort {
	int milliseconds; /* of timed rounds for each figure */
	uint64_t max_size;
	int least_workers, least_lanes, most_lanes; /* how far the scaling goes */
	struct work for_workers[3], for_lanes[3];
	uint64_t kernel_sizes[3];
	const char *kernel_rounds; /* NULL: the benchmark's own choice */
	const char *collectives[6];
} thorough = {300,
	      64 * MiB,
	      8,
	      4,
	      16,
	      {{MiB, 8}, {8, 1}},
	      {{MiB, 8}, {4 * KiB, 256}},
	      {32 * KiB, 64 * MiB},
	      NULL,
	      {"allreduce", "reduce-scatter", "allgather", "broadcast", "alltoall"}},
  hasty = {10, MiB, 2, 2, 2, {{MiB, 1}}, {{MiB, 1}}, {32 * KiB}, "20", {"allreduce"}};

struct suite {
	const struct suite_plan *plan;
	const struct effort *effort;
	struct cluster cluster;
	json_t *run, *hosts;
	bool usable[TRANSPORT_TCP + 1];
	bool emulated; /* some host's CPU is */
	uint64_t start;
	int steps, done; /* with no result, it only counts the steps */
	struct step_result *result;
	int status; /* of the cluster's job; after an error nothing more is tried */
};

static bool begin(struct suite *s, const char *title)
{
	if (!s->result)
		s->steps++;
	if (!s->result || s->status)
		return false;
	if (s->cluster.team->rank == 0)
		fprintf(stderr, "[%*d/%d, %3.0f s] %s\n", snprintf(NULL, 0, "%d", s->steps),
			++s->done, s->steps, in_seconds(clock_now() - s->start), title);
	return true;
}

/* Takes the row, and adds to it what only we know. */
static void record(struct suite *s, const char *title, const char *part, json_t *row, json_t *extra)
{
	json_object_update(row, extra);
	json_object_set(row, "label", json_object_get(s->run, "label"));
	if (s->emulated || !json_object_get(row, "emulated"))
		json_object_set_new(row, "emulated", json_boolean(s->emulated));
	if (peers_take_versions(s->run, row))
		json_decref(row);
	else if (run_add(s->run, part, row))
		run_remark(s->run, "failures", title, "%s", kvl_error());
}

static void record_lines(struct suite *s, const char *title, const char *part, json_t *extra)
{
	char *rest = s->result->output, *line;

	if (*s->result->failure || !*rest)
		run_remark(s->run, "failures", title, "%s",
			   *s->result->failure ? s->result->failure : "it gave no result");
	while ((line = strsep(&rest, "\n")))
		if (*line)
			record(s, title, part, json_loads(line, 0, NULL), extra);
}

/* Frees the command. Each line that it prints is a row of that part of the run. */
static void measure(struct suite *s, const char *title, const char *part, struct step *step,
		    json_t *extra)
{
	if (begin(s, title)) {
		s->status = step_run(&s->cluster, step, s->result);
		if (!s->status && s->cluster.team->rank == 0)
			record_lines(s, title, part, extra);
		free(s->result->output);
	}
	words_free(&step->command);
	json_decref(extra);
}

static const char *host_name(const struct suite *s, int member)
{
	return text_at(json_array_get(s->hosts, s->cluster.host_of[member]), "name");
}

/* ---- Links ---------------------------------------------------------------------------------- */

static bool goes_away(const struct suite *s, enum transport link)
{
	return s->cluster.hosts > 1 && link != TRANSPORT_SHM;
}

static json_t *describe_path(const struct suite *s, const struct step *step)
{
	int hosts = (int)min_u64(step->workers, s->cluster.hosts - 1);
	struct phrase path = {""};

	if (step->place == BESIDE_SERVER || s->cluster.hosts == 1)
		return json_pack("{so}", "path", json_sprintf("within %s", host_name(s, 0)));
	if (step->place != AWAY_FROM_SERVER)
		return json_pack("{so}", "path", json_sprintf("on %d hosts", s->cluster.hosts));
	for (int turn = 0; turn < hosts && hosts <= 2; turn++)
		kvi_text_append(path.text, sizeof(path.text), "%s%s", turn ? " and " : "",
				host_name(s, cluster_pick(&s->cluster, true, turn)));
	if (hosts > 2)
		path = phrase_of("%d hosts", hosts);
	return json_pack("{so}", "path", json_sprintf("from %s to %s", path.text, host_name(s, 0)));
}

/* With TRANSPORT_AUTO the job chooses its links. */
static struct step job_step(const struct suite *s, const char *benchmark, enum transport link,
			    enum step_place place, int workers)
{
	struct step step = {.time_limit = STEP_LIMIT, place, workers, .servers = 1};

	words_add_all(&step.command, s->plan->self, benchmark, "--json");
	if (link != TRANSPORT_AUTO)
		words_add_all(&step.command, "--transport", kvi_transport_name(link));
	return step;
}

static struct step transfer_step(const struct suite *s, const char *op, enum transport link,
				 int workers)
{
	struct step step = job_step(s, op, link,
				    goes_away(s, link) ? AWAY_FROM_SERVER : BESIDE_SERVER, workers);

	words_add(&step.command, "--milliseconds=%d", s->effort->milliseconds);
	return step;
}

static void sweep(struct suite *s, const char *title, const char *part, struct step *step)
{
	const json_t *rows = json_object_get(s->run, part);
	size_t before = json_array_size(rows);
	json_t *extra = describe_path(s, step);

	if (step->place == AS_LAUNCHED)
		json_object_set_new(extra, "whole_job", json_true());
	words_add(&step->command, "--max-size=%" PRIu64, s->effort->max_size);
	measure(s, title, part, step, extra);
	if (json_array_size(rows) == before || *s->result->failure)
		return;

	uint64_t last =
		(uint64_t)number_at(json_array_get(rows, json_array_size(rows) - 1), "size");

	if (last < s->effort->max_size)
		run_remark(s->run, "omissions", title,
			   "sizes above %s, since a round would take seconds",
			   format_size(last).text);
}

static void sweep_sizes(struct suite *s, enum transport link, const char *op)
{
	struct step step = transfer_step(s, op, link, 2);

	sweep(s, phrase_of("%s over %s", op, kvi_transport_name(link)).text, "sizes", &step);
}

static void sweep_collectives(struct suite *s, enum transport link, enum step_place place,
			      int workers)
{
	for (const char *const *op = s->effort->collectives; *op; op++) {
		struct step step = job_step(s, "collective", link, place, workers);
		const struct phrase title =
			place == AS_LAUNCHED
				? phrase_of("%s in the whole job", *op)
				: phrase_of("%s over %s", *op, kvi_transport_name(link));

		words_add_all(&step.command, "--op", *op);
		words_add(&step.command, "--milliseconds=%d", s->effort->milliseconds);
		sweep(s, title.text, "collectives", &step);
	}
}

/* A lane for each port shows every path, and more would only lengthen the wait. */
static int lanes_for_map(const struct suite *s, enum transport link)
{
	const json_t *host;
	uint64_t lanes = 1;

	if (s->cluster.options.lanes)
		return s->cluster.options.lanes;
	for_each_item(host, s->hosts)
		if (link == TRANSPORT_RDMA)
			lanes = max_u64(lanes, integer_at(host, "working_ports"));
	return (int)lanes;
}

/* Every host has a worker and a server, whatever the job that we are in has. */
static void map_links(struct suite *s, enum transport link)
{
	int hosts = s->cluster.hosts, lanes = lanes_for_map(s, link);
	struct step step = job_step(s, "links", link, ACROSS_HOSTS, (int)max_u64(hosts, 2));
	uint64_t figures = (uint64_t)FIGURES_OF_A_PAIR * step.workers * hosts * lanes;

	step.servers = hosts;
	step.time_limit = LONG_STEP_LIMIT;
	words_add(&step.command, "--lanes=%d", lanes);
	words_add(&step.command, "--milliseconds=%" PRIu64,
		  clamp_u64(MAP_MILLISECONDS / figures, 1, s->effort->milliseconds));
	measure(s, phrase_of("links over %s", kvi_transport_name(link)).text, "links", &step, NULL);
}

/* With `lanes` 0 it is the workers that vary. */
static void scale(struct suite *s, enum transport link, int workers, int lanes)
{
	const char *part = lanes ? "lanes" : "workers";

	for (const struct work *work = lanes ? s->effort->for_lanes : s->effort->for_workers;
	     work->size; work++) {
		struct step step = transfer_step(s, "pushpull", link, workers);
		json_t *extra = describe_path(s, &step);
		const struct phrase title = phrase_of(
			"%d x %s over %s, %s: %d", work->keys, format_size(work->size).text,
			kvi_transport_name(link), part, lanes ? lanes : workers);

		words_add(&step.command, "--size=%" PRIu64, work->size);
		words_add(&step.command, "--keys=%d", work->keys);
		if (lanes) {
			words_add(&step.command, "--lanes=%d", lanes);
			json_object_set_new(extra, "lanes", json_integer(lanes));
		}
		measure(s, title.text, part, &step, extra);
	}
}

static void scale_link(struct suite *s, enum transport link)
{
	const struct effort *effort = s->effort;
	int half_the_cpus = (int)number_at(json_array_get(s->hosts, 0), "allowed_cpus") / 2;
	int lanes = (int)clamp_u64(half_the_cpus, effort->least_lanes, effort->most_lanes);
	/* As many as the job has there, or as one host has room for. */
	int room = goes_away(s, link) || s->plan->quick ? 0 : (int)min_u64(half_the_cpus, 32);
	int workers = (int)max_u64(max_u64(cluster_count(&s->cluster, goes_away(s, link)), room),
				   effort->least_workers);

	for (int count = 1; count < 2 * workers; count *= 2)
		scale(s, link, (int)min_u64(count, workers), 0);
	for (int count = 1; count <= lanes; count *= 2)
		scale(s, link, 2, count);
}

/* The job that we are in has servers on every host, which the jobs of the steps don't. */
static void sweep_own_job(struct suite *s)
{
	const char *title = "pushpull in the job as it was launched";
	json_t *rows = json_array(), *row;

	if (begin(s, title))
		s->status = transfer_collect(s->cluster.team, s->effort->max_size,
					     s->effort->milliseconds, rows);
	for_each_item(row, rows)
		record(s, title, "job", json_incref(row), NULL);
	json_decref(rows);
}

/* ---- The rest ------------------------------------------------------------------------------- */

static void time_kernel(struct suite *s, uint64_t size, uint32_t dtype, enum isa isa)
{
	struct step step = {.time_limit = STEP_LIMIT};
	const struct phrase title = phrase_of("sum of %s inputs, %s, %s", format_size(size).text,
					      dtype_name(dtype), kvi_isa_name(isa));

	words_add_all(&step.command, s->plan->self, "sum", "--json", "--no-saxpy", "--dtype",
		      dtype_name(dtype), "--isa", kvi_isa_name(isa));
	words_add(&step.command, "--size=%" PRIu64, size);
	if (s->effort->kernel_rounds)
		words_add_all(&step.command, "--rounds", s->effort->kernel_rounds);
	measure(s, title.text, "kernels", &step, NULL);
}

/* Host 0 runs them, so it is its best instruction set that counts, and those below it. */
static bool has_isa(const struct suite *s, enum isa isa)
{
	const char *best = text_at(json_array_get(s->hosts, 0), "isa");

	return isa == ISA_PORTABLE || !strcmp(best, kvi_isa_name(isa)) ||
	       (isa == ISA_AVX2 && !strcmp(best, kvi_isa_name(ISA_AVX512)));
}

static void time_kernels(struct suite *s)
{
	for (const uint64_t *size = s->effort->kernel_sizes; *size; size++)
		for (uint32_t dtype = KVL_F32; dtype_valid(dtype); dtype++)
			for (enum isa isa = ISA_PORTABLE; isa < ISA_COUNT; isa++)
				if (has_isa(s, isa))
					time_kernel(s, *size, dtype, isa);
}

static void compare_with_peers(struct suite *s)
{
	struct step step = {.time_limit = LONG_STEP_LIMIT};

	peers_add_command(&step.command, s->plan->self, s->plan->quick);
	for (size_t i = 0; i < s->plan->rows.count; i++)
		words_add_all(&step.command, s->plan->rows.items[i]);
	measure(s, "the peers", "comparisons", &step, NULL);
}

static void measure_link(struct suite *s, enum transport link)
{
	static const char *const ops[] = {"pushpull", "push", "pull"};
	const bool *skipped = s->plan->skipped;
	bool across = goes_away(s, link);

	for (size_t op = 0; op < ARRAY_SIZE(ops) && !skipped[PART_SIZES]; op++)
		sweep_sizes(s, link, ops[op]);
	if (!skipped[PART_COLLECTIVES])
		sweep_collectives(s, link, across ? ACROSS_HOSTS : BESIDE_SERVER,
				  across ? s->cluster.hosts : 2);
	if (!skipped[PART_LINKS] && (across || s->cluster.hosts == 1))
		map_links(s, link);
	if (!skipped[PART_SCALING])
		scale_link(s, link);
}

static void take_steps(struct suite *s)
{
	static const enum transport links[] = {TRANSPORT_SHM, TRANSPORT_TCP, TRANSPORT_RDMA};
	const bool *skipped = s->plan->skipped;
	int members = s->cluster.team->workers;

	for (size_t i = 0; i < ARRAY_SIZE(links); i++)
		if (s->usable[links[i]])
			measure_link(s, links[i]);
	/* Otherwise that job is one of those above. */
	if (members > (int)max_u64(s->cluster.hosts, 2) && !skipped[PART_COLLECTIVES])
		sweep_collectives(s, TRANSPORT_AUTO, AS_LAUNCHED, members);
	if (!s->cluster.options.alone && !skipped[PART_SIZES])
		sweep_own_job(s);
	if (!skipped[PART_KERNELS])
		time_kernels(s);
	if (s->plan->peers)
		compare_with_peers(s);
}

/* ---- Before the first step ------------------------------------------------------------------ */

static int examine_hosts(struct suite *s, struct step_result *result)
{
	static char text[CLUSTER_TEXT];
	struct step step = {.time_limit = STEP_LIMIT, ON_EVERY_HOST};

	words_add_all(&step.command, s->plan->self, "report", DESCRIBE_HOST_FLAG);

	int status = step_run(&s->cluster, &step, result);

	if (!status && *result->failure)
		status = kvi_fail(-EIO, "can't look at a host: %s; try kvlane doctor",
				  result->failure);
	for (int host = 0; host < s->cluster.hosts && !status; host++) {
		kvi_text_copy(text, sizeof(text), result->output);
		status = cluster_share(&s->cluster, cluster_leader_of(&s->cluster, host), text);
		if (!status)
			status = run_add(s->run, "hosts", json_loads(text, 0, NULL));
		s->emulated |= flag_at(json_array_get(s->hosts, host), "emulated");
	}
	free(result->output);
	words_free(&step.command);
	return status;
}

static void note_lone_servers(struct suite *s)
{
	struct kvl_host other;

	for (int server = 0; server < s->cluster.team->servers; server++)
		if (cluster_server_is_alone(&s->cluster, server, &other))
			run_remark(
				s->run, "omissions", other.name,
				"this host has a server but no worker, so it is measured only in "
				"the job as it was launched. With -s 0, every host has a worker");
}

static void choose_links(struct suite *s)
{
	enum transport only = s->cluster.options.transport;
	const json_t *host, *lacking = NULL;

	for_each_item(host, s->hosts)
		if (!lacking && *text_at(host, "no_rdma"))
			lacking = host;
	for (enum transport link = TRANSPORT_RDMA; link <= TRANSPORT_TCP; link++) {
		const char *name = kvi_transport_name(link);

		if (only != TRANSPORT_AUTO && only != link)
			run_remark(s->run, "omissions", name, "the transport option was %s",
				   kvi_transport_name(only));
		else if (link == TRANSPORT_RDMA && lacking)
			run_remark(s->run, "omissions", name, "on %s, %s", text_at(lacking, "name"),
				   text_at(lacking, "no_rdma"));
		else
			s->usable[link] = true;
	}
}

int suite_run(const struct suite_plan *plan, struct team *team, json_t *run)
{
	static struct step_result result;
	struct suite s = {plan, plan->quick ? &hasty : &thorough, .run = run,
			  .hosts = json_object_get(run, "hosts"), .start = clock_now()};

	s.status = cluster_join(&s.cluster, team);
	if (!s.status)
		s.status = examine_hosts(&s, &result);
	if (!s.status) {
		note_lone_servers(&s);
		choose_links(&s);
		take_steps(&s);
		s.result = &result;
		take_steps(&s);
	}
	json_object_set_new(run, "seconds",
			    json_integer((json_int_t)div_up(clock_now() - s.start, SECOND)));
	cluster_leave(&s.cluster);
	return s.status;
}
