#include "store/tensor.h"

#include "wire/record.h"

int kvi_tensor_create(struct tensor *tensor, const struct spec *spec, struct span span,
		      struct arena *arena)
{
	int status = kvi_arena_alloc(arena, VERSION_OFFSET + span.bytes, &tensor->block);

	if (status)
		return status;
	tensor->spec = *spec;
	tensor->span = span;
	tensor->version = (uint64_t *)tensor->block.start;
	tensor->value = tensor->block.start + VERSION_OFFSET;
	*tensor->version = 1;
	return 0;
}

void kvi_tensor_destroy(struct tensor *tensor, struct arena *arena)
{
	kvi_arena_free(arena, &tensor->block);
}

struct recipe kvi_tensor_recipe(const struct tensor *tensor, uint32_t kind, uint32_t contributors)
{
	const struct spec *spec = &tensor->spec;

	/* A copy is a sum of one input of bytes, which keeps even a NaN's bits. */
	if (kind == KVL_OP_SET || kind == KVL_OP_BROADCAST)
		return (struct recipe){.inputs = contributors, .dtype = KVL_U8};
	return (struct recipe){
		.inputs = contributors,
		.dtype = spec->dtype,
		.divisor = spec->reduce == KVL_REDUCE_MEAN && contributors > 1 ? contributors : 0,
		.adds = spec->update == KVL_UPDATE_ADD,
	};
}

size_t kvi_recipe_reach(const struct recipe *recipe, size_t room)
{
	if (recipe->inputs <= SUM_MAX_INPUTS)
		return room;
	return room / kvi_sum_carry_size(recipe->dtype, recipe->divisor) *
	       dtype_size(recipe->dtype);
}
