/* SPDX-License-Identifier: Apache-2.0 */
/* Messages: for programs with server logic of their own. */
#ifndef KVLANE_MESSAGES_H
#define KVLANE_MESSAGES_H

#include "node.h"

struct kvl_part {
	const void *data;
	size_t bytes;
};

/* A request or a reply, as it arrives. Its parts are aligned to 16 bytes. */
struct kvl_message {
	uint32_t role; /* the sender's */
	int32_t rank;
	uint32_t to_role; /* in a joint job, which of this node's roles it is for */
	uint32_t part_count;
	const struct kvl_part *parts;
	uint64_t tag; /* a reply has its request's */
};

#define KVL_EVERY_RANK (-1)

struct kvl_envelope {
	uint32_t size;
	uint32_t roles; /* KVL_WORKERS, KVL_SERVERS, KVL_SCHEDULER, or several */
	int32_t rank;   /* within one role, or KVL_EVERY_RANK, which includes the sender */
	uint32_t part_count;
	const struct kvl_part *parts; /* at most 1024; the array is copied, the data is not */
	uint64_t tag;
	/* Optional. Runs on the message thread, for each reply, which is valid during the call. */
	void (*on_reply)(void *context, const struct kvl_message *reply);
	void *context;
	/* Optional. Runs there once the send is complete; kvl_error() explains a failure. */
	void (*on_done)(void *context, int status);
};

#ifdef __cplusplus
/* clang-format off */
#define KVL_ENVELOPE_INIT \
	{sizeof(struct kvl_envelope), 0, 0, 0, nullptr, 0, nullptr, nullptr, nullptr}
/* clang-format on */
#else
#define KVL_ENVELOPE(...) (&(struct kvl_envelope){.size = sizeof(struct kvl_envelope), __VA_ARGS__})
#endif

/*
 * Sends a request from any role. It is complete when every destination has replied, and the parts
 * are the library's until then. Requests from one node to another are handled in the order sent.
 * With request NULL it blocks, which the message thread can't: -EDEADLK. With on_done, request must
 * be NULL and the call returns at once; if with 0, on_done runs once, before kvl_close ends.
 *
 * -ENOTCONN if the one worker addressed has left, or one leaves without replying; -ENOSYS from a
 * node that serves with no handler; -ENOMEM if a node has no memory for the request or its reply.
 */
KVL_API int kvl_send(kvl_node *node, const struct kvl_envelope *envelope, kvl_request *request);

/*
 * Sets this node's handler, once; requests wait for it until kvl_serve or kvl_close. It runs on the
 * node's one message thread, and owns the request until it gives it to kvl_reply.
 */
KVL_API int kvl_on_message(kvl_node *node,
			   void (*handler)(void *context, struct kvl_message *request),
			   void *context);

/*
 * Answers a request, at any time and from any thread, and frees it unless the arguments are bad.
 * The parts are copied, and may be the request's own. It never blocks.
 */
KVL_API int kvl_reply(kvl_node *node, struct kvl_message *request, const struct kvl_part *parts,
		      size_t count);

/*
 * As kvl_reply, but large parts are sent from where they are, so the data must stay as it is until
 * `release` runs. If the call returns 0 it does so once, on the message thread; otherwise never.
 */
KVL_API int kvl_reply_in_place(kvl_node *node, struct kvl_message *request,
			       const struct kvl_part *parts, size_t count,
			       void (*release)(void *context), void *context);

/*
 * Keeps the data of a request or a reply where it is, past kvl_reply, on_reply and even kvl_close,
 * until kvl_release. The keeper may write to it. The message itself ends as it would have.
 */
KVL_API int kvl_keep(const struct kvl_message *message, kvl_kept **kept);

/* Undoes one kvl_keep. NULL is allowed. */
KVL_API void kvl_release(kvl_kept *kept);

#endif
