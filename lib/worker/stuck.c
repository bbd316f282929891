/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Tells the scheduler when this worker can do nothing until another does; see cluster/deadlock.c.
 *
 * Any thread may make any call, so that is certain only if the thread which waits is the program's
 * only one, or the program has said that no other will call.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "worker/state.h"

/* Threads come and go slowly, and counting them takes system calls. */
#define RECOUNT_PERIOD (2 * SECOND)

static bool is_ours(DIR *threads, const char *id)
{
	char path[NAME_MAX + 8], name[4];

	snprintf(path, sizeof(path), "%s/comm", id);

	int fd = openat(dirfd(threads), path, O_RDONLY | O_CLOEXEC);
	bool ours = fd >= 0 && read(fd, name, sizeof(name)) == sizeof(name) &&
		    memcmp(name, "kvl-", sizeof(name)) == 0;

	if (fd >= 0)
		close(fd);
	return ours;
}

/* A thread inherits its name, so if the caller's looks like ours, the others' prove nothing. */
static bool is_only_thread(void)
{
	DIR *threads = opendir("/proc/self/task");
	unsigned count = 0;
	bool has_caller = false;

	if (!threads)
		return false;
	/* NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own */
	for (const struct dirent *entry; count < 2 && (entry = readdir(threads));) {
		if (entry->d_name[0] == '.' || is_ours(threads, entry->d_name))
			continue;
		count++;
		has_caller |= strtol(entry->d_name, NULL, 10) == gettid();
	}
	closedir(threads);
	return count == 1 && has_caller;
}

/* False if anything is on its way that needs no other worker. */
static bool count_requests(const struct worker *worker, uint64_t *requests)
{
	list_for_each(struct op, op, &worker->pending, age_node) {
		list_for_each(struct piece, piece, &op->pieces, op_node) {
			if (piece->state != PIECE_NEW && piece->state != PIECE_SENT &&
			    piece->state != PIECE_DONE)
				return false;
			*requests += piece->state == PIECE_SENT;
		}
	}
	return worker->lease != LEASE_WANTED;
}

static void report(struct worker *worker, bool in_barrier)
{
	struct control_message message = {.type = CONTROL_STUCK,
					  .stuck = {.is_stuck = true, .in_barrier = in_barrier}};

	if (!count_requests(worker, &message.stuck.requests) ||
	    !(in_barrier || message.stuck.requests))
		return;
	if (!in_barrier) {
		const struct op *oldest = list_first(&worker->pending, struct op, age_node);

		snprintf(message.text, sizeof(message.text), "a %s of key \"%s\"",
			 kvi_op_name(oldest->args.kind), oldest->args.key->spec.name);
	}
	worker->is_stuck = true;
	kvi_control_post(worker->control, &message);
}

uint64_t kvi_worker_look_if_stuck(struct worker *worker, bool in_barrier, uint64_t now)
{
	if (now < worker->next_look)
		return worker->next_look;
	worker->next_look = now + STUCK_PATIENCE;
	/* A message's handler or callback may make calls too. */
	if (worker->is_stuck || worker->listening || worker->failure.status || worker->retired)
		return worker->next_look;
	if (worker->has_sole_caller || is_only_thread())
		report(worker, in_barrier);
	else
		worker->next_look = now + RECOUNT_PERIOD;
	return worker->next_look;
}

void kvi_worker_retract_stuck(struct worker *worker)
{
	worker->is_stuck = false;
	kvi_control_post(worker->control, &(struct control_message){.type = CONTROL_STUCK});
}

void kvi_worker_confirm_paused(struct worker *worker, const struct control_message *echo)
{
	if (worker->gathering && !worker->handler_moved &&
	    (worker->handler_waits || !kvi_messenger_is_busy(worker->messenger)))
		kvi_control_post(worker->control, echo);
	worker->handler_moved = false;
}

void kvi_worker_waits_in_barrier(struct worker *worker)
{
	kvi_worker_lock(worker);
	kvi_worker_look_if_stuck(worker, true, clock_now());
	worker_unlock(worker);
}

void kvi_worker_set_sole_caller(struct worker *worker, bool on)
{
	kvi_worker_lock(worker);
	worker->has_sole_caller = on;
	worker->next_look = 0;
	worker_note_progress(worker);
	worker_unlock(worker);
}
