/* Completion queues of exactly the size asked for, and their channels. */
#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "fabric.h"

enum { ENTRY_BYTES = 64, DOORBELL_BYTES = 4096 };

static struct comp_channel *channel_of(struct ibv_comp_channel *verbs)
{
	return container_of(verbs, struct comp_channel, verbs);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	if (device_refuses(context, FAULT_CREATE_COMP_CHANNEL))
		return NULL;

	struct comp_channel *channel = object_new(this_host(), COMP_CHANNEL, sizeof(*channel));

	context_of(context)->object.users++;
	signal_open(&channel->signal);
	channel->verbs = (struct ibv_comp_channel){.context = context, .fd = channel->signal.fd};
	return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	object_check_unused(&channel_of(channel)->object, __func__);
	signal_close(&channel_of(channel)->signal);
	context_of(channel->context)->object.users--;
	object_end(&channel_of(channel)->object);
	return release_status();
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	REQUIRE(cqe > 0 && cqe <= MAX_CQ_ENTRIES, "a completion queue of %d entries", cqe);
	REQUIRE(comp_vector >= 0 && comp_vector < context->num_comp_vectors,
		"there is no completion vector %d", comp_vector);
	if (!channel || channel_of(channel)->cq)
		UNMODELLED("a completion queue without a channel of its own");
	object_check(&channel_of(channel)->object, __func__);
	REQUIRE(channel->context == context, "a completion queue's channel is of another context");
	if (device_refuses(context, FAULT_CREATE_CQ))
		return NULL;

	struct cq *cq = object_new(this_host(), CQ, sizeof(*cq));

	if (!lock_memory(&cq->object, (uint64_t)cqe * ENTRY_BYTES + DOORBELL_BYTES)) {
		object_end(&cq->object);
		return NULL;
	}
	cq->verbs = (struct ibv_cq){context, channel, cq_context, .cqe = cqe};
	cq->ring = fabric_alloc((size_t)cqe * sizeof(*cq->ring));
	pthread_mutex_init(&cq->verbs.mutex, NULL);
	channel_of(channel)->cq = cq;
	channel_of(channel)->object.users++;
	return &cq->verbs;
}

static intptr_t drop_cq_events(void *subject)
{
	struct cq *cq = subject;

	drop_events(&context_of(cq->verbs.context)->async, &cq->object);
	return 0;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	on_card(drop_cq_events, cq_of(cq));
	object_check_unused(&cq_of(cq)->object, __func__);
	REQUIRE(!cq_of(cq)->events_owed,
		"ibv_destroy_cq would block for ever: %u completion events are unacknowledged",
		cq_of(cq)->events_owed);
	channel_of(cq->channel)->object.users--;
	object_end(&cq_of(cq)->object);
	return release_status();
}

static struct completion *entry_at(const struct cq *cq, uint64_t number)
{
	return &cq->ring[number % (unsigned)cq->verbs.cqe];
}

void add_completion(struct cq *cq, const struct completion *completion)
{
	if (cq->broken)
		return;
	REQUIRE(cq->added - cq->polled < (unsigned)cq->verbs.cqe,
		"a completion queue of %d entries overruns", cq->verbs.cqe);
	*entry_at(cq, cq->added) = *completion;
	cq->added++;
	if (atomic_exchange(&cq->armed, false))
		eventfd_write(channel_of(cq->verbs.channel)->signal.card_fd, 1);
}

/* The host holds the queue's mutex meanwhile. */
void purge_completions(struct cq *cq, const struct qp *qp)
{
	uint64_t kept = cq->polled;

	for (uint64_t number = cq->polled; number < cq->added; number++)
		if (entry_at(cq, number)->qp != qp)
			*entry_at(cq, kept++) = *entry_at(cq, number);
	cq->added = kept;
}

int poll_cq(struct ibv_cq *verbs, int count, struct ibv_wc *entries)
{
	struct cq *cq = cq_of(verbs);
	int found = 0;

	object_check(&cq->object, "ibv_poll_cq");
	cq->unpolled_armer = 0;
	if (strikes(FAULT_POLL_CQ))
		return -errno;
	pthread_mutex_lock(&verbs->mutex);
	for (; found < count && cq->polled < cq->added; cq->polled++) {
		entries[found++] = entry_at(cq, cq->polled)->wc;
		free_slots(entry_at(cq, cq->polled));
	}
	pthread_mutex_unlock(&verbs->mutex);
	return found;
}

int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
	struct cq *cq = cq_of(verbs);

	object_check(&cq->object, "ibv_req_notify_cq");
	if (solicited_only)
		UNMODELLED("solicited events");
	if (strikes(FAULT_REQ_NOTIFY_CQ))
		return errno;
	/* The worst moment for a completion: after the last poll, and too early for an event. */
	if (one_in(32))
		verbs_model_drain();
	if (one_in(32)) { /* an event with no completion behind it */
		eventfd_write(verbs->channel->fd, 1);
		return 0;
	}
	cq->armed_at = clock_now();
	cq->unpolled_armer = gettid();
	cq->armed = true;
	return 0;
}

static bool is_asleep(pid_t pid, pid_t thread)
{
	char line[512] = "";
	FILE *file = fopen(formatted("/proc/%d/task/%d/stat", pid, thread), "re");

	if (!file)
		return false;

	const char *name_end = fgets(line, sizeof(line), file) ? strrchr(line, ')') : NULL;

	fclose(file);
	return name_end && name_end[2] == 'S';
}

void check_for_lost_wakeup(const struct cq *cq, uint64_t now)
{
	pid_t thread = cq->unpolled_armer;

	if (thread && cq->armed && cq->polled < cq->added && now > cq->armed_at + SECOND &&
	    is_asleep(cq->object.host->pid, thread))
		REQUIRE(!cq->unpolled_armer, "a thread sleeps on a completion that came before it "
					     "armed the queue: it didn't poll again");
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	eventfd_t one;

	object_check(&channel_of(channel)->object, __func__);
	REQUIRE(fcntl(channel->fd, F_GETFL) & O_NONBLOCK, "%s on a blocking descriptor", __func__);
	if (strikes(FAULT_GET_CQ_EVENT) || eventfd_read(channel->fd, &one) < 0)
		return -1;
	*cq = &channel_of(channel)->cq->verbs;
	*cq_context = (*cq)->cq_context;
	REQUIRE(cq_of(*cq)->unpolled_armer != gettid(),
		"a thread waited for an event after arming the queue: it didn't poll again");
	cq_of(*cq)->events_owed++;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
	object_check(&cq_of(cq)->object, __func__);
	REQUIRE(nevents <= cq_of(cq)->events_owed, "%u completion events are acknowledged, of %u",
		nevents, cq_of(cq)->events_owed);
	cq_of(cq)->events_owed -= nevents;
}
