#include "base/stopwatch.h"

static void tick(struct stopwatch *stopwatch)
{
	uint64_t now = clock_now();

	stopwatch->elapsed +=
		now - stopwatch->last_tick - suspension_between(stopwatch->last_tick, now);
	stopwatch->last_tick = now;
}

static void *stopwatch_main(void *argument)
{
	struct stopwatch *stopwatch = argument;

	pthread_mutex_lock(&stopwatch->lock);
	while (!stopwatch->stopping) {
		tick(stopwatch);
		kvi_cond_wait_until(&stopwatch->changed, &stopwatch->lock,
				    stopwatch->last_tick + SUSPENSION_TICK);
	}
	pthread_mutex_unlock(&stopwatch->lock);
	return NULL;
}

int kvi_stopwatch_start(struct stopwatch *stopwatch)
{
	*stopwatch = (struct stopwatch){.last_tick = clock_now()};
	pthread_mutex_init(&stopwatch->lock, NULL);
	kvi_cond_init(&stopwatch->changed);

	int status =
		kvi_thread_start(&stopwatch->thread, "kvl-stopwatch", stopwatch_main, stopwatch);

	if (status)
		kvi_stopwatch_stop(stopwatch);
	return status;
}

uint64_t kvi_stopwatch_read(struct stopwatch *stopwatch)
{
	pthread_mutex_lock(&stopwatch->lock);
	tick(stopwatch);

	uint64_t elapsed = stopwatch->elapsed;

	pthread_mutex_unlock(&stopwatch->lock);
	return elapsed;
}

uint64_t kvi_stopwatch_due(struct stopwatch *stopwatch, uint64_t reading)
{
	if (reading == NEVER)
		return NEVER;

	uint64_t left = reading - min_u64(reading, kvi_stopwatch_read(stopwatch));

	return clock_now() + left;
}

void kvi_stopwatch_stop(struct stopwatch *stopwatch)
{
	pthread_mutex_lock(&stopwatch->lock);
	stopwatch->stopping = true;
	pthread_cond_signal(&stopwatch->changed);
	pthread_mutex_unlock(&stopwatch->lock);
	kvi_thread_join(&stopwatch->thread);
	pthread_cond_destroy(&stopwatch->changed);
	pthread_mutex_destroy(&stopwatch->lock);
}
