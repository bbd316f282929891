/*
 * A worker may be a tree of processes. The signal goes to those that have a node open and to their
 * wrappers, and spares the helpers that a save needs, such as data loaders or the reader of a
 * pipeline. Where no node is open, all of the worker's processes get it.
 */
#include "preemption.h"

#include <signal.h>

#include "descendants.h"

enum family { FAMILY_ORPHAN, FAMILY_WORKER, FAMILY_SERVICE };

struct candidate {
	size_t root; /* the ancestor that is our own child */
	enum family family;
	bool leads_to_node, is_awaited;
};

static enum family family_of(pid_t root, const struct child *children, int count)
{
	for (int i = 0; i < count; i++)
		if (children[i].pid == root)
			return children[i].flags & SPAWN_SHIELDED ? FAMILY_SERVICE : FAMILY_WORKER;
	return FAMILY_ORPHAN;
}

bool preemption_awaits(const struct preemption *preemption, pid_t pid)
{
	for (size_t i = 0; i < preemption->awaited_count; i++)
		if (preemption->awaited[i] == pid)
			return true;
	return false;
}

static bool is_chosen(const struct candidate *candidates, size_t index)
{
	const struct candidate *own = &candidates[index];

	return own->leads_to_node || own->is_awaited ||
	       (own->family == FAMILY_WORKER && !candidates[own->root].leads_to_node);
}

/* False if the processes can't be listed. */
static bool choose(struct preemption *preemption, const struct child *children, int child_count)
{
	struct descendant *descendants;
	size_t count = descendants_list(&descendants);
	struct candidate *candidates = count ? calloc(count, sizeof(*candidates)) : NULL;
	pid_t *chosen = candidates ? calloc(count, sizeof(*chosen)) : NULL;
	size_t chosen_count = 0;

	for (size_t i = 0; chosen && i < count; i++) {
		struct candidate *own = &candidates[i];
		bool is_root = descendants[i].above == i;

		own->root = is_root ? i : candidates[descendants[i].above].root;
		own->family = is_root ? family_of(descendants[i].pid, children, child_count)
				      : candidates[own->root].family;
		own->is_awaited = preemption_awaits(preemption, descendants[i].pid);
		if (own->family == FAMILY_SERVICE || !process_has_node(descendants[i].pid))
			continue;
		for (size_t at = i; !candidates[at].leads_to_node; at = descendants[at].above)
			candidates[at].leads_to_node = true;
	}
	for (size_t i = 0; chosen && i < count; i++)
		if (is_chosen(candidates, i))
			chosen[chosen_count++] = descendants[i].pid;
	free(candidates);
	free(descendants);
	if (!chosen)
		return false;
	free(preemption->awaited);
	preemption->awaited = chosen;
	preemption->awaited_count = chosen_count;
	return true;
}

static bool is_running_worker(const struct child *child)
{
	return child->pid && !(child->flags & SPAWN_SHIELDED);
}

static void notify(pid_t pid, int signal_number)
{
	kill(pid, signal_number);
	kill(pid, SIGCONT); /* one that is stopped couldn't act on it */
}

void preemption_deliver(struct preemption *preemption, int signal_number,
			const struct child *children, int count)
{
	if (preemption->delivered & 1U << signal_number)
		return;
	preemption->delivered |= 1U << signal_number;
	if (choose(preemption, children, count)) {
		for (size_t i = 0; i < preemption->awaited_count; i++)
			notify(preemption->awaited[i], signal_number);
		return;
	}
	for (int i = 0; i < count; i++)
		if (is_running_worker(&children[i]))
			notify(children[i].pid, signal_number);
}

bool preemption_is_over(const struct preemption *preemption, const struct child *children,
			int count)
{
	for (int i = 0; i < count; i++)
		if (is_running_worker(&children[i]))
			return false;
	for (size_t i = 0; i < preemption->awaited_count; i++)
		if (process_runs(preemption->awaited[i]))
			return false;
	return true;
}
