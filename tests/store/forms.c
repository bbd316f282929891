/* The updaters that the tests try, and what their settings should come to. */
#include "store.h"

void drift_one(double rate, uint64_t step, uint64_t position, double sum, struct parameter *p)
{
	p->state[0] += sum;
	p->state[1] += (double)(position % 7) / 16;
	p->weight -= rate * (p->state[0] / (double)step + p->state[1]);
}

double load_float(uint32_t dtype, const void *array, size_t index)
{
	return decode_float(dtype, element_bits(dtype, array, index));
}

static void store_float(uint32_t dtype, void *array, size_t index, double value)
{
	set_element_bits(dtype, array, index, encode_float(dtype, value));
}

static void drift(void *context, const struct kvl_update_call *call)
{
	uint32_t state_type = call->dtype == KVL_F64 ? KVL_F64 : KVL_F32;

	(void)context;
	for (size_t i = 0; i < call->count; i++) {
		struct parameter p = {load_float(call->dtype, call->value, i),
				      {load_float(state_type, call->state[0], i),
				       load_float(state_type, call->state[1], i)}};

		drift_one(call->updater->learning_rate, call->step, call->position + i,
			  load_float(call->dtype, call->sum, i), &p);
		store_float(call->dtype, call->value, i, p.weight);
		store_float(state_type, call->state[0], i, p.state[0]);
		store_float(state_type, call->state[1], i, p.state[1]);
	}
}

void register_drift(struct process *self)
{
	CHECK_OK(kvl_register_updater(self->node, DRIFT, 2, drift, NULL));
}

struct kvl_updater updater_form(unsigned form, uint64_t seed)
{
	if (form == FORM_COUNT)
		return *KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = DRIFT,
				    .learning_rate = 0.05 * (double)(1 + seed % 3));

	/* The custom one has no place among the kernels' forms. */
	struct updater updater = random_updater(form - (form > FORM_COUNT), seed);

	/* Steps large enough to show in a 16-bit weight. */
	return *KVL_UPDATER(.kind = updater.kind, .flags = updater.flags,
			    .learning_rate = 8 * updater.learning_rate,
			    .weight_decay = updater.weight_decay, .rescale = updater.rescale,
			    .clip = updater.clip, .momentum = updater.momentum,
			    .beta1 = updater.beta1, .beta2 = updater.beta2,
			    .epsilon = updater.epsilon,
			    .initial_accumulator = updater.initial_accumulator, .l1 = updater.l1,
			    .l2 = updater.l2, .beta = updater.beta);
}

static double or_default(double value, double fallback)
{
	return value != 0 ? value : fallback;
}

struct updater with_defaults(const struct kvl_updater *given)
{
	double adagrad_epsilon = given->flags ? 1e-10 : 1e-7;

	return (struct updater){
		.kind = given->kind ? given->kind : KVL_UPDATE_SGD,
		.flags = given->kind == KVL_UPDATE_ADAMW ? KVL_UPDATER_PYTORCH : given->flags,
		.learning_rate = given->learning_rate,
		.weight_decay = given->weight_decay,
		.rescale = or_default(given->rescale, 1),
		.clip = given->clip,
		.momentum = given->momentum,
		.beta1 = or_default(given->beta1, 0.9),
		.beta2 = or_default(given->beta2, 0.999),
		.epsilon = or_default(given->epsilon,
				      given->kind == KVL_UPDATE_ADAGRAD ? adagrad_epsilon : 1e-8),
		.initial_accumulator = given->initial_accumulator,
		.l1 = given->l1,
		.l2 = given->l2,
		.beta = given->beta,
	};
}
