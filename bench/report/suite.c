#include "suite.h"

#include "document.h"
#include "peers.h"
#include "stats.h"
#include "step.h"
#include "transfer.h"

#define STEP_LIMIT (900 * SECOND)
#define PEERS_LIMIT (7200 * SECOND)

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
} thorough = {300,
	      64 * MiB,
	      8,
	      4,
	      16,
	      {{MiB, 8}, {8, 1}},
	      {{MiB, 8}, {4 * KiB, 256}},
	      {32 * KiB, 64 * MiB},
	      NULL},
  hasty = {10, MiB, 2, 2, 2, {{MiB, 1}}, {{MiB, 1}}, {32 * KiB}, "20"};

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
	if (s->emulated || !json_object_get(row, "emulated"))
		json_object_set_new(row, "emulated", json_boolean(s->emulated));
	if (peers_take_versions(s->run, row))
		json_decref(row);
	else if (run_add(s->run, part, row))
		run_remark(s->run, "failures", title, "%s", kvl_error());
}

/* Frees the command. Each line that it prints is a row of that part of the run. */
static void measure(struct suite *s, const char *title, const char *part, struct step *step,
		    json_t *extra)
{
	if (begin(s, title) && !(s->status = step_run(&s->cluster, step, s->result))) {
		char *rest = s->result->output, *line;

		if (*s->result->failure || !*rest)
			run_remark(s->run, "failures", title, "%s",
				   *s->result->failure ? s->result->failure : "it gave no result");
		while ((line = strsep(&rest, "\n")))
			if (*line)
				record(s, title, part, json_loads(line, 0, NULL), extra);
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

	if (!step->away)
		return json_pack("{so}", "path", json_sprintf("within %s", host_name(s, 0)));
	for (int turn = 0; turn < hosts && hosts <= 2; turn++)
		kvi_text_append(path.text, sizeof(path.text), "%s%s", turn ? " and " : "",
				host_name(s, cluster_pick(&s->cluster, true, turn)));
	if (hosts > 2)
		path = phrase_of("%d hosts", hosts);
	return json_pack("{so}", "path", json_sprintf("from %s to %s", path.text, host_name(s, 0)));
}

static struct step transfer_step(const struct suite *s, const char *op, enum transport link,
				 int workers)
{
	struct step step = {.time_limit = STEP_LIMIT, workers, goes_away(s, link)};

	words_add_all(&step.command, s->plan->self, op, "--json", "--transport",
		      kvi_transport_name(link));
	words_add(&step.command, "--milliseconds=%d", s->effort->milliseconds);
	return step;
}

static void sweep_sizes(struct suite *s, enum transport link, const char *op)
{
	struct step step = transfer_step(s, op, link, 2);
	const json_t *rows = json_object_get(s->run, "sizes");
	size_t before = json_array_size(rows);
	const struct phrase title = phrase_of("%s over %s", op, kvi_transport_name(link));

	words_add(&step.command, "--max-size=%" PRIu64, s->effort->max_size);
	measure(s, title.text, "sizes", &step, describe_path(s, &step));
	if (json_array_size(rows) == before || *s->result->failure)
		return;

	uint64_t last =
		(uint64_t)number_at(json_array_get(rows, json_array_size(rows) - 1), "size");

	if (last < s->effort->max_size)
		run_remark(s->run, "omissions", title.text,
			   "sizes above %s, since a round would take seconds",
			   format_size(last).text);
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
	struct step step = {.time_limit = PEERS_LIMIT};

	peers_add_command(&step.command, s->plan->self, s->plan->quick);
	for (size_t i = 0; i < s->plan->rows.count; i++)
		words_add_all(&step.command, s->plan->rows.items[i]);
	measure(s, "the peers", "comparisons", &step, NULL);
}

static void take_steps(struct suite *s)
{
	static const enum transport links[] = {TRANSPORT_SHM, TRANSPORT_TCP, TRANSPORT_RDMA};
	static const char *const ops[] = {"pushpull", "push", "pull"};
	const bool *skipped = s->plan->skipped;

	for (size_t i = 0; i < ARRAY_SIZE(links); i++) {
		for (size_t op = 0; op < ARRAY_SIZE(ops); op++)
			if (s->usable[links[i]] && !skipped[PART_SIZES])
				sweep_sizes(s, links[i], ops[op]);
		if (s->usable[links[i]] && !skipped[PART_SCALING])
			scale_link(s, links[i]);
	}
	if (!s->cluster.options.alone && !skipped[PART_SIZES])
		sweep_own_job(s);
	if (!skipped[PART_KERNELS])
		time_kernels(s);
	if (s->plan->peers)
		compare_with_peers(s);
}

/* ---- Before the first step ------------------------------------------------------------------ */

static int list_hosts(struct suite *s, const struct machine *machine, char *text)
{
	struct kvl_host other;
	int status = 0;

	for (int host = 0; host < s->cluster.hosts && !status; host++) {
		text[min_u64(json_dumpb(machine->facts, text, CLUSTER_TEXT, 0), CLUSTER_TEXT - 1)] =
			'\0';
		status = cluster_share(&s->cluster, cluster_leader_of(&s->cluster, host), text);
		if (!status)
			status = run_add(s->run, "hosts", json_loads(text, 0, NULL));
		s->emulated |= flag_at(json_array_get(s->hosts, host), "emulated");
	}
	for (int server = 0; server < s->cluster.team->servers; server++)
		if (cluster_server_is_alone(&s->cluster, server, &other))
			run_remark(
				s->run, "omissions", other.name,
				"this host has a server but no worker, so it is measured only in "
				"the job as it was launched. With -s 0, every host has a worker");
	return status;
}

static int choose_links(struct suite *s, const struct machine *machine, char *text)
{
	enum transport only = s->cluster.options.transport;
	int lacking, status = team_first(s->cluster.team, *machine->no_rdma, &lacking);

	kvi_text_copy(text, CLUSTER_TEXT, machine->no_rdma);
	if (status || (lacking >= 0 && (status = cluster_share(&s->cluster, lacking, text))))
		return status;
	for (enum transport link = TRANSPORT_RDMA; link <= TRANSPORT_TCP; link++) {
		const char *name = kvi_transport_name(link);

		if (only != TRANSPORT_AUTO && only != link)
			run_remark(s->run, "omissions", name, "the transport option was %s",
				   kvi_transport_name(only));
		else if (link == TRANSPORT_RDMA && lacking >= 0)
			run_remark(s->run, "omissions", name, "on %s, %s", host_name(s, lacking),
				   text);
		else
			s->usable[link] = true;
	}
	return 0;
}

int suite_run(const struct suite_plan *plan, const struct machine *machine, struct team *team,
	      json_t *run)
{
	static struct step_result result;
	struct suite s = {plan, plan->quick ? &hasty : &thorough, .run = run,
			  .hosts = json_object_get(run, "hosts"), .start = clock_now()};

	s.status = cluster_join(&s.cluster, team);
	if (!s.status)
		s.status = list_hosts(&s, machine, result.output);
	if (!s.status)
		s.status = choose_links(&s, machine, result.output);
	if (!s.status) {
		take_steps(&s);
		s.result = &result;
		take_steps(&s);
	}
	json_object_set_new(run, "seconds",
			    json_integer((json_int_t)div_up(clock_now() - s.start, SECOND)));
	cluster_leave(&s.cluster);
	return s.status;
}
