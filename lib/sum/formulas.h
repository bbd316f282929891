/*
 * The updaters of update.h, on sums that are still in registers. Each stage goes over all of a
 * step's vectors, so the branches that choose the formula are shared among them.
 */
#pragma once

#include "sum/step.h"

/*
 * A step's elements in arrays of the wide type: the states and the master copy. A 16-bit step has
 * two slices, of its low and its high vectors, which interleave in those arrays.
 */
struct slice {
	uint32_t dtype; /* a constant: KVL_F32 or KVL_F64 */
	size_t vectors, bytes, offset, ahead;
	size_t stride; /* a constant: from one vector to the next */
};

/* ---- Arithmetic in f32 or f64 --------------------------------------------------------------- */

#define ELEMENTWISE(dtype, a, operator, b)                                                         \
	((dtype) == KVL_F64 ? (vector)((vector_f64)(a) operator(vector_f64)(b))                    \
			    : (vector)((vector_f32)(a) operator(vector_f32)(b)))

ALWAYS_INLINE vector broadcast(uint32_t dtype, const struct coefficient *value)
{
	/* Subtracting +0 changes no number, so the compiler keeps only the spreading. */
	return dtype == KVL_F64 ? (vector)(value->f64 - (vector_f64){0})
				: (vector)(value->f32 - (vector_f32){0});
}

ALWAYS_INLINE vector scale(uint32_t dtype, const struct coefficient *factor, vector value)
{
	return ELEMENTWISE(dtype, broadcast(dtype, factor), *, value);
}

ALWAYS_INLINE vector square(uint32_t dtype, vector value)
{
	return ELEMENTWISE(dtype, value, *, value);
}

ALWAYS_INLINE vector subtract(uint32_t dtype, vector a, vector b)
{
	return ELEMENTWISE(dtype, a, -, b);
}

ALWAYS_INLINE vector square_root(uint32_t dtype, vector value)
{
	return dtype == KVL_F64 ? (vector)sqrt_f64((vector_f64)value)
				: (vector)sqrt_f32((vector_f32)value);
}

ALWAYS_INLINE vector sign_bits(uint32_t dtype)
{
	return dtype == KVL_F64 ? (vector)((vector_u64){0} + (UINT64_C(1) << 63))
				: (vector){0} + (UINT32_C(1) << 31);
}

/* value / (sqrt(squares) + epsilon) */
ALWAYS_INLINE vector normalize(uint32_t dtype, vector value, vector squares,
			       const struct coefficient *epsilon)
{
	vector root = square_root(dtype, squares);

	return ELEMENTWISE(dtype, value, /, add_vectors(dtype, root, broadcast(dtype, epsilon)));
}

/* A NaN is greater than nothing, so it stays. Minimum instructions disagree about that. */
ALWAYS_INLINE vector clip(uint32_t dtype, vector value, const struct coefficient *bound)
{
	vector limit = broadcast(dtype, bound);
	vector beyond = ELEMENTWISE(dtype, value & ~sign_bits(dtype), >, limit);

	return choose((vector_i32)beyond, limit | (value & sign_bits(dtype)), value);
}

/* ---- State ---------------------------------------------------------------------------------- */

ALWAYS_INLINE vector load_state(const char *array, struct slice slice, size_t v)
{
	size_t offset = slice.offset + v * slice.stride;

	if (slice.vectors > 1 && v * slice.stride % CACHE_LINE == 0)
		prefetch_beyond(array, offset, slice.ahead);
	return load(array + offset, slice.bytes);
}

ALWAYS_INLINE vector store_state(char *array, struct slice slice, size_t v, vector value)
{
	store(array + slice.offset + v * slice.stride, value, slice.bytes);
	return value;
}

/* A sum of squares that is still 0 hasn't begun. */
ALWAYS_INLINE vector load_accumulator(const char *array, struct slice slice, size_t v,
				      const struct coefficient *initial)
{
	vector stored = load_state(array, slice, v);
	vector is_zero = ELEMENTWISE(slice.dtype, stored, ==, (vector){0});

	return choose((vector_i32)is_zero, broadcast(slice.dtype, initial), stored);
}

ALWAYS_INLINE vector blend(uint32_t dtype, const struct averaging *averaging, vector average,
			   vector sample)
{
	return add_vectors(dtype, scale(dtype, &averaging->keep, average),
			   scale(dtype, &averaging->gain, sample));
}

