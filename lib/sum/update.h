/* One step of a built-in updater, as the kernels take it. */
#pragma once

#include "base/updater.h"

/*
 * Every kind and form is one of these, for a weight w, a gradient g and states m, v and h. The
 * optimizers, but for FTRL, subtract rate * direction from w.
 */
enum formula {
	FORMULA_ASSIGN,
	FORMULA_ADD,
	FORMULA_DESCENT,  /* along g */
	FORMULA_MOMENTUM, /* along m, an average of g */
	FORMULA_NESTEROV, /* along what m would become if the same g came again */
	FORMULA_ADAM,     /* along m / (sqrt(v) + epsilon), where v is an average of g * g */
	FORMULA_ADAGRAD,  /* along g / (sqrt(h + inner_epsilon) + epsilon), where h sums g * g */
	FORMULA_ROWWISE_ADAGRAD, /* along g / (sqrt(h) + epsilon), with one h for the row */
	FORMULA_FTRL,            /* solves for w; its rate is 1 / the learning rate */
};

/* What decay * w is added to. */
enum decay_target { DECAY_NOTHING, DECAY_UNCLIPPED_GRADIENT, DECAY_GRADIENT, DECAY_CHANGE };

/* Rounded once here, and not for every row. */
struct coefficient {
	double f64;
	float f32;
};

/* average = keep * average + gain * sample */
struct averaging {
	struct coefficient keep, gain;
};

struct update {
	enum formula formula;
	enum decay_target decay_target;
	bool clips;
	struct coefficient rescale, clip, decay, rate, epsilon, inner_epsilon;
	struct coefficient initial; /* stands in for a sum of squares that is 0 */
	struct coefficient l1, l2, beta;
	struct averaging gradients, squares;
};

/* `step` counts from 1. Assign and add are updates too, for a value with a master copy. */
void kvi_update_prepare(const struct updater *updater, uint64_t step, struct update *update);
