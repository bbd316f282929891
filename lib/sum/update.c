/* Reduces an updater's kind, form and settings to a formula and its coefficients. */
#include "sum/update.h"

#include <math.h>

static struct coefficient coefficient(double value)
{
	return (struct coefficient){value, (float)value};
}

static struct averaging averaging(double keep, double gain)
{
	return (struct averaging){coefficient(keep), coefficient(gain)};
}

/* 1 - beta^step, by squaring: the last bit of pow differs between C libraries. */
static double bias_correction(double beta, uint64_t step)
{
	double power = 1;

	for (; step; step >>= 1) {
		if (beta < 0x1p-64)
			return 1; /* as it would round to, after a slow way through the denormals */
		if (step & 1)
			power *= beta;
		beta *= beta;
	}
	return 1 - power;
}

static void decouple_decay(const struct rule *rule, struct update *update)
{
	update->decay_target = DECAY_CHANGE;
	update->decay = coefficient(rule->learning_rate * rule->weight_decay);
}

static void prepare_sgd(const struct rule *rule, bool pytorch, struct update *update)
{
	if (rule->momentum == 0) {
		update->formula = FORMULA_DESCENT;
		return;
	}
	update->formula = FORMULA_MOMENTUM;
	/* MXNet's momentum is the change itself, with the learning rate in it. */
	update->gradients = averaging(rule->momentum, pytorch ? 1 : -rule->learning_rate);
	update->rate = coefficient(pytorch ? rule->learning_rate : -1);
}

static void prepare_adam(const struct rule *rule, bool pytorch, uint64_t step,
			 struct update *update)
{
	double root = sqrt(bias_correction(rule->beta2, step));

	update->formula = FORMULA_ADAM;
	update->gradients = averaging(rule->beta1, 1 - rule->beta1);
	update->squares = averaging(rule->beta2, 1 - rule->beta2);
	update->rate = coefficient(rule->learning_rate * root / bias_correction(rule->beta1, step));
	/* PyTorch divides each sqrt(v) by the root, which comes to the same. */
	update->epsilon = coefficient(pytorch ? rule->epsilon * root : rule->epsilon);
	if (rule->kind == KVL_UPDATE_ADAMW)
		decouple_decay(rule, update);
	else if (!pytorch)
		update->decay_target = DECAY_UNCLIPPED_GRADIENT;
}

static void prepare_adagrad(const struct rule *rule, bool pytorch, struct update *update)
{
	update->formula = FORMULA_ADAGRAD;
	if (pytorch) {
		update->epsilon = coefficient(rule->epsilon);
	} else {
		update->inner_epsilon = coefficient(rule->epsilon);
		decouple_decay(rule, update);
	}
}

void kvi_update_prepare(const struct rule *rule, uint64_t step, struct update *update)
{
	bool pytorch = rule->flags & KVL_UPDATER_PYTORCH || rule->kind == KVL_UPDATE_ADAMW;

	*update = (struct update){
		.formula = rule->kind == KVL_UPDATE_ADD ? FORMULA_ADD : FORMULA_ASSIGN,
		.decay_target = DECAY_GRADIENT,
		.clips = rule->clip != 0,
		.rescale = coefficient(rule->rescale),
		.clip = coefficient(rule->clip),
		.decay = coefficient(rule->weight_decay),
		.rate = coefficient(rule->learning_rate),
	};
	if (rule->kind == KVL_UPDATE_SGD)
		prepare_sgd(rule, pytorch, update);
	else if (rule->kind == KVL_UPDATE_ADAM || rule->kind == KVL_UPDATE_ADAMW)
		prepare_adam(rule, pytorch, step, update);
	else if (rule->kind == KVL_UPDATE_ADAGRAD)
		prepare_adagrad(rule, pytorch, update);
	/* Not a product with 0, which would turn an infinite weight into a NaN. */
	if (rule->weight_decay == 0)
		update->decay_target = DECAY_NOTHING;
}
