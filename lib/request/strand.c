#include "request/strand.h"

void kvi_strands_init(struct strands *strands, struct node_lock *lock)
{
	*strands = (struct strands){.lock = lock};
	kvi_cond_init(&strands->changed);
	for (enum strand_id id = 0; id < STRAND_COUNT; id++) {
		strands->by_id[id].strands = strands;
		list_init(&strands->by_id[id].pending);
	}
}

void kvi_strands_stop(struct strands *strands)
{
	kvi_lock(strands->lock);
	strands->stopping = true;
	pthread_cond_broadcast(&strands->changed);
	lock_release(strands->lock);
	for (enum strand_id id = 0; id < STRAND_COUNT; id++)
		kvi_thread_join(&strands->by_id[id].thread);
}

void kvi_strands_destroy(struct strands *strands)
{
	pthread_cond_destroy(&strands->changed);
}

static void add(struct strands *strands, struct work *work)
{
	struct strand *strand = &strands->by_id[work->strand];

	work->state = work->strand == STRAND_SENDS ? WORK_RUNNING : WORK_AWAITS_TURN;
	work->declarations_before =
		work->is_checkpoint ? strands->by_id[STRAND_DECLARATIONS].posted : 0;
	list_append(&strand->pending, &work->node);
	strand->posted++;
	strands->count++;
}

void kvi_work_end(struct strands *strands, struct work *work, int status)
{
	list_remove(&work->node);
	strands->by_id[work->strand].ended++;
	strands->count--;
	if (work->strand != STRAND_SENDS && (strands->count || strands->stopping))
		pthread_cond_broadcast(&strands->changed);
	if (work->completion.target) {
		kvi_completion_finish(&work->completion, status, kvl_error(), 0);
		if (strands->wake)
			strands->wake(strands->context);
	}
	if (work->is_allocated)
		free(work);
}

static int run(struct strands *strands, struct work *work)
{
	work->state = WORK_RUNNING;
	lock_release(strands->lock);

	int status = work->run(work);

	kvi_lock(strands->lock);
	kvi_work_end(strands, work, status);
	return status;
}

static bool may_run(const struct strands *strands, const struct work *first)
{
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): an item leaves its list before it is freed */
	return first->state == WORK_AWAITS_TURN &&
	       strands->by_id[STRAND_DECLARATIONS].ended >= first->declarations_before;
}

static void *strand_main(void *argument)
{
	struct strand *strand = argument;
	struct strands *strands = strand->strands;

	kvi_lock(strands->lock);
	while (!strands->stopping || !list_empty(&strand->pending)) {
		if (!list_empty(&strand->pending) &&
		    may_run(strands, list_first(&strand->pending, struct work, node)))
			run(strands, list_first(&strand->pending, struct work, node));
		else
			pthread_cond_wait(&strands->changed, &strands->lock->mutex);
	}
	lock_release(strands->lock);
	return NULL;
}

int kvi_strands_reserve(struct strands *strands, enum strand_id id)
{
	static const char *const names[] = {"kvl-barriers", "kvl-declare", "kvl-queries"};
	struct strand *strand = &strands->by_id[id];

	if (strands->stopping)
		return kvi_fail(-ECANCELED, "the job has ended");
	if (id == STRAND_SENDS || strand->thread.running)
		return 0;
	return kvi_thread_start(&strand->thread, names[id], strand_main, strand);
}

void kvi_strands_post(struct strands *strands, struct list *posted)
{
	list_drain(struct work, work, posted, node) {
		add(strands, work);
		if (work->strand != STRAND_SENDS)
			pthread_cond_broadcast(&strands->changed);
	}
}

bool kvi_work_has_turn(const struct strands *strands, const struct work *work)
{
	return work->strand == STRAND_SENDS ||
	       (!strand_length(strands, work->strand) &&
		!(work->is_checkpoint && strand_length(strands, STRAND_DECLARATIONS)));
}

int kvi_work_run_here(struct strands *strands, struct work *work)
{
	add(strands, work);
	return run(strands, work);
}

static int refuse_handler(void)
{
	return kvi_fail(-EDEADLK, "a handler can't wait for what needs its own thread: a reply, "
				  "kvl_save or kvl_restore, or a barrier behind those; wait on "
				  "another thread");
}

/* Counts the work items of `target` that need the message thread, or are behind one that does. */
static size_t count_blocked(const struct list *list, const struct waitable *target, bool *behind)
{
	size_t count = 0;

	list_for_each(struct work, work, list, node) {
		*behind |= work->is_checkpoint;
		count += work->completion.target == target &&
			 (work->needs_messenger || (*behind && work->strand == STRAND_BARRIERS));
	}
	return count;
}

int kvi_strands_check_blocking(const struct strands *strands, const struct list *unposted)
{
	bool behind = false;

	if (!kvi_messenger_is_own_thread(strands->messenger))
		return 0;
	count_blocked(&strands->by_id[STRAND_BARRIERS].pending, NULL, &behind);
	return count_blocked(unposted, NULL, &behind) ? refuse_handler() : 0;
}

int kvi_strands_check_wait(const struct strands *strands, const struct waitable *awaited)
{
	bool behind = false;
	size_t blocked = 0;

	if (!kvi_messenger_is_own_thread(strands->messenger))
		return 0;
	for (enum strand_id id = 0; id < STRAND_COUNT; id++)
		blocked += count_blocked(&strands->by_id[id].pending, awaited, &behind);
	/* A request needs all of its ops, and a queue any one. */
	return blocked && (!awaited->is_queue || blocked == awaited->pending) ? refuse_handler()
									      : 0;
}

unsigned kvi_strands_owed(const struct strands *strands)
{
	unsigned count = 0;

	for (enum strand_id id = 0; id < STRAND_COUNT; id++)
		list_for_each(struct work, work, &strands->by_id[id].pending, node)
			count += work->completion.target != NULL;
	return count;
}

bool kvi_strands_is_own_thread(const struct strands *strands)
{
	for (enum strand_id id = 0; id < STRAND_SENDS; id++)
		if (pthread_equal(pthread_self(), strands->by_id[id].thread.id))
			return true;
	return false;
}
