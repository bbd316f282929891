/* SPDX-License-Identifier: Apache-2.0 */
/* Updaters: optimizers that run on the servers. */
#ifndef KVLANE_UPDATERS_H
#define KVLANE_UPDATERS_H

#include "keys.h"

/* PyTorch's form of SGD, Adam or AdaGrad, where the default is MXNet's. AdamW is PyTorch's. */
#define KVL_UPDATER_PYTORCH 1u
/* SGD's momentum is Nesterov's: MXNet's NAG, or in PyTorch's form its nesterov=True. */
#define KVL_UPDATER_NESTEROV 2u
/* Row-wise AdaGrad's weight decay shrinks the weights, and is no part of the gradient. */
#define KVL_UPDATER_DECOUPLED_DECAY 4u

/* docs/updaters.md has the formulas. The gradient is the sum or mean, rescaled and then clipped. */
struct kvl_updater {
	uint32_t size, flags;
	uint32_t kind, reserved; /* enum kvl_update; the default is KVL_UPDATE_SGD */
	const char *name;        /* KVL_UPDATE_CUSTOM: as the servers registered it */
	double learning_rate;
	double weight_decay; /* all but FTRL */
	double rescale;      /* default 1 */
	double clip;         /* to [-clip, clip]; 0 is none */
	double momentum;     /* SGD */
	double beta1, beta2; /* Adam and AdamW; defaults 0.9 and 0.999 */
	double epsilon;      /* default 1e-8; AdaGrad's is 1e-7, and 1e-10 in PyTorch's form */

	double initial_accumulator; /* both AdaGrads and FTRL: the sum of squares starts from it */
	double l1, l2, beta;        /* FTRL */
};

#ifdef __cplusplus
/* clang-format off */
#define KVL_UPDATER_INIT \
	{sizeof(struct kvl_updater), 0, 0, 0, nullptr, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
/* clang-format on */
#else
#define KVL_UPDATER(...) (&(struct kvl_updater){.size = sizeof(struct kvl_updater), __VA_ARGS__})
#endif

/*
 * Sets how the key's later pushes change its value. The struct is copied. On a sync key this is a
 * round: every member gives the same settings at the same point among its pushes, or all get
 * -EINVAL and nothing changes. On an async key the last call, by any worker, holds for all.
 *
 * New settings of the same updater keep its state and step count; another updater starts afresh.
 * -ENOMEM, and nothing changes, if a server has no room for that state.
 *
 * Optimizers need a floating-point key. -ENOENT names a server that lacks a custom updater; the
 * first use of each name blocks until the servers have registered it or called kvl_serve. As
 * KVL_OP_SET_UPDATER it doesn't block: the op waits instead, and later ops on the key behind it.
 * A message handler can't make a first use, or issue an op behind one: -EDEADLK.
 */
KVL_API int kvl_set_updater(kvl_key *key, const struct kvl_updater *updater, kvl_request *request);

/* A part of a value, or one row, for a custom updater. All of it is valid during the call only. */
struct kvl_update_call {
	const char *key;
	const struct kvl_updater *updater; /* as given, with defaults filled in */
	uint64_t step;                     /* of the key, from 1 */
	uint64_t position;                 /* the first element's index, or the row's id */
	uint64_t count;                    /* of elements */
	const void *sum;                   /* or the mean; neither rescaled nor clipped */
	void *value;
	void *state[2];           /* as many as registered: float, or double for an f64 key */
	uint32_t dtype, reserved; /* of sum and value: the key's, or KVL_F32 with a master copy */
};

/*
 * On each server before kvl_serve, or on each worker of a joint job. `states` is 0, 1 or 2 numbers
 * to keep for each element; they start at zero and are in checkpoints. The function runs on the
 * lanes' threads, on several at once, and must not block or call this library.
 *
 * -EEXIST if the name is taken.
 */
KVL_API int kvl_register_updater(kvl_node *node, const char *name, unsigned states,
				 void (*update)(void *context, const struct kvl_update_call *call),
				 void *context);

#endif
