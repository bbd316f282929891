/*
 * For programs that soft-roce/run starts in two guests at once. Both go through the same tests, and
 * each starts its own part of every job, so a job's start and end keep them in step.
 */
#pragma once

#include "support.h"

/* 0 or 1. It fails outside a guest, whose network these tests must never change. */
int own_guest(void);

/* A job whose scheduler is in the first guest, on a port of its own. It starts no process. */
struct job *create_job_of_guests(const struct job_plan *plan);
/* Runs the scheduler, the servers and the lower half of the workers in the first guest. */
struct job *run_in_guests(const struct job_plan *plan);

/* For a joint job with a worker in each guest. */
void sum_over_rdma(struct process *self);

/*
 * As a switch might, drops the RoCE packets that come to that interface and fit these further
 * selectors of tc-u32(8). Such rules apply in the order given, until heal_interface.
 */
void drop_roce(const char *interface, const char *selectors);
void pass_roce(const char *interface, const char *selectors);
void heal_interface(const char *interface);
