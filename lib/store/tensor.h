/* One stripe of a key's value, and what each op does to it. */
#pragma once

#include "mem/arena.h"
#include "sum/sum.h"
#include "wire/spec.h"

struct tensor {
	struct spec spec;
	struct span span; /* of the whole value */
	struct block block;
	char *value;
	/* Changes before the value does, which lets a worker check a read that it made by itself.
	 */
	volatile uint64_t *version;
};

/* The arena must give zeroed blocks. */
int kvi_tensor_create(struct tensor *tensor, const struct spec *spec, struct span span,
		      struct arena *arena);
void kvi_tensor_destroy(struct tensor *tensor, struct arena *arena);

/* `offset` counts from the start of the whole value. */
static inline char *tensor_at(const struct tensor *tensor, uint64_t offset)
{
	return tensor->value + (offset - tensor->span.offset);
}

/* How inputs become the new value. */
struct recipe {
	uint32_t inputs; /* 0: the value stays as it is */
	uint32_t dtype;
	uint32_t divisor;
	bool adds;
};

struct recipe kvi_tensor_recipe(const struct tensor *tensor, uint32_t kind, uint32_t contributors);

/* How many bytes of a value can be folded with `room` bytes for the sum between passes. */
size_t kvi_recipe_reach(const struct recipe *recipe, size_t room);
