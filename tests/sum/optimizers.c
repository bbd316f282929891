#include "optimizers.h"

#include <math.h>

#include "trial.h"

static double clipped(const struct updater *updater, double value)
{
	return updater->clip ? fmax(-updater->clip, fmin(value, updater->clip)) : value;
}

static void average_moments(const struct updater *updater, double g, struct parameter *p)
{
	p->state[0] = updater->beta1 * p->state[0] + (1 - updater->beta1) * g;
	p->state[1] = updater->beta2 * p->state[1] + (1 - updater->beta2) * g * g;
}

static void mxnet_update(const struct updater *updater, double t, double sum, struct parameter *p)
{
	double lr = updater->learning_rate, wd = updater->weight_decay;
	double g = clipped(updater, updater->rescale * sum);

	if (updater->kind == KVL_UPDATE_SGD) {
		p->state[0] = updater->momentum * p->state[0] - lr * wd * p->weight - lr * g;
		p->weight += p->state[0];
	} else if (updater->kind == KVL_UPDATE_ADAM) {
		average_moments(updater, clipped(updater, updater->rescale * sum + wd * p->weight),
				p);
		lr *= sqrt(1 - pow(updater->beta2, t)) / (1 - pow(updater->beta1, t));
		p->weight -= lr * p->state[0] / (sqrt(p->state[1]) + updater->epsilon);
	} else {
		p->state[0] += g * g;
		p->weight -= lr * (g / sqrt(p->state[0] + updater->epsilon) + wd * p->weight);
	}
}

static void pytorch_update(const struct updater *updater, double t, double sum, struct parameter *p)
{
	double lr = updater->learning_rate, g = clipped(updater, updater->rescale * sum);

	if (updater->kind == KVL_UPDATE_ADAMW)
		p->weight *= 1 - lr * updater->weight_decay;
	else
		g += updater->weight_decay * p->weight;

	if (updater->kind == KVL_UPDATE_SGD) {
		p->state[0] = updater->momentum * p->state[0] + g;
		p->weight -= lr * p->state[0];
	} else if (updater->kind == KVL_UPDATE_ADAGRAD) {
		p->state[0] += g * g;
		p->weight -= lr * g / (sqrt(p->state[0]) + updater->epsilon);
	} else {
		average_moments(updater, g, p);
		p->weight -= lr * (p->state[0] / (1 - pow(updater->beta1, t))) /
			     (sqrt(p->state[1] / (1 - pow(updater->beta2, t))) + updater->epsilon);
	}
}

void reference_update(const struct updater *updater, uint64_t step, double sum, struct parameter *p)
{
	if (updater->kind == KVL_UPDATE_ASSIGN)
		p->weight = sum;
	else if (updater->kind == KVL_UPDATE_ADD)
		p->weight += sum;
	else if (updater->flags & KVL_UPDATER_PYTORCH)
		pytorch_update(updater, (double)step, sum, p);
	else
		mxnet_update(updater, (double)step, sum, p);
}

struct updater random_updater(unsigned form, uint64_t seed)
{
	/* Epsilons are large, so that one in the wrong place shows. */
	static const struct updater forms[FORM_COUNT] = {
		{.kind = KVL_UPDATE_ASSIGN},
		{.kind = KVL_UPDATE_ADD},
		{.kind = KVL_UPDATE_SGD},
		{KVL_UPDATE_SGD, KVL_UPDATER_PYTORCH, .momentum = 0},
		{KVL_UPDATE_SGD, .momentum = 0.9},
		{KVL_UPDATE_SGD, KVL_UPDATER_PYTORCH, .momentum = 0.9},
		{KVL_UPDATE_ADAM, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 0.01},
		{KVL_UPDATE_ADAM, KVL_UPDATER_PYTORCH, .beta1 = 0.8, .beta2 = 0.99,
		 .epsilon = 0.01},
		{KVL_UPDATE_ADAMW, KVL_UPDATER_PYTORCH, .beta1 = 0.9, .beta2 = 0.95,
		 .epsilon = 0.01},
		{KVL_UPDATE_ADAGRAD, .epsilon = 0.01},
		{KVL_UPDATE_ADAGRAD, KVL_UPDATER_PYTORCH, .epsilon = 0.01},
	};
	struct updater updater = forms[form];

	if (updater.kind == KVL_UPDATE_ASSIGN || updater.kind == KVL_UPDATE_ADD)
		return updater;
	updater.learning_rate = 0.003 * (double)(1 + next_random(&seed) % 10);
	updater.weight_decay = 0.1 * (double)(next_random(&seed) % 3);
	updater.rescale = 0.4 * (double)(next_random(&seed) % 4) - 0.2;
	updater.clip = 0.3 * (double)(next_random(&seed) % 3);
	return updater;
}
