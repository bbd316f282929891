/*
 * Every member sends each of its calls to every other, so all see the same calls, and reach the
 * same verdict with no further exchange. No buffer is written before that. A small input rides in
 * its call, and each member then has the whole result at the verdict.
 *
 * A member has at most CALL_WINDOW collectives under way, and none ends without everyone's call.
 * That bounds the calls that can come early, with no credits.
 */
#pragma once

#include "collective/op.h"

/* A new collective takes its place in the order. */
void kvi_call_issue(struct group_op *op);
/* Starts those that wait, as far as the window allows. After an error the group must fail. */
int kvi_calls_launch(kvl_group *group);

static inline bool member_has_call_due(const struct member *member)
{
	return member->calls_sent < member->group->launched;
}

/* The next that is due. False if the link has no room. */
bool kvi_call_send(struct member *member);
int kvi_call_take(struct member *from, const struct call *call, struct kvl_part payload);

/* The collective of that number, if it is under way. */
static inline struct group_op *call_find(const kvl_group *group, uint64_t number)
{
	struct group_op *op = group->window[number % CALL_WINDOW];

	return op && op->number == number ? op : NULL;
}

/*
 * The member will call no more. Fails the collectives that it hasn't called, now and later. They
 * name rank `first`, whose closing may have caused this one's, though its news is slower.
 */
void kvi_calls_end(struct member *closer, unsigned first);
/* When no op is left. */
void kvi_calls_forget(kvl_group *group);
