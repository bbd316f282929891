#include "step.h"

#include "children.h"

/* The members compare notes this often, so that one's failure stops all and no wait is long. */
#define TICK SECOND
#define SIGN_OF_LIFE (30 * SECOND)

enum { START_SECONDS = 120 };

static void start_node(const struct cluster *cluster, const struct step *step,
		       const char *scheduler, enum kvl_role role, int rank,
		       struct children *children)
{
	struct words variables = {0};

	words_add(&variables, "KVLANE_ROLE=%s", kvi_role_name(role));
	words_add(&variables, "KVLANE_RANK=%d", rank);
	words_add(&variables, "KVLANE_WORKERS=%d", step->workers);
	words_add(&variables, "KVLANE_SERVERS=%d", step->servers);
	words_add(&variables, "KVLANE_SCHEDULER=%s", scheduler);
	words_add(&variables, "KVLANE_TOKEN=%s", cluster->token);
	words_add(&variables, "KVLANE_START_TIMEOUT=%d",
		  (int)min_u64(cluster->options.start_timeout / SECOND, START_SECONDS));
	children_start(children, &step->command, &variables);
	words_free(&variables);
}

static int member_for_worker(const struct cluster *cluster, const struct step *step, int rank)
{
	switch (step->place) {
	case BESIDE_SERVER:
		/* The server's member has the last turn, in case each is bound to its own CPUs. */
		return cluster_pick(cluster, false, rank + 1);
	case AWAY_FROM_SERVER:
		return cluster_pick(cluster, true, rank);
	case ACROSS_HOSTS:
		return cluster->hosts > 1 ? cluster_leader_of(cluster, rank)
					  : cluster_pick(cluster, false, rank);
	default:
		return rank;
	}
}

static void start_job(const struct cluster *cluster, const struct step *step, const char *scheduler,
		      struct children *children)
{
	int own = cluster->team->rank;

	if (own == 0)
		start_node(cluster, step, scheduler, KVL_ROLE_SCHEDULER, 0, children);
	for (int rank = 0; rank < step->servers; rank++)
		if (cluster_leader_of(cluster, rank) == own)
			start_node(cluster, step, scheduler, KVL_ROLE_SERVER, rank, children);
	for (int rank = 0; rank < step->workers; rank++)
		if (member_for_worker(cluster, step, rank) == own)
			start_node(cluster, step, scheduler, KVL_ROLE_WORKER, rank, children);
}

/* Gives the first member that saw a failure, or -1. */
static int await_end(struct cluster *cluster, const struct step *step, struct children *children,
		     int *witness)
{
	uint64_t start = clock_now(), deadline = start + step->time_limit, signs = 1;
	int busy, status;

	do {
		children_wait(children, clock_now() + TICK);
		if (cluster->team->rank == 0 && clock_now() > start + signs * SIGN_OF_LIFE)
			fprintf(stderr, "still at it, after %g s\n",
				in_seconds(signs++ * SIGN_OF_LIFE));
		if (children->running && clock_now() > deadline)
			kvi_failure_set(&children->failure, -ETIMEDOUT, "it didn't end in %g s",
					in_seconds(step->time_limit));
		status = team_first(cluster->team, children->running, &busy);
		if (!status)
			status = team_first(cluster->team, children->failure.status, witness);
	} while (!status && busy >= 0 && *witness < 0);
	return status;
}

/* What worker 0 prints on another member is short, unlike the pairs of a whole cluster. */
static int bring_output(struct cluster *cluster, int from, char *text, char **output)
{
	kvi_text_copy(text, CLUSTER_TEXT, *output);

	int status = cluster_share(cluster, from, text);

	free(*output);
	*output = strdup(text);
	return *output || status ? status : kvi_fail_memory("a measurement's output");
}

int step_run(struct cluster *cluster, const struct step *step, struct step_result *result)
{
	static char text[CLUSTER_TEXT];
	struct children children;
	int own = cluster->team->rank, printer = member_for_worker(cluster, step, 0);
	int reservation = -1, witness = -1, status = 0;

	*text = *result->failure = '\0';
	children_init(&children, step->workers + 2);
	if (step->workers) {
		if (own == 0 &&
		    (reservation = cluster_reserve_address(cluster, text, CLUSTER_TEXT)) < 0)
			keep_failure(&children.failure, reservation);
		status = cluster_share(cluster, 0, text);
		if (!status && *text)
			start_job(cluster, step, text, &children);
	} else if (own ==
		   cluster_leader_of(cluster,
				     step->place == ON_EVERY_HOST ? cluster->host_of[own] : 0)) {
		children_start(&children, &step->command, &(struct words){0});
	}
	if (!status)
		status = await_end(cluster, step, &children, &witness);
	result->output = children_finish(&children);
	close_fd(&reservation);

	if (!result->output)
		return status ? status : kvi_fail_errno("can't keep a measurement's output");
	if (!status && witness >= 0) {
		kvi_text_copy(result->failure, CLUSTER_TEXT, children.failure.message);
		status = cluster_share(cluster, witness, result->failure);
	}
	return status || !printer ? status : bring_output(cluster, printer, text, &result->output);
}
