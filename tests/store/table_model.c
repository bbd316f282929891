#include "table_model.h"

#define CUSTOM "model"
#define GOLDEN UINT64_C(0x9e3779b97f4a7c15)
#define ID_FACTOR ((UINT64_C(1) << 40) + 1)

uint64_t table_model_id(const struct table_model *model, size_t number)
{
	return number == model->size - 1 ? UINT64_MAX : number * ID_FACTOR;
}

size_t table_model_number(const struct table_model *model, uint64_t id)
{
	size_t number = id == UINT64_MAX ? model->size - 1 : id / ID_FACTOR;

	if (number >= model->size || table_model_id(model, number) != id)
		FAIL("the id %#" PRIx64 " was never used", id);
	return number;
}

float table_model_round(const struct table_model *model, float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	if (model->spec.dtype == KVL_BF16)
		bits = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
	memcpy(&value, &bits, sizeof(bits));
	return value;
}

static uint64_t mix(uint64_t bits)
{
	bits -= GOLDEN;
	return next_random(&bits);
}

/* Makes it as if it had never been named, but for when it was removed. */
static void forget(struct table_model *model, size_t number, uint64_t step)
{
	struct model_row *row = &model->rows[number];
	uint64_t counter = mix(mix(model->spec.seed + GOLDEN) ^ table_model_id(model, number));

	*row = (struct model_row){.removed = row->exists ? step : row->removed};
	for (size_t column = 0; column < model->spec.count; column++) {
		double unit = (double)(next_random(&counter) >> 40) / (1 << 23) - 1;

		row->value[column] =
			table_model_round(model, (float)(unit * model->spec.init_range));
	}
}

void table_model_open(struct table_model *model, const struct kvl_key_spec *spec, size_t size)
{
	*model = (struct table_model){*spec, size, .rows = calloc(size, sizeof(*model->rows))};
	CHECK(model->rows && spec->count <= MODEL_MAX_WIDTH && spec->update == KVL_UPDATE_ADD);
	for (size_t number = 0; number < size; number++)
		forget(model, number, 0);
}

void table_model_copy(struct table_model *to, const struct table_model *from)
{
	struct model_row *rows = reallocarray(to->rows, from->size, sizeof(*rows));

	CHECK(rows);
	*to = *from;
	to->rows = memcpy(rows, from->rows, from->size * sizeof(*rows));
}

size_t table_model_count(const struct table_model *model)
{
	size_t count = 0;

	for (size_t number = 0; number < model->size; number++)
		count += model->rows[number].exists;
	return count;
}

/* It depends on all that an updater is told. Its products are exact, so fusing changes nothing. */
static void custom_step(uint64_t step, uint64_t id, float sum, float *value, float *first,
			float *second)
{
	*first += sum;
	*second = *second / 2 + (float)((step + id) % 8);
	*value += (*first - *second) / 4;
}

static void update_custom(void *context, const struct kvl_update_call *call)
{
	(void)context;
	for (size_t i = 0; i < call->count; i++)
		custom_step(call->step, call->position, ((const float *)call->sum)[i],
			    (float *)call->value + i, (float *)call->state[0] + i,
			    (float *)call->state[1] + i);
}

void table_model_register(struct process *self)
{
	CHECK_OK(kvl_register_updater(self->node, CUSTOM, 2, update_custom, NULL));
}

struct kvl_updater table_model_set_updater(struct table_model *model, enum model_updater updater)
{
	const struct kvl_updater settings[] = {
		[MODEL_ADD] = *KVL_UPDATER(.kind = KVL_UPDATE_ADD),
		[MODEL_ASSIGN] = *KVL_UPDATER(.kind = KVL_UPDATE_ASSIGN),
		[MODEL_MOMENTUM] = *KVL_UPDATER(.flags = KVL_UPDATER_PYTORCH, .learning_rate = 0.25,
						.momentum = 0.5),
		[MODEL_CUSTOM] = *KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = CUSTOM),
	};

	if (updater != model->updater) {
		for (size_t number = 0; number < model->size; number++)
			memset(model->rows[number].state, 0, sizeof(model->rows->state));
		model->updater = updater;
		model->updater_step = 0;
	}
	return settings[updater];
}

static void update(struct table_model *model, size_t number, const float *sum)
{
	struct model_row *row = &model->rows[number];

	row->written = model->step;
	if (!row->exists && ++row->pushes < model->spec.admit_after)
		return;
	row->exists = true;
	for (size_t i = 0; i < model->spec.count; i++) {
		if (model->updater == MODEL_ADD) {
			row->value[i] += sum[i];
		} else if (model->updater == MODEL_ASSIGN) {
			row->value[i] = sum[i];
		} else if (model->updater == MODEL_MOMENTUM) {
			row->state[0][i] = row->state[0][i] / 2 + sum[i];
			row->value[i] -= row->state[0][i] / 4;
		} else {
			custom_step(model->updater_step, table_model_id(model, number), sum[i],
				    &row->value[i], &row->state[0][i], &row->state[1][i]);
		}
	}
}

static bool has_expired(const struct table_model *model, const struct model_row *row)
{
	return model->spec.expire_after && (row->exists || row->pushes) &&
	       row->written + model->spec.expire_after <= model->step;
}

void table_model_push(struct table_model *model, const struct model_list *lists, size_t count)
{
	size_t width = model->spec.count;
	struct {
		bool named;
		float sum[MODEL_MAX_WIDTH];
	} *sums = calloc(model->size, sizeof(*sums));

	CHECK(sums);
	for (const struct model_list *list = lists; list < lists + count; list++) {
		for (size_t i = 0; i < list->count * width; i++) {
			sums[list->numbers[i / width]].named = true;
			sums[list->numbers[i / width]].sum[i % width] += list->values[i];
		}
	}
	model->step++;
	model->updater_step++;
	for (size_t number = 0; number < model->size; number++) {
		if (sums[number].named)
			update(model, number, sums[number].sum);
		else if (has_expired(model, &model->rows[number]))
			forget(model, number, model->step);
	}
	free(sums);
}

size_t table_model_states(const struct table_model *model)
{
	return model->updater == MODEL_CUSTOM ? 2 : model->updater == MODEL_MOMENTUM;
}

void table_model_set(struct table_model *model, const struct model_list *list, size_t plane)
{
	for (size_t i = 0; i < list->count; i++) {
		struct model_row *row = &model->rows[list->numbers[i]];

		row->exists = true;
		row->written = model->step + 1;
		memcpy(plane ? row->state[plane - 1] : row->value,
		       list->values + i * model->spec.count, model->spec.count * sizeof(float));
	}
}

void table_model_delete(struct table_model *model, const struct model_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		forget(model, list->numbers[i], model->step + 1);
}

void table_model_clear(struct table_model *model)
{
	model->cleared = max_u64(model->cleared, model->step + 1);
	for (size_t number = 0; number < model->size; number++)
		forget(model, number, model->step + 1);
}
