/* An intrusive, circular, doubly linked list. An entry that is on no list points to itself. */
#pragma once

#include "base/util.h"

struct list {
	struct list *next, *prev;
};

static inline void list_init(struct list *list)
{
	list->next = list->prev = list;
}

static inline bool list_empty(const struct list *list)
{
	return list->next == list;
}

static inline void list_append(struct list *list, struct list *entry)
{
	entry->next = list;
	entry->prev = list->prev;
	list->prev->next = entry;
	list->prev = entry;
}

/* Harmless on an entry that is on no list. */
static inline void list_remove(struct list *entry)
{
	entry->prev->next = entry->next;
	entry->next->prev = entry->prev;
	list_init(entry);
}

/* Takes the first entry off a list that isn't empty. */
static inline struct list *list_shift(struct list *list)
{
	struct list *first = list->next;

	list->next = first->next;
	first->next->prev = list;
	list_init(first);
	return first;
}

/* Moves every entry to `to`, which need not be initialised. */
static inline void list_move_all(struct list *to, struct list *from)
{
	list_init(to);
	if (list_empty(from))
		return;
	*to = *from;
	to->next->prev = to->prev->next = to;
	list_init(from);
}

#define list_first(list, type, member) container_of((list)->next, type, member)

/* NOLINTBEGIN(bugprone-macro-parentheses): they declare variables */

/* The body may remove `item`, but no other entry. */
#define list_for_each(type, item, list, member)                                                    \
	for (type *item = list_first(list, type, member), *item##_next;                            \
	     &item->member != (list) &&                                                            \
	     (item##_next = list_first(&item->member, type, member), true);                        \
	     item = item##_next)

/* Takes each entry off the list before the body sees it. */
#define list_drain(type, item, list, member)                                                       \
	for (type * item;                                                                          \
	     !list_empty(list) && (item = container_of(list_shift(list), type, member), true);)

/* NOLINTEND(bugprone-macro-parentheses) */
