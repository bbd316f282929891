#include "store/tensor.h"

#include "base/error.h"
#include "store/table.h"
#include "wire/record.h"

static int create_value(struct tensor *tensor, struct arena *arena)
{
	uint64_t units = dtype_count(tensor->spec.dtype, tensor->span.bytes);

	if (!kvi_tensor_charge(tensor, tensor->plane_set, units, "a value"))
		return -ENOMEM;

	int status = kvi_arena_alloc(arena, VERSION_OFFSET + tensor->span.bytes, &tensor->block);

	if (status) {
		kvi_tensor_charge(tensor, 0, 0, NULL);
		return kvi_fail(status, "%s; %s", kvl_error(),
				kvi_budget_text(tensor->home.budget).text);
	}
	tensor->version = (uint64_t *)tensor->block.start;
	*tensor->version = 1;
	tensor->planes[PLANE_VALUE] = tensor->block.start + VERSION_OFFSET;
	tensor->units = tensor->capacity = units;
	return 0;
}

int kvi_tensor_create(struct tensor *tensor, const struct spec *spec, struct span span,
		      struct home home, struct arena *arena)
{
	*tensor = (struct tensor){.spec = *spec,
				  .span = span,
				  .home = home,
				  .plane_set = 1U << PLANE_VALUE,
				  .updater.kind = spec->update};
	if (spec_is_table(spec)) {
		kvi_table_init(tensor);
	} else {
		int status = create_value(tensor, arena);

		if (status)
			return status;
	}
	if (!(spec->flags & KVL_KEY_MASTER_COPY) || kvi_tensor_add_plane(tensor, PLANE_MASTER))
		return 0;
	kvi_tensor_destroy(tensor, arena);
	return -ENOMEM;
}

void kvi_tensor_destroy(struct tensor *tensor, struct arena *arena)
{
	if (spec_is_table(&tensor->spec)) {
		kvi_table_clear(tensor);
		return;
	}
	for (enum plane plane = PLANE_MASTER; plane < PLANE_COUNT; plane++)
		kvi_tensor_drop_plane(tensor, plane);
	kvi_tensor_charge(tensor, 0, 0, NULL);
	if (arena)
		kvi_arena_free(arena, &tensor->block);
}

bool kvi_tensor_set_updater(struct tensor *tensor, const struct updater *updater,
			    const struct custom_updater *custom)
{
	unsigned states = custom ? custom->states : kvi_updater_states(updater);

	if (!kvi_updater_continues(&tensor->updater, updater)) {
		kvi_tensor_drop_plane(tensor, PLANE_STATE0);
		kvi_tensor_drop_plane(tensor, PLANE_STATE1);
		tensor->updater =
			(struct updater){.kind = KVL_UPDATE_ASSIGN}; /* which needs none */
		tensor->custom = NULL;
		tensor->step = 0;
	}
	for (unsigned state = 0; state < states; state++)
		if (!kvi_tensor_add_plane(tensor, PLANE_STATE0 + state))
			return false;
	tensor->updater = *updater;
	tensor->custom = custom;
	return true;
}

struct reduction kvi_tensor_reduction(const struct tensor *tensor, uint32_t kind,
				      uint32_t contributors)
{
	const struct spec *spec = &tensor->spec;

	if (!op_is_push(kind))
		return copy_reduction(contributors);
	return (struct reduction){
		.inputs = contributors,
		.dtype = spec->dtype,
		.divisor = spec->reduce == KVL_REDUCE_MEAN && contributors > 1 ? contributors : 0,
	};
}

size_t kvi_reduction_reach(const struct reduction *reduction, size_t room)
{
	if (reduction->inputs <= SUM_MAX_INPUTS)
		return room;
	return room / kvi_sum_carry_size(reduction->dtype, reduction->divisor) *
	       dtype_size(reduction->dtype);
}

void kvi_tensor_prepare_step(const struct tensor *tensor, uint64_t number, struct step *step)
{
	step->number = number;
	step->fused = !tensor->custom && (tensor->updater.kind > KVL_UPDATE_ADD ||
					  tensor->spec.flags & KVL_KEY_MASTER_COPY);
	if (step->fused)
		kvi_update_prepare(&tensor->updater, number, &step->update);
}

/* A 16-bit sum's carry is an array of f32, which nothing has rounded. */
static void finish_in_f32(const struct sum_kernels *kernels, struct sum_pass *pass, char *result)
{
	if (!pass->resume)
		pass->carry = result;
	kvi_sum_run(kernels, pass);
	kvi_sum_run(kernels, &(struct sum_pass){.dtype = KVL_F32,
						.count = pass->count,
						.inputs = {pass->carry},
						.input_count = 1,
						.divisor = pass->divisor,
						.outputs = {result},
						.output_count = 1});
}

/* Leaves a pass that copies the new value. */
static void run_custom(const struct tensor *tensor, const struct scratch *scratch,
		       const struct step *step, uint64_t unit, uint64_t position,
		       struct sum_pass *pass)
{
	const struct kvl_updater settings = kvi_updater_public(&tensor->updater);
	char *value = tensor_unit(tensor, PLANE_VALUE, unit);
	char *master = tensor_unit(tensor, PLANE_MASTER, unit);
	const struct kvl_update_call call = {
		.key = tensor->spec.name,
		.updater = &settings,
		.step = step->number,
		.position = position,
		.count = pass->count,
		.sum = scratch->sum,
		.value = master ? master : value,
		.state = {tensor_unit(tensor, PLANE_STATE0, unit),
			  tensor_unit(tensor, PLANE_STATE1, unit)},
		.dtype = master ? KVL_F32 : pass->dtype,
	};

	if (master) {
		finish_in_f32(scratch->kernels, pass, scratch->sum);
	} else {
		pass->outputs[pass->output_count++] = scratch->sum;
		kvi_sum_run(scratch->kernels, pass);
	}
	tensor->custom->update(tensor->custom->context, &call);
	if (master)
		kvi_sum_convert(scratch->kernels, value, pass->dtype, master, KVL_F32, pass->count);
	*pass = (struct sum_pass){.dtype = KVL_U8,
				  .count = pass->count * dtype_size(pass->dtype),
				  .inputs = {value},
				  .input_count = 1};
}

void kvi_tensor_aim(const struct tensor *tensor, const struct scratch *scratch,
		    const struct step *step, uint64_t unit, uint64_t position,
		    struct sum_pass *pass)
{
	char *value = tensor_unit(tensor, PLANE_VALUE, unit);

	if (tensor->custom) {
		run_custom(tensor, scratch, step, unit, position, pass);
		return;
	}
	pass->outputs[pass->output_count++] = value;
	pass->base = tensor->updater.kind == KVL_UPDATE_ASSIGN ? NULL : value;
	if (!step->fused)
		return;
	pass->update = &step->update;
	pass->master = (float *)tensor_unit(tensor, PLANE_MASTER, unit);
	pass->state[0] = tensor_unit(tensor, PLANE_STATE0, unit);
	pass->state[1] = tensor_unit(tensor, PLANE_STATE1, unit);
}

void kvi_tensor_refresh_master(const struct tensor *tensor, const struct sum_kernels *kernels,
			       uint64_t unit, uint64_t units)
{
	if (tensor->planes[PLANE_MASTER])
		kvi_sum_convert(kernels, tensor_unit(tensor, PLANE_MASTER, unit), KVL_F32,
				tensor_unit(tensor, PLANE_VALUE, unit), tensor->spec.dtype,
				units * plane_unit_bytes(&tensor->spec, PLANE_MASTER) /
					sizeof(float));
}