/* Takes a sample into a stored average, and returns the new one. */
ALWAYS_INLINE vector advance(char *array, struct slice slice, size_t v,
			     const struct averaging *averaging, vector sample)
{
	return store_state(array, slice, v,
			   blend(slice.dtype, averaging, load_state(array, slice, v), sample));
}

/* ---- The stages of an optimizer, each of which rewrites `values` ---------------------------- */

ALWAYS_INLINE void add_decay(const struct update *update, enum decay_target target,
			     struct slice slice, const vector *weights, vector *values)
{
	if (update->decay_target != target)
		return;
	for_each_vector(v, slice) values[v] =
		add_vectors(slice.dtype, values[v], scale(slice.dtype, &update->decay, weights[v]));
}

ALWAYS_INLINE void sums_to_gradients(const struct update *update, struct slice slice,
				     const vector *weights, vector *values)
{
	for_each_vector(v, slice) values[v] = scale(slice.dtype, &update->rescale, values[v]);
	add_decay(update, DECAY_UNCLIPPED_GRADIENT, slice, weights, values);
	if (update->clips) {
		for_each_vector(v, slice) values[v] = clip(slice.dtype, values[v], &update->clip);
	}
	add_decay(update, DECAY_GRADIENT, slice, weights, values);
}

ALWAYS_INLINE vector adam_direction(const struct sum_pass *pass, struct slice slice, size_t v,
				    vector gradient)
{
	const struct update *update = pass->update;
	vector mean = advance(pass->state[0], slice, v, &update->gradients, gradient);
	vector squares =
		advance(pass->state[1], slice, v, &update->squares, square(slice.dtype, gradient));

	return normalize(slice.dtype, mean, squares, &update->epsilon);
}

ALWAYS_INLINE vector adagrad_direction(const struct sum_pass *pass, struct slice slice, size_t v,
				       vector gradient)
{
	const struct update *update = pass->update;
	uint32_t dtype = slice.dtype;
	vector squares = load_accumulator(pass->state[0], slice, v, &update->initial);

	squares = add_vectors(dtype, squares, square(dtype, gradient));
	store_state(pass->state[0], slice, v, squares);
	squares = add_vectors(dtype, squares, broadcast(dtype, &update->inner_epsilon));
	return normalize(dtype, gradient, squares, &update->epsilon);
}

ALWAYS_INLINE vector nesterov_direction(const struct sum_pass *pass, struct slice slice, size_t v,
					vector gradient)
{
	const struct averaging *averaging = &pass->update->gradients;

	return blend(slice.dtype, averaging, advance(pass->state[0], slice, v, averaging, gradient),
		     gradient);
}

ALWAYS_INLINE void gradients_to_directions(const struct sum_pass *pass, struct slice slice,
					   vector *values)
{
	const struct update *update = pass->update;

	if (update->formula == FORMULA_MOMENTUM) {
		for_each_vector(v, slice) values[v] =
			advance(pass->state[0], slice, v, &update->gradients, values[v]);
	} else if (update->formula == FORMULA_ADAM) {
		for_each_vector(v, slice) values[v] = adam_direction(pass, slice, v, values[v]);
	} else if (update->formula == FORMULA_ADAGRAD) {
		for_each_vector(v, slice) values[v] = adagrad_direction(pass, slice, v, values[v]);
	} else if (update->formula == FORMULA_NESTEROV) {
		for_each_vector(v, slice) values[v] = nesterov_direction(pass, slice, v, values[v]);
	}
}

ALWAYS_INLINE void directions_to_weights(const struct update *update,
					 const struct coefficient *rate, struct slice slice,
					 const vector *weights, vector *values)
{
	for_each_vector(v, slice) values[v] = scale(slice.dtype, rate, values[v]);
	add_decay(update, DECAY_CHANGE, slice, weights, values);
	for_each_vector(v, slice) values[v] = subtract(slice.dtype, weights[v], values[v]);
}

/* FTRL waits for the divider, so it gains nothing by whole steps, which are slow to compile. */
ALWAYS_INLINE bool is_single_stepped(const struct update *update)
{
	return update->formula == FORMULA_FTRL;
}

