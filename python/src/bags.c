/*
 * The gradient of pooled rows. An id that a batch has once gets just its bag's gradient, so it
 * shares that row with the rest of the bag. Only the others get a row of their own.
 */
#include "core.h"

enum { LANES = 4, BLOCK_VECTORS = 8 };
typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

#define for_each_vector(v, count) _Pragma("GCC unroll 16") for (size_t v = 0; (v) < (count); (v)++)

/* _lookup.py says what `order` and `starts` hold, and _bags.py what `bounds` does. */
struct bags {
	float *rows;
	uint32_t *places;                /* of each distinct id's row */
	const float *gradient, *weights; /* `weights` is by position, or NULL */
	const int64_t *bounds, *order, *starts;
	size_t width, room, bag_count, distinct, positions;
};

/* A position's share in the gradient of its id. */
struct term {
	uint32_t bag;
	float weight;
};

struct run {
	uint32_t first, end; /* among the terms */
};

/* Checked copies of the indices, which another thread could change. Each has one to spare. */
struct scratch {
	uint32_t *bags;     /* by position */
	struct term *terms; /* by id */
	struct run *runs;   /* of the ids that have a row of their own */
};

static bool list_terms(const struct bags bags, const struct scratch scratch)
{
	size_t position = 0;

	for (size_t bag = 0; bag < bags.bag_count; bag++) {
		uint64_t end = (uint64_t)bags.bounds[bag + 1];

		if (end > bags.positions)
			return false;
		while (position < end)
			scratch.bags[position++] = (uint32_t)bag;
	}
	if (position != bags.positions)
		return false;
	for (size_t at = 0; at < bags.positions; at++) {
		position = (size_t)bags.order[at];
		if (position >= bags.positions)
			return false;
		scratch.terms[at] = (struct term){scratch.bags[position],
						  bags.weights ? bags.weights[position] : 1};
	}
	return true;
}

/* With no branch on whether an id is repeated, which can't be predicted. */
static bool place_ids(const struct bags bags, const struct scratch scratch, size_t shared,
		      size_t *own)
{
	size_t count = 0;

	for (size_t id = 0; id < bags.distinct; id++) {
		uint64_t first = (uint64_t)bags.starts[id], end = (uint64_t)bags.starts[id + 1];

		if (first >= end || end > bags.positions)
			return false;

		uint32_t is_own = (end - first > 1) | !shared, bag = scratch.terms[first].bag;

		bags.places[id] = bag ^ ((bag ^ (uint32_t)(shared + count)) & -is_own);
		scratch.runs[count] = (struct run){(uint32_t)first, (uint32_t)end};
		count += is_own;
	}
	*own = count;
	return shared + count <= bags.room;
}

/* Forced, so that constant arguments select their code, and the sums stay in registers. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE vector load_term(const struct bags *bags, const struct term *term, size_t at,
			       bool weighs)
{
	vector value;

	memcpy(&value, bags->gradient + term->bag * bags->width + at, sizeof(value));
	return weighs ? value * term->weight : value;
}

/* Of so many vectors, from the column `at` on. */
ALWAYS_INLINE void sum_block(const struct bags *bags, const struct term *term,
			     const struct term *end, size_t at, float *sum, size_t vectors,
			     bool weighs)
{
	vector sums[BLOCK_VECTORS];

	for_each_vector(v, vectors) sums[v] = load_term(bags, term, at + v * LANES, weighs);
	for (term++; term < end; term++) {
		for_each_vector(v, vectors) sums[v] +=
			load_term(bags, term, at + v * LANES, weighs);
	}
	for_each_vector(v, vectors) memcpy(sum + at + v * LANES, &sums[v], sizeof(vector));
}

ALWAYS_INLINE void sum_run(const struct bags *bags, const struct term *first,
			   const struct term *end, float *sum, bool weighs)
{
	size_t at = 0, block = (size_t)BLOCK_VECTORS * LANES;

	for (; at + block <= bags->width; at += block)
		sum_block(bags, first, end, at, sum, BLOCK_VECTORS, weighs);
	for (; at + block / 2 <= bags->width; at += block / 2)
		sum_block(bags, first, end, at, sum, BLOCK_VECTORS / 2, weighs);
	for (; at + LANES <= bags->width; at += LANES)
		sum_block(bags, first, end, at, sum, 1, weighs);
	for (; at < bags->width; at++) {
		sum[at] = bags->gradient[first->bag * bags->width + at] * first->weight;
		for (const struct term *term = first + 1; term < end; term++)
			sum[at] += bags->gradient[term->bag * bags->width + at] * term->weight;
	}
}

