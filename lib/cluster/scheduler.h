/*
 * The scheduler: it admits nodes, gives ranks, keeps the key directory, runs barriers and watches
 * liveness, on a thread of its own. It alone decides that the job has failed and whose fault that
 * is, so every node tells the same story. No push or pull passes through it.
 */
#pragma once

#include "net/auth.h"

struct scheduler;

/*
 * Listens where the options say, and starts serving. Where they leave it open (alone, or with a
 * rendezvous file) it chooses the address and the token, and writes them back into `options`.
 */
int kvi_scheduler_open(struct options *options, struct scheduler **opened);

/* Makes the job's failure, if it has one, this thread's error. */
int kvi_scheduler_failure(struct scheduler *job);
/* Fails the job unless it has ended; `what` completes "the scheduler ...". */
void kvi_scheduler_abort(struct scheduler *job, const char *what);
/* Until a store has dismissed its clients. -ESHUTDOWN if it has ended instead, or -ETIMEDOUT. */
int kvi_scheduler_await_stop(struct scheduler *job, uint64_t deadline);
/* Until the job has ended and the nodes have the verdict. Both are harmless on NULL. */
void kvi_scheduler_await_end(struct scheduler *job);
void kvi_scheduler_close(struct scheduler *job);
