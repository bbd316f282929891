/* What the tests of elastic jobs share. */
#pragma once

#include "support.h"

/* Memory that a lane reaches only through this process's CPU, so stopping it stalls a round. */
static inline uint32_t *streamed_words(size_t bytes, uint32_t step)
{
	uint32_t *words = malloc(bytes);

	CHECK(words);
	fill_words(words, bytes, step);
	return words;
}

/* Returns once the one lane has everything that this worker sent before. */
static inline void reach_lane(struct process *self)
{
	uint32_t word;

	CHECK_OK(kvl_pull(declare_words(self, "probe", 4, KVL_MODE_ASYNC), &word, 4, NULL));
}

static inline void await_death(struct process *self)
{
	job_post(self->job, "doomed");
	job_await(self->job, "never", 1);
}

static inline struct process *worker_of(struct job *job, int rank)
{
	return job_process(job, KVL_ROLE_WORKER, rank);
}
