/* One chaos trial: a job that checks every value, and a fault, both drawn from a seed. */
#pragma once

#include <stdatomic.h>

#include "../groups/exercise.h"
#include "../objects/traffic.h"
#include "support.h"
#include "upkeep.h"

enum {
	MAX_RANKS = 5,
	MAX_INCARNATIONS = 20, /* worker processes in a trial's life */
	MAX_NODES = 8,
};

enum fault {
	KILL,
	SHORT_STOP,
	STOP_THEN_CONTINUE, /* this and the next last until the job has given the victim up */
	STOP_THEN_KILL,
	SHORT_CUT, /* between two hosts, as are the rest */
	CUT_ALL,
	CUT_LANES,
	CUT_SCHEDULER,
	FAULT_KINDS,
};

enum ending { RIGHT_SUMS, NAMED_ERROR, EITHER };
enum topology { ONE_HOST, TWO_NAMESPACES, TWO_GUESTS };

struct node_plan {
	enum kvl_role role;
	int rank, host;
};

/* Sets of nodes are masks over `nodes`, where the workers come first, so a bit is also a rank. */
struct plan {
	uint64_t seed;
	enum topology topology;
	int workers, servers, lanes;
	int max_workers; /* 0 unless the job is elastic */
	bool saves;
	struct node_plan nodes[MAX_NODES];
	int node_count;

	enum fault fault;
	unsigned victims; /* for a cut, the nodes on the far side from the scheduler */
	int cut_server;   /* the node whose lanes CUT_LANES cuts off */
	int waves;        /* times that the fault strikes */
	enum ending ending;
};

/* What the processes of one host share with the trial. */
struct board {
	_Atomic int ticks;        /* steps begun, by all workers */
	_Atomic unsigned present; /* the incarnations at the last roll call */
	_Atomic bool finish;      /* the faults are over */
	struct bulletin bulletin;
	struct report {
		_Atomic bool opened;
		int status;
		char error[512];
	} reports[MAX_PROCESSES];
};

/* plan.c */
uint64_t draw(uint64_t *state, uint64_t below);
void plan_draw(struct plan *plan, uint64_t seed);
const char *fault_name(enum fault fault);
unsigned plan_steady_workers(const struct plan *plan);
/* Is this the defect that CHAOS_PLANT asks for, to test the checks? */
bool is_planted(const char *defect);

static inline bool is_cut(enum fault fault)
{
	return fault >= SHORT_CUT;
}

static inline bool is_harmless(enum fault fault)
{
	return fault == SHORT_STOP || fault == SHORT_CUT;
}

/* A process gets the trial as it was at its fork. */
struct trial {
	struct plan plan;
	struct job *job;
	struct board *board;
	uint64_t random;
	int host;        /* with two guests, the one that this runs in */
	int incarnation; /* of the newest worker */
	char folder[64];
	struct process *processes[MAX_NODES]; /* the newest; NULL in the other guest */
	int incarnations[MAX_NODES];
};

/* node.c */
enum { NEWCOMER = -1 }; /* as an index: a worker for the rank that started empty */

struct process *node_spawn(struct trial *trial, int index);
bool node_is_victim(const struct trial *trial, const struct process *process);
struct report *node_report(const struct process *process);
int first_port_of(int index);
int scheduler_port(const struct plan *plan);

/* workload.c: returns the first error of a call, and fails the test on a wrong value. */
int workload_run(struct process *self);

/* echo.c */
struct echo {
	size_t bytes;
	uint32_t tag;
	int replies, neighbour;
	kvl_request to_services, to_worker;
};

int echo_listen(kvl_node *node);
int echo_send(struct echo *echo, struct process *self, uint32_t step);
int echo_wait(struct echo *echo, struct process *self);

/* team.c */
enum { TEAM_CALLS = 3 };

struct team {
	kvl_group *group;
	unsigned ranks, incarnations;
	bool is_confirmed;
	struct exercise calls[TEAM_CALLS];
	kvl_request requests[TEAM_CALLS];
	unsigned started;
};

int team_regroup(struct team *team, struct process *self, unsigned ranks, unsigned incarnations);
int team_start(struct team *team, struct process *self, uint32_t step);
int team_wait(struct team *team, struct process *self);

/* faults.c */
void faults_inflict(struct trial *trial);
