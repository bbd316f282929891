#include "optimizers.h"

#include <math.h>

#include "trial.h"

static double clipped(const struct rule *rule, double value)
{
	return rule->clip ? fmax(-rule->clip, fmin(value, rule->clip)) : value;
}

static void average_moments(const struct rule *rule, double g, struct parameter *p)
{
	p->state[0] = rule->beta1 * p->state[0] + (1 - rule->beta1) * g;
	p->state[1] = rule->beta2 * p->state[1] + (1 - rule->beta2) * g * g;
}

static void mxnet_update(const struct rule *rule, double t, double sum, struct parameter *p)
{
	double lr = rule->learning_rate, wd = rule->weight_decay;
	double g = clipped(rule, rule->rescale * sum);

	if (rule->kind == KVL_UPDATE_SGD) {
		p->state[0] = rule->momentum * p->state[0] - lr * wd * p->weight - lr * g;
		p->weight += p->state[0];
	} else if (rule->kind == KVL_UPDATE_ADAM) {
		average_moments(rule, clipped(rule, rule->rescale * sum + wd * p->weight), p);
		lr *= sqrt(1 - pow(rule->beta2, t)) / (1 - pow(rule->beta1, t));
		p->weight -= lr * p->state[0] / (sqrt(p->state[1]) + rule->epsilon);
	} else {
		p->state[0] += g * g;
		p->weight -= lr * (g / sqrt(p->state[0] + rule->epsilon) + wd * p->weight);
	}
}

static void pytorch_update(const struct rule *rule, double t, double sum, struct parameter *p)
{
	double lr = rule->learning_rate, g = clipped(rule, rule->rescale * sum);

	if (rule->kind == KVL_UPDATE_ADAMW)
		p->weight *= 1 - lr * rule->weight_decay;
	else
		g += rule->weight_decay * p->weight;

	if (rule->kind == KVL_UPDATE_SGD) {
		p->state[0] = rule->momentum * p->state[0] + g;
		p->weight -= lr * p->state[0];
	} else if (rule->kind == KVL_UPDATE_ADAGRAD) {
		p->state[0] += g * g;
		p->weight -= lr * g / (sqrt(p->state[0]) + rule->epsilon);
	} else {
		average_moments(rule, g, p);
		p->weight -= lr * (p->state[0] / (1 - pow(rule->beta1, t))) /
			     (sqrt(p->state[1] / (1 - pow(rule->beta2, t))) + rule->epsilon);
	}
}

void reference_update(const struct rule *rule, uint64_t step, double sum, struct parameter *p)
{
	if (rule->kind == KVL_UPDATE_ASSIGN)
		p->weight = sum;
	else if (rule->kind == KVL_UPDATE_ADD)
		p->weight += sum;
	else if (rule->flags & KVL_UPDATER_PYTORCH)
		pytorch_update(rule, (double)step, sum, p);
	else
		mxnet_update(rule, (double)step, sum, p);
}

struct rule random_rule(unsigned form, uint64_t seed)
{
	/* Epsilons are large, so that one in the wrong place shows. */
	static const struct rule forms[FORM_COUNT] = {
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
	struct rule rule = forms[form];

	if (rule.kind == KVL_UPDATE_ASSIGN || rule.kind == KVL_UPDATE_ADD)
		return rule;
	rule.learning_rate = 0.003 * (double)(1 + next_random(&seed) % 10);
	rule.weight_decay = 0.1 * (double)(next_random(&seed) % 3);
	rule.rescale = 0.4 * (double)(next_random(&seed) % 4) - 0.2;
	rule.clip = 0.3 * (double)(next_random(&seed) % 3);
	return rule;
}
