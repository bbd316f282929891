/* The orders that start a job, once every agent is ready. */
#pragma once

#include "input.h"
#include "job.h"

/* Asks for the first of the job's endpoints. Each NEWS_RESERVED leads to the next. */
void startup_reserve(const struct job *job);
void startup_take_reservation(struct job *job, const struct packet *news);

/* Once it has them all. */
void startup_spawn(struct job *job, struct input *input);