/* The states are z and n. */
ALWAYS_INLINE vector ftrl_weight(const struct sum_pass *pass, struct slice slice, vector weight,
				 vector gradient)
{
	const struct update *update = pass->update;
	uint32_t dtype = slice.dtype;
	vector old_n = load_accumulator(pass->state[1], slice, 0, &update->initial);
	vector n = add_vectors(dtype, old_n, square(dtype, gradient));
	vector root = square_root(dtype, store_state(pass->state[1], slice, 0, n));
	vector sigma =
		scale(dtype, &update->rate, subtract(dtype, root, square_root(dtype, old_n)));
	vector change = subtract(dtype, gradient, ELEMENTWISE(dtype, sigma, *, weight));
	vector z = add_vectors(dtype, load_state(pass->state[0], slice, 0), change);

	store_state(pass->state[0], slice, 0, z);

	vector l1 = broadcast(dtype, &update->l1);
	vector smoothed = add_vectors(dtype, broadcast(dtype, &update->beta), root);
	vector divisor = add_vectors(dtype, scale(dtype, &update->rate, smoothed),
				     broadcast(dtype, &update->l2));
	vector excess = subtract(dtype, l1 | (z & sign_bits(dtype)), z);
	/* A gradient so small that its square is 0 would make the weight infinite. */
	vector is_zero = ELEMENTWISE(dtype, z & ~sign_bits(dtype), <=, l1) |
			 ELEMENTWISE(dtype, divisor, ==, (vector){0});

	return ~is_zero & ELEMENTWISE(dtype, excess, /, divisor);
}

/* ---- A step --------------------------------------------------------------------------------- */

ALWAYS_INLINE struct slice slice_of(struct step step, bool high)
{
	if (!dtype_is_half(step.dtype))
		return (struct slice){step.dtype,  step.vectors, step.bytes,
				      step.offset, step.ahead,   VECTOR_BYTES};

	size_t low_bytes = min_u64(2 * step.bytes, VECTOR_BYTES);

	return (struct slice){KVL_F32,
			      step.vectors,
			      high ? 2 * step.bytes - low_bytes : low_bytes,
			      2 * step.offset + (high ? VECTOR_BYTES : 0),
			      step.ahead,
			      2 * VECTOR_BYTES};
}

ALWAYS_INLINE vector *half_of(struct wide *value, bool high)
{
	return high ? &value->high : &value->low;
}

ALWAYS_INLINE bool has_high_slice(struct step step)
{
	return dtype_is_half(step.dtype) && 2 * step.bytes > VECTOR_BYTES;
}

ALWAYS_INLINE char *master_of(const struct sum_pass *pass, struct step step)
{
	return dtype_is_half(step.dtype) ? (char *)pass->master : NULL;
}

ALWAYS_INLINE void load_weights(const struct sum_pass *pass, struct step step, bool high,
				vector *weights)
{
	if (master_of(pass, step)) {
		for_each_vector(v, step) weights[v] =
			load_state(master_of(pass, step), slice_of(step, high), v);
		return;
	}
	for_each_vector(v, step)
	{
		struct wide old = load_input(step_in(pass->base, step), step, v);

		weights[v] = *half_of(&old, high);
	}
}

ALWAYS_INLINE void sums_to_weights(const struct sum_pass *pass, struct slice slice,
				   const vector *weights, vector *values)
{
	const struct update *update = pass->update;

	if (update->formula == FORMULA_ADD) {
		for_each_vector(v, slice) values[v] =
			add_vectors(slice.dtype, weights[v], values[v]);
		return;
	}
	sums_to_gradients(update, slice, weights, values);
	if (slice.vectors == 1 && is_single_stepped(update)) {
		*values = ftrl_weight(pass, slice, *weights, *values);
		return;
	}
	gradients_to_directions(pass, slice, values);
	directions_to_weights(update, &update->rate, slice, weights, values);
}

ALWAYS_INLINE void update_slice(const struct sum_pass *pass, struct step step, bool high,
				struct wide *sums)
{
	struct slice slice = slice_of(step, high);
	char *master = master_of(pass, step);
	vector values[STEP_VECTORS], weights[STEP_VECTORS];

	for_each_vector(v, slice) values[v] = *half_of(&sums[v], high);
	if (pass->update->formula != FORMULA_ASSIGN) {
		load_weights(pass, step, high, weights);
		sums_to_weights(pass, slice, weights, values);
	}
	if (master) {
		for_each_vector(v, slice) store_state(master, slice, v, values[v]);
	}
	for_each_vector(v, slice) * half_of(&sums[v], high) = values[v];
}

/* Replaces the sums with the new weights, and advances the states and the master copy. */
ALWAYS_INLINE void update_weights(const struct sum_pass *pass, struct step step, struct wide *sums)
{
	update_slice(pass, step, false, sums);
	if (has_high_slice(step))
		update_slice(pass, step, true, sums);
}
