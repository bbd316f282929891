/* Finds the distinct ids of a lookup. PyTorch's unique takes longer than the rest of a step. */
#include "core.h"

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

/* Four arrays with room for a number for each id and one more; _lookup.py says what they hold. */
struct index {
	int64_t *distinct, *places, *order, *starts;
};

/* Flipping the sign bit orders the ids as PyTorch does, with the negative ones first. */
static size_t digit_of(int64_t id, unsigned shift)
{
	return (((uint64_t)id ^ UINT64_C(1) << 63) >> shift) % DIGITS;
}

/* One pass of a radix sort, which keeps equal ids in their order. */
static void sort_by_digit(const int64_t *ids, size_t count, unsigned shift, const int64_t *from,
			  int64_t *to)
{
	size_t next[DIGITS] = {0};

	for (size_t at = 0; at < count; at++)
		next[digit_of(ids[at], shift)]++;
	for (size_t digit = 0, total = 0; digit < DIGITS; digit++) {
		total += next[digit];
		next[digit] = total - next[digit];
	}
	for (size_t at = 0; at < count; at++)
		to[next[digit_of(ids[from[at]], shift)]++] = from[at];
}

static size_t make_index(const int64_t *given, size_t count, struct index index)
{
	/* A copy, since the sort would overrun its arrays if another thread changed an id. */
	int64_t *ids = index.places, *from = index.order, *to = index.starts;
	uint64_t varying = 0;
	size_t found = 0;

	for (size_t at = 0; at < count; at++) {
		ids[at] = given[at];
		varying |= (uint64_t)(ids[at] ^ ids[0]);
		from[at] = (int64_t)at;
	}
	for (unsigned shift = 0; shift < 64 && varying >> shift; shift += DIGIT_BITS) {
		int64_t *sorted = to;

		shift += (unsigned)__builtin_ctzll(varying >> shift);
		sort_by_digit(ids, count, shift, from, sorted);
		to = from;
		from = sorted;
	}
	if (from != index.order)
		memcpy(index.order, from, count * sizeof(*from));

	/* With no branch on whether an id is new, which can't be predicted. */
	int64_t last = count ? ~ids[index.order[0]] : 0;

	for (size_t at = 0; at < count; at++) {
		int64_t id = ids[index.order[at]];

		index.distinct[found] = id;
		index.starts[found] = (int64_t)at;
		found += id != last;
		last = id;
		index.places[index.order[at]] = (int64_t)found - 1;
	}
	index.starts[found] = (int64_t)count;
	return found;
}

PyObject *index_ids(PyObject *Py_UNUSED(module), PyObject *args)
{
	Py_buffer ids, out[4];
	size_t found = 0;

	if (!PyArg_ParseTuple(args, "y*w*w*w*w*", &ids, &out[0], &out[1], &out[2], &out[3]))
		return NULL;

	const struct index index = {out[0].buf, out[1].buf, out[2].buf, out[3].buf};
	size_t count = (size_t)ids.len / sizeof(int64_t);
	bool fits = true;

	for (size_t i = 0; i < 4; i++)
		fits &= (size_t)out[i].len / sizeof(int64_t) > count;
	if (fits)
		WITHOUT_GIL(found = make_index(ids.buf, count, index));
	PyBuffer_Release(&ids);
	for (size_t i = 0; i < 4; i++)
		PyBuffer_Release(&out[i]);
	return fits ? PyLong_FromSize_t(found) : fail(-EINVAL, "an index has too little room");
}
