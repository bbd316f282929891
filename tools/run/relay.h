/* A thread that copies the job's output to ours and to the logs, and remembers its last lines. */
#pragma once

#include "job.h"
#include "stream.h"

enum relay_state { RELAY_FLOWING, RELAY_BEHIND, RELAY_READER_GONE };

struct relay;

/* Opens the logs, if the plan has any. */
int relay_new(struct relay **relay, const struct job *job);
int relay_start(struct relay *relay);

/* Takes a copy of a NEWS_OUTPUT, without waiting. */
void relay_put(struct relay *relay, const struct packet *output);

/* The descriptor is readable when the state may have changed by itself. */
enum relay_state relay_state(struct relay *relay);
int relay_fd(const struct relay *relay);

/*
 * Once the job is over: passes on what is left, and returns whether that was done in time. If not,
 * the thread still runs. A time-out of 0 is none.
 */
bool relay_finish(struct relay *relay, int timeout_seconds);

/* After relay_finish: one for each process, and the errno of a failed write, or 0. */
const struct tail *relay_tails(const struct relay *relay);
int relay_error(const struct relay *relay);

void relay_free(struct relay *relay);