/* False at an index that is out of range. */
static bool pack_gradient(const struct bags bags, const struct scratch scratch, size_t *used)
{
	size_t shared = bags.weights ? 0 : bags.bag_count, own;

	if (!list_terms(bags, scratch) || !place_ids(bags, scratch, shared, &own))
		return false;
	if (shared)
		memcpy(bags.rows, bags.gradient, shared * bags.width * sizeof(float));
	for (size_t i = 0; i < own; i++) {
		const struct term *first = scratch.terms + scratch.runs[i].first;
		const struct term *end = scratch.terms + scratch.runs[i].end;
		float *sum = bags.rows + (shared + i) * bags.width;

		if (bags.weights)
			sum_run(&bags, first, end, sum, true);
		else
			sum_run(&bags, first, end, sum, false);
	}
	*used = shared + own;
	return true;
}

static size_t length(const Py_buffer *buffer, size_t unit_bytes)
{
	return (size_t)buffer->len / unit_bytes;
}

static PyObject *refuse(void)
{
	return fail(-EINVAL, "the bags don't fit their index");
}

static PyObject *pack_with_scratch(const struct bags bags)
{
	const struct scratch scratch = {PyMem_New(uint32_t, bags.positions + 1),
					PyMem_New(struct term, bags.positions + 1),
					PyMem_New(struct run, bags.distinct + 1)};
	bool has_memory = scratch.bags && scratch.terms && scratch.runs, fits = false;
	size_t used = 0;

	if (has_memory)
		WITHOUT_GIL(fits = pack_gradient(bags, scratch, &used));
	PyMem_Free(scratch.bags);
	PyMem_Free(scratch.terms);
	PyMem_Free(scratch.runs);
	if (!has_memory)
		return PyErr_NoMemory();
	return fits ? PyLong_FromSize_t(used) : refuse();
}

PyObject *pack_bags(PyObject *Py_UNUSED(module), PyObject *args)
{
	enum { ROWS, PLACES, GRADIENT, WEIGHTS, BOUNDS, ORDER, STARTS, ARRAYS };
	Py_buffer arrays[ARRAYS];
	Py_ssize_t width;

	if (!PyArg_ParseTuple(args, "nw*w*y*z*y*y*y*", &width, &arrays[ROWS], &arrays[PLACES],
			      &arrays[GRADIENT], &arrays[WEIGHTS], &arrays[BOUNDS], &arrays[ORDER],
			      &arrays[STARTS]))
		return NULL;

	bool fits = width > 0 && width <= INT32_MAX;
	size_t row_bytes = (fits ? (size_t)width : 1) * sizeof(float);
	const struct bags bags = {
		.rows = arrays[ROWS].buf,
		.places = arrays[PLACES].buf,
		.gradient = arrays[GRADIENT].buf,
		.weights = arrays[WEIGHTS].buf,
		.bounds = arrays[BOUNDS].buf,
		.order = arrays[ORDER].buf,
		.starts = arrays[STARTS].buf,
		.width = (size_t)width,
		.room = length(&arrays[ROWS], row_bytes),
		.bag_count = length(&arrays[GRADIENT], row_bytes),
		.distinct = length(&arrays[PLACES], sizeof(uint32_t)),
		.positions = length(&arrays[ORDER], sizeof(int64_t)),
	};

	fits &= bags.positions + bags.bag_count <= UINT32_MAX &&
		length(&arrays[BOUNDS], sizeof(int64_t)) == bags.bag_count + 1 &&
		length(&arrays[STARTS], sizeof(int64_t)) == bags.distinct + 1 &&
		(!bags.weights || length(&arrays[WEIGHTS], sizeof(float)) == bags.positions);

	PyObject *result = fits ? pack_with_scratch(bags) : refuse();

	for (size_t i = 0; i < ARRAYS; i++)
		PyBuffer_Release(&arrays[i]);
	return result;
}
