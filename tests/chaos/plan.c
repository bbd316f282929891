/* Turns a seed into a job, a fault, and the ending that the docs promise for them. */
#include "chaos.h"

uint64_t draw(uint64_t *state, uint64_t below)
{
	return next_random(state) % below;
}

const char *fault_name(enum fault fault)
{
	static const char *const names[FAULT_KINDS] = {
		"kill",      "short-stop", "stop-continue", "stop-kill",
		"short-cut", "cut-all",    "cut-lanes",     "cut-scheduler",
	};

	return names[fault];
}

bool is_planted(const char *defect)
{
	const char *planted = getenv("CHAOS_PLANT");

	return planted && strcmp(planted, defect) == 0;
}

unsigned plan_steady_workers(const struct plan *plan)
{
	unsigned all = (1U << plan->workers) - 1;

	/* A joint job fails, but may first drop any worker that runs no server. */
	if (plan->max_workers && plan->fault == CUT_LANES && !plan->servers)
		return 1;
	return plan->max_workers && !is_harmless(plan->fault) ? all & ~plan->victims : all;
}

/* The scheduler is on host 0. Each guest gets a node that outlives a victim, to see the effect. */
static void place_nodes(struct plan *plan, uint64_t *random)
{
	int hosts = plan->topology == ONE_HOST ? 1 : 2;

	for (int rank = 0; rank < plan->workers; rank++)
		plan->nodes[plan->node_count++] =
			(struct node_plan){KVL_ROLE_WORKER, rank, rank % hosts};
	for (int rank = 0; rank < plan->servers; rank++) {
		int host = plan->topology == TWO_GUESTS ? !rank : (int)draw(random, hosts);

		plan->nodes[plan->node_count++] = (struct node_plan){
			KVL_ROLE_SERVER, rank, plan->max_workers && is_cut(plan->fault) ? 0 : host};
	}
	if (plan->servers)
		plan->nodes[plan->node_count++] = (struct node_plan){KVL_ROLE_SCHEDULER, 0, 0};
}

static void choose_victims(struct plan *plan, uint64_t *random)
{
	if (is_cut(plan->fault)) {
		for (int i = 0; i < plan->node_count; i++)
			plan->victims |= (unsigned)plan->nodes[i].host << i;
		plan->cut_server = plan->servers ? plan->workers + (int)draw(random, plan->servers)
						 : (int)draw(random, 2);
	} else if (plan->max_workers && draw(random, 8)) {
		int first = plan->servers ? 0 : plan->topology == ONE_HOST ? 1 : 2;

		for (int count = plan->topology == TWO_GUESTS ? 1 : 2; count--;)
			plan->victims |= 1U << (first + draw(random, plan->workers - first));
	} else {
		plan->victims = 1U << draw(random, plan->node_count);
	}
}

static enum ending promised_ending(const struct plan *plan)
{
	unsigned needed = ~((1U << plan->workers) - 1);

	if (!plan->servers) /* the lowest rank on each host runs one */
		needed |= plan->topology == ONE_HOST ? 1 : 3;
	if (is_harmless(plan->fault))
		return RIGHT_SUMS;
	if (!plan->max_workers || plan->victims & needed)
		return NAMED_ERROR;
	return plan->saves && plan->victims & 1 ? EITHER
						: RIGHT_SUMS; /* it may be leading a save */
}

void plan_draw(struct plan *plan, uint64_t seed)
{
	const char *guests = getenv("SOFT_ROCE_GUESTS");
	uint64_t random = seed;
	bool is_elastic = !draw(&random, 3), is_joint = !draw(&random, 4);

	*plan = (struct plan){.seed = seed, .waves = 1};
	plan->fault = draw(&random, 4) ? (enum fault)draw(&random, FAULT_KINDS) : KILL;
	if (getenv("CHAOS_RESTARTS")) {
		is_elastic = true;
		plan->fault = KILL;
	}
	if (guests && strcmp(guests, "2") == 0)
		plan->topology = TWO_GUESTS;
	else if (is_cut(plan->fault) || (is_joint && !test_is_on(ON_RDMA) && draw(&random, 2)))
		plan->topology = TWO_NAMESPACES;
	if (plan->topology == TWO_GUESTS)
		plan->workers = is_elastic || is_joint ? 4 : 2;
	else
		plan->workers = is_elastic ? 3 + (int)draw(&random, 2) : 2 + (int)draw(&random, 3);
	plan->servers = is_joint ? 0 : 1 + (int)draw(&random, 2);
	plan->lanes = 1 + (int)draw(&random, 2);
	plan->max_workers = is_elastic ? plan->workers + (int)draw(&random, 2) : 0;
	plan->saves = plan->topology != TWO_GUESTS && !draw(&random, 3); /* guests share no disk */
	place_nodes(plan, &random);
	choose_victims(plan, &random);
	plan->ending = promised_ending(plan);
	if (is_elastic && plan->fault == KILL && plan->ending != NAMED_ERROR)
		plan->waves += (int)draw(&random, 3);
}
