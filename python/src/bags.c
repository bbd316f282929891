/* The gradient of pooled rows. PyTorch has such a kernel, but none that writes to given memory. */
#include "core.h"

enum { LANES = 4 };
typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

/* Row r of `sums` is the sum of the gradient of bags[order[i]], for i in its run of `starts`. */
struct spread {
	float *sums;
	const float *gradient, *weights; /* `weights` is by position, like `bags`, or NULL */
	const int64_t *bags, *order, *starts;
	size_t width, rows, bag_count, positions;
};

static inline void take_row(float *sum, const float *row, size_t width, float weight, bool adds)
{
	size_t at = 0;

	for (; at + LANES <= width; at += LANES) {
		vector term = *(const vector *)(row + at) * weight;

		if (adds)
			term += *(vector *)(sum + at);
		*(vector *)(sum + at) = term;
	}
	for (; at < width; at++)
		sum[at] = adds ? sum[at] + row[at] * weight : row[at] * weight;
}

/* False at an index that is out of range. */
static bool spread_gradient(const struct spread spread)
{
	for (size_t row = 0; row < spread.rows; row++) {
		float *sum = spread.sums + row * spread.width;
		uint64_t first = (uint64_t)spread.starts[row],
			 end = (uint64_t)spread.starts[row + 1];

		if (first >= end || end > spread.positions)
			return false;
		for (uint64_t at = first; at < end; at++) {
			uint64_t position = (uint64_t)spread.order[at];
			uint64_t bag = position < spread.positions ? (uint64_t)spread.bags[position]
								   : spread.bag_count;

			if (bag >= spread.bag_count)
				return false;

			const float *from = spread.gradient + bag * spread.width;
			float weight = spread.weights ? spread.weights[position] : 1;

			if (at > first)
				take_row(sum, from, spread.width, weight, true);
			else if (spread.weights)
				take_row(sum, from, spread.width, weight, false);
			else
				memcpy(sum, from, spread.width * sizeof(*sum));
		}
	}
	return true;
}

static size_t length(const Py_buffer *buffer, size_t unit_bytes)
{
	return (size_t)buffer->len / unit_bytes;
}

PyObject *spread_bags(PyObject *Py_UNUSED(module), PyObject *args)
{
	enum { SUMS, GRADIENT, WEIGHTS, BAGS, ORDER, STARTS, ARRAYS };
	Py_buffer arrays[ARRAYS];
	Py_ssize_t width;

	if (!PyArg_ParseTuple(args, "nw*y*z*y*y*y*", &width, &arrays[SUMS], &arrays[GRADIENT],
			      &arrays[WEIGHTS], &arrays[BAGS], &arrays[ORDER], &arrays[STARTS]))
		return NULL;

	bool fits = width > 0 && width <= INT32_MAX;
	size_t row_bytes = (fits ? (size_t)width : 1) * sizeof(float);
	const struct spread spread = {
		.sums = arrays[SUMS].buf,
		.gradient = arrays[GRADIENT].buf,
		.weights = arrays[WEIGHTS].buf,
		.bags = arrays[BAGS].buf,
		.order = arrays[ORDER].buf,
		.starts = arrays[STARTS].buf,
		.width = (size_t)width,
		.rows = length(&arrays[SUMS], row_bytes),
		.bag_count = length(&arrays[GRADIENT], row_bytes),
		.positions = length(&arrays[BAGS], sizeof(int64_t)),
	};

	fits &= length(&arrays[ORDER], sizeof(int64_t)) == spread.positions &&
		length(&arrays[STARTS], sizeof(int64_t)) == spread.rows + 1 &&
		(!spread.weights || length(&arrays[WEIGHTS], sizeof(float)) == spread.positions);
	if (fits)
		WITHOUT_GIL(fits = spread_gradient(spread));
	for (size_t i = 0; i < ARRAYS; i++)
		PyBuffer_Release(&arrays[i]);
	return fits ? none_unless(0) : fail(-EINVAL, "the bags don't fit their index");
}
