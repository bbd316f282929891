/* Strikes a running job, and restarts the workers that an elastic one has lost. */
#include <signal.h>
#include <sys/wait.h>

#include "chaos.h"

#define for_each_victim(index, plan)                                                               \
	for (int(index) = 0; (index) < (plan)->node_count; (index)++)                              \
		if ((plan)->victims >> (index)&1)

struct goal {
	struct trial *trial;
	int ticks;
	unsigned present, absent; /* incarnations */
};

static bool is_over(const struct trial *trial)
{
	for (int i = 0; i < trial->plan.node_count; i++)
		if (trial->processes[i] && !trial->processes[i]->ended &&
		    !(trial->plan.victims >> i & 1))
			return false;
	return true;
}

static bool is_reached(void *subject)
{
	const struct goal *goal = subject;
	const struct board *board = goal->trial->board;
	unsigned present = board->present;

	return is_over(goal->trial) ||
	       (board->ticks >= goal->ticks && !(goal->present & ~present) &&
		(!goal->absent || (present && !(goal->absent & present))));
}

static void await(struct goal goal, const char *what)
{
	job_await_condition(goal.trial->job, is_reached, &goal, what);
}

/* An emulated CPU is some twenty times slower. */
static void sleep_up_to(struct trial *trial, unsigned microseconds)
{
	usleep(draw(&trial->random, microseconds) * (test_is_on(ON_RDMA) ? 20 : 1));
}

static void await_moment(struct trial *trial)
{
	int steps = (int)draw(&trial->random, 3);

	await((struct goal){trial, .ticks = trial->board->ticks + 1 + steps * trial->plan.workers},
	      "the moment of the fault");
	sleep_up_to(trial, 8000);
}

static void signal_victims(struct trial *trial, int number)
{
	for_each_victim(i, &trial->plan)
	{
		if (!trial->processes[i]->ended)
			CHECK_OK(kill(trial->processes[i]->pid, number));
		sleep_up_to(trial, 1000);
	}
}

/* It may have failed a check just before. */
static void kill_node(struct process *process)
{
	process_kill(process);
	CHECK(!process->wait_status ||
	      (WIFSIGNALED(process->wait_status) && WTERMSIG(process->wait_status) == SIGKILL));
}

static void run_on_both_hosts(struct process *self)
{
	on_first_host(self);
	shell(self->argument);
	on_second_host(self);
	shell(self->argument);
}

static void change_rules(const char *rules)
{
	struct job *job = job_create(JOB(.argument = formatted("nft '%s'", rules)));

	process_finish(job_spawn(job, PROCESS(.main = run_on_both_hosts)));
}

static void cut_namespaces(const struct trial *trial)
{
	const struct plan *plan = &trial->plan;
	const char *ports = "0-65535";

	if (plan->fault == CUT_SCHEDULER)
		ports = formatted("%d", scheduler_port(plan));
	else if (plan->fault == CUT_LANES)
		ports = formatted("%d-%d", first_port_of(plan->cut_server),
				  first_port_of(plan->cut_server + 1) - 1);
	/* On the way in, so that no sender is told. */
	change_rules(formatted("table ip cut { chain in { type filter hook input priority 0; "
			       "iif wire tcp sport %s drop; iif wire tcp dport %s drop; }; }",
			       ports, ports));
}

/* The guests' kernel has no nftables. TCP goes by eth0 and RDMA by eth1, and one way is cut. */
static void change_queues(const struct trial *trial, const char *verb)
{
	for (int device = 0; device < 2; device++)
		if (trial->plan.fault != (device ? CUT_SCHEDULER : CUT_LANES))
			shell(formatted("tc qdisc %s dev eth%d root netem loss 100%%", verb,
					device));
}

static void cut(const struct trial *trial)
{
	if (trial->plan.topology == TWO_GUESTS)
		change_queues(trial, "add");
	else
		cut_namespaces(trial);
}

static void heal(const struct trial *trial)
{
	if (trial->plan.topology == TWO_GUESTS)
		change_queues(trial, "delete");
	else
		change_rules("delete table ip cut");
}

static unsigned incarnations_of_victims(const struct trial *trial)
{
	unsigned incarnations = 0;

	for_each_victim(i, &trial->plan) incarnations |= 1U << trial->incarnations[i];
	return incarnations;
}

/* The fault holds until then, so that only a time-out can end the wait. */
static void await_loss(struct trial *trial, unsigned incarnations)
{
	await((struct goal){trial, .ticks = trial->plan.ending == NAMED_ERROR ? INT32_MAX : 0,
			    .absent = incarnations},
	      "the job to give the victim up");
}

/* Sometimes a first replacement dies too, somewhere on its way in. */
static void restart_victims(struct trial *trial)
{
	for_each_victim(i, &trial->plan)
	{
		if (!draw(&trial->random, 2)) {
			struct process *doomed = node_spawn(trial, i);

			sleep_up_to(trial, 20000);
			kill_node(doomed);
		}
		node_spawn(trial, i);
	}
}

static void strike(struct trial *trial, bool restarts)
{
	const struct plan *plan = &trial->plan;
	struct trial struck = *trial; /* a restart replaces the victims */
	bool at_once = restarts && !is_cut(plan->fault) && draw(&trial->random, 2);

	if (is_cut(plan->fault))
		cut(trial);
	else if (plan->fault != KILL)
		signal_victims(trial, SIGSTOP);
	for_each_victim(i, plan)
	{
		if (plan->fault == KILL) {
			kill_node(trial->processes[i]);
			sleep_up_to(trial, 2000);
		}
	}
	if (at_once)
		restart_victims(trial);
	if (is_harmless(plan->fault))
		usleep(draw(&trial->random, 300000));
	else
		await_loss(trial, incarnations_of_victims(&struck));
	if (plan->fault == SHORT_STOP || plan->fault == STOP_THEN_CONTINUE)
		signal_victims(&struck, SIGCONT);
	for_each_victim(i, plan)
	{
		if (plan->fault == STOP_THEN_KILL)
			kill_node(struck.processes[i]);
		else if (is_cut(plan->fault) && !is_harmless(plan->fault) && struck.processes[i])
			process_finish(struck.processes[i]);
	}
	if (is_cut(plan->fault))
		heal(trial);
	if (restarts && !at_once && !is_over(trial))
		restart_victims(trial);
	if (restarts)
		await((struct goal){trial, .present = incarnations_of_victims(trial)},
		      "a replacement");
}

void faults_inflict(struct trial *trial)
{
	const struct plan *plan = &trial->plan;
	bool in_guests = plan->topology == TWO_GUESTS;
	bool goes_on = plan->ending != NAMED_ERROR;
	bool can_restart =
		goes_on && !is_harmless(plan->fault) && !(in_guests && is_cut(plan->fault));
	int striker = is_cut(plan->fault) ? 0 : plan->nodes[__builtin_ctz(plan->victims)].host;
	unsigned newcomer = 0;

	if (in_guests && trial->host != striker)
		return;
	for (int wave = 1; wave <= plan->waves && !is_over(trial); wave++) {
		await_moment(trial);
		if (wave == 1 && goes_on && plan->max_workers > plan->workers &&
		    node_spawn(trial, NEWCOMER)) {
			newcomer = 1U << trial->incarnation;
			sleep_up_to(trial, 10000);
		}
		strike(trial, can_restart && (wave < plan->waves || draw(&trial->random, 4)));
	}
	await((struct goal){trial, .present = newcomer}, "the newcomer");
	trial->board->finish = true;
}
