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

static void accumulate(const struct updater *updater, double square, double *h)
{
	*h = (*h == 0 ? updater->initial_accumulator : *h) + square;
}

static void ftrl_update(const struct updater *updater, double sum, struct parameter *p)
{
	double lr = updater->learning_rate, g = clipped(updater, updater->rescale * sum);
	double *z = &p->state[0], *n = &p->state[1];

	accumulate(updater, 0, n);
	*z += g - p->weight * (sqrt(*n + g * g) - sqrt(*n)) / lr;
	*n += g * g;
	p->weight = fabs(*z) <= updater->l1
			    ? 0
			    : (copysign(updater->l1, *z) - *z) /
				      ((updater->beta + sqrt(*n)) / lr + updater->l2);
}

static void mxnet_update(const struct updater *updater, double t, double sum, struct parameter *p)
{
	double lr = updater->learning_rate, wd = updater->weight_decay;
	double g = clipped(updater, updater->rescale * sum);

	if (updater->flags & KVL_UPDATER_NESTEROV) {
		double kept = updater->momentum * p->state[0];

		p->state[0] = kept - lr * (g + wd * p->weight);
		p->weight += (updater->momentum + 1) * p->state[0] - kept;
	} else if (updater->kind == KVL_UPDATE_SGD) {
		p->state[0] = updater->momentum * p->state[0] - lr * wd * p->weight - lr * g;
		p->weight += p->state[0];
	} else if (updater->kind == KVL_UPDATE_ADAM) {
		average_moments(updater, clipped(updater, updater->rescale * sum + wd * p->weight),
				p);
		lr *= sqrt(1 - pow(updater->beta2, t)) / (1 - pow(updater->beta1, t));
		p->weight -= lr * p->state[0] / (sqrt(p->state[1]) + updater->epsilon);
	} else {
		accumulate(updater, g * g, &p->state[0]);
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
		p->weight -= lr * (updater->flags & KVL_UPDATER_NESTEROV
					   ? g + updater->momentum * p->state[0]
					   : p->state[0]);
	} else if (updater->kind == KVL_UPDATE_ADAGRAD) {
		accumulate(updater, g * g, &p->state[0]);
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
	else if (updater->kind == KVL_UPDATE_FTRL)
		ftrl_update(updater, sum, p);
	else if (updater->flags & KVL_UPDATER_PYTORCH)
		pytorch_update(updater, (double)step, sum, p);
	else
		mxnet_update(updater, (double)step, sum, p);
}

void reference_update_row(const struct updater *updater, const double *sums, struct parameter *row,
			  size_t width)
{
	double lr = updater->learning_rate, wd = updater->weight_decay, squares = 0;
	bool decoupled = updater->flags & KVL_UPDATER_DECOUPLED_DECAY;

	for (size_t j = 0; j < width; j++)
		squares += pow(clipped(updater, updater->rescale * sums[j]) +
				       (decoupled ? 0 : wd * row[j].weight),
			       2);
	accumulate(updater, squares / (double)width, &row->state[0]);

	double rate = lr / (sqrt(row->state[0]) + updater->epsilon);

	for (size_t j = 0; j < width; j++)
		row[j].weight = (1 - (decoupled ? lr : rate) * wd) * row[j].weight -
				rate * clipped(updater, updater->rescale * sums[j]);
}

struct updater random_updater(unsigned form, uint64_t seed)
{
	/* Epsilons are large, so that one in the wrong place shows. */
	static const struct updater forms[FORM_COUNT + ROWWISE_FORMS] = {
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
		{KVL_UPDATE_ADAGRAD, KVL_UPDATER_PYTORCH, .epsilon = 0.01,
		 .initial_accumulator = 0.1},
		{KVL_UPDATE_SGD, KVL_UPDATER_NESTEROV, .momentum = 0.9},
		{KVL_UPDATE_SGD, KVL_UPDATER_NESTEROV | KVL_UPDATER_PYTORCH, .momentum = 0.8},
		{KVL_UPDATE_FTRL, .learning_rate = 0.2, .initial_accumulator = 0.1, .l1 = 0.15,
		 .l2 = 0.4, .beta = 0.7},
		{KVL_UPDATE_ROWWISE_ADAGRAD, .epsilon = 0.01},
		{KVL_UPDATE_ROWWISE_ADAGRAD, KVL_UPDATER_DECOUPLED_DECAY, .epsilon = 0.01,
		 .initial_accumulator = 0.1},
	};
	struct updater updater = forms[form];

	if (updater.kind == KVL_UPDATE_ASSIGN || updater.kind == KVL_UPDATE_ADD)
		return updater;
	updater.learning_rate += 0.003 * (double)(1 + next_random(&seed) % 10);
	updater.weight_decay = 0.1 * (double)(next_random(&seed) % 3);
	updater.rescale = 0.4 * (double)(next_random(&seed) % 4) - 0.2;
	updater.clip = 0.3 * (double)(next_random(&seed) % 3);
	if (updater.kind == KVL_UPDATE_FTRL)
		updater.weight_decay = 0;
	return updater;
}
