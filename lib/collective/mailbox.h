/*
 * Pairs sends with receives. A send makes an offer. A small message rides in that, under a credit
 * that bounds what its receiver may have to keep. Any other stays with its sender until a receive
 * accepts it, and is then a flow.
 */
#pragma once

#include "collective/op.h"

/* Of one tag and one member, oldest first: receives, offers, or sends that are held back. */
struct mailbox {
	struct tree_node node;
	struct tree *tree;
	struct list items;
};

/* A new send or receive. After an error the group must fail. */
int kvi_mailbox_issue(struct group_op *op);

/* For a send in OP_AWAITS_DEVICE: issues those of its peer and tag that can go. Likewise. */
int kvi_mailbox_release_sends(const struct group_op *held);

/* For the first of the member's `notices`. False if the link has no room. */
bool kvi_mailbox_send_notice(struct member *member);

static inline bool member_is_owed_message_credit(const struct member *member)
{
	return member->message_owed >= OFFER_CREDIT / 2;
}

int kvi_mailbox_take_offer(struct member *from, const struct peer_offer *made,
			   struct kvl_part payload);
int kvi_mailbox_take_accept(struct member *from, const struct peer_accept *accept);
/* The receive of that handle, if it awaits that member's data. */
struct group_op *kvi_mailbox_find_receive(const struct member *from, uint64_t handle);

/* As kvi_group_op_fail, for a send or a receive in any state. */
void kvi_mailbox_fail(struct group_op *op, int status, const char *reason);
/* A member has closed. Fails the sends and receives that can no longer be paired. */
void kvi_mailboxes_end(struct member *closer);
/* When no op is left. */
void kvi_mailboxes_forget(kvl_group *group);
