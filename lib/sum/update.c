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

static void decouple_decay(const struct updater *updater, struct update *update)
{
	update->decay_target = DECAY_CHANGE;
	update->decay = coefficient(updater->learning_rate * updater->weight_decay);
}

static void prepare_sgd(const struct updater *updater, bool pytorch, struct update *update)
{
	if (updater->momentum == 0) {
		update->formula = FORMULA_DESCENT;
		return;
	}
	update->formula =
		updater->flags & KVL_UPDATER_NESTEROV ? FORMULA_NESTEROV : FORMULA_MOMENTUM;
	/* MXNet's momentum is the change itself, with the learning rate in it. */
	update->gradients = averaging(updater->momentum, pytorch ? 1 : -updater->learning_rate);
	update->rate = coefficient(pytorch ? updater->learning_rate : -1);
}

static void prepare_adam(const struct updater *updater, bool pytorch, uint64_t step,
			 struct update *update)
{
	double root = sqrt(bias_correction(updater->beta2, step));

	update->formula = FORMULA_ADAM;
	update->gradients = averaging(updater->beta1, 1 - updater->beta1);
	update->squares = averaging(updater->beta2, 1 - updater->beta2);
	update->rate =
		coefficient(updater->learning_rate * root / bias_correction(updater->beta1, step));
	/* PyTorch divides each sqrt(v) by the root, which comes to the same. */
	update->epsilon = coefficient(pytorch ? updater->epsilon * root : updater->epsilon);
	if (updater->kind == KVL_UPDATE_ADAMW)
		decouple_decay(updater, update);
	else if (!pytorch)
		update->decay_target = DECAY_UNCLIPPED_GRADIENT;
}

static void prepare_adagrad(const struct updater *updater, bool pytorch, struct update *update)
{
	update->formula = FORMULA_ADAGRAD;
	if (pytorch) {
		update->epsilon = coefficient(updater->epsilon);
	} else {
		update->inner_epsilon = coefficient(updater->epsilon);
		decouple_decay(updater, update);
	}
}

static void prepare_rowwise_adagrad(const struct updater *updater, struct update *update)
{
	update->formula = FORMULA_ROWWISE_ADAGRAD;
	update->epsilon = coefficient(updater->epsilon);
	if (updater->flags & KVL_UPDATER_DECOUPLED_DECAY)
		decouple_decay(updater, update);
}

static void prepare_ftrl(const struct updater *updater, struct update *update)
{
	update->formula = FORMULA_FTRL;
	update->rate = coefficient(1 / updater->learning_rate);
	update->l1 = coefficient(updater->l1);
	update->l2 = coefficient(updater->l2);
	update->beta = coefficient(updater->beta);
}

void kvi_update_prepare(const struct updater *updater, uint64_t step, struct update *update)
{
	bool pytorch = updater->flags & KVL_UPDATER_PYTORCH || updater->kind == KVL_UPDATE_ADAMW;

	*update = (struct update){
		.formula = updater->kind == KVL_UPDATE_ADD ? FORMULA_ADD : FORMULA_ASSIGN,
		.decay_target = DECAY_GRADIENT,
		.clips = updater->clip != 0,
		.rescale = coefficient(updater->rescale),
		.clip = coefficient(updater->clip),
		.decay = coefficient(updater->weight_decay),
		.rate = coefficient(updater->learning_rate),
		.initial = coefficient(updater->initial_accumulator),
	};
	if (updater->kind == KVL_UPDATE_SGD)
		prepare_sgd(updater, pytorch, update);
	else if (updater->kind == KVL_UPDATE_ADAM || updater->kind == KVL_UPDATE_ADAMW)
		prepare_adam(updater, pytorch, step, update);
	else if (updater->kind == KVL_UPDATE_ADAGRAD)
		prepare_adagrad(updater, pytorch, update);
	else if (updater->kind == KVL_UPDATE_ROWWISE_ADAGRAD)
		prepare_rowwise_adagrad(updater, update);
	else if (updater->kind == KVL_UPDATE_FTRL)
		prepare_ftrl(updater, update);
	/* Not a product with 0, which would turn an infinite weight into a NaN. */
	if (updater->weight_decay == 0)
		update->decay_target = DECAY_NOTHING;
}
