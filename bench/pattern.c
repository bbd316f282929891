#include "pattern.h"

/* An input takes at least this many values. */
enum { MIN_RANGE = 16 };

struct number_format {
	uint64_t exact;          /* every whole number up to this has its own bits */
	int fraction_bits, bias; /* 0 for an integer */
};

static const struct number_format *format_of(uint32_t dtype)
{
	static const struct number_format formats[DTYPE_COUNT] = {
		{1 << 24, 23, 127},  /* f32 */
		{1 << 30, 52, 1023}, /* f64 */
		{1 << 11, 10, 15},   /* f16 */
		{1 << 8, 7, 127},    /* bf16 */
		{1 << 30, 0, 0},     /* i32 */
		{1 << 30, 0, 0},     /* i64 */
		{1 << 7, 0, 0},      /* i8 */
		{1 << 7, 0, 0},      /* u8 */
	};

	return &formats[dtype - KVL_F32];
}

static uint64_t bits_of(const struct number_format *format, uint64_t number)
{
	if (!format->bias || !number)
		return number;
	int exponent = 63 - __builtin_clzll(number);
	uint64_t fraction = number << (63 - exponent) << 1 >> (64 - format->fraction_bits);
	return (uint64_t)(exponent + format->bias) << format->fraction_bits | fraction;
}

static void store_bits(void *element, size_t size, uint64_t bits)
{
	size_t skip = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? sizeof(bits) - size : 0;

	memcpy(element, (const char *)&bits + skip, size);
}

static uint64_t scramble(uint64_t rank, uint64_t key, uint64_t element)
{
	uint64_t bits = (key << 32 | rank << 12 | element) + 1;

	for (int pass = 0; pass < 2; pass++) {
		bits *= UINT64_C(0x9e3779b97f4a7c15);
		bits ^= bits >> 32;
	}
	return bits >> 1;
}

/* Writes the first period, or less, of the sum over ranks [first, end). Returns its bytes. */
static size_t write_period(const struct pattern *pattern, int first, int end, char *buffer,
			   size_t bytes)
{
	const struct number_format *format = format_of(pattern->dtype);
	size_t size = dtype_size(pattern->dtype), count = min_u64(bytes / size, PATTERN_PERIOD);
	/* Where all the workers would overflow the type, they take turns by element. */
	uint64_t turns = div_up((uint64_t)pattern->workers * MIN_RANGE, format->exact);
	uint64_t range = format->exact / div_up(pattern->workers, turns);

	for (size_t i = 0; i < count; i++) {
		uint64_t sum = 0;

		for (int rank = first; rank < end; rank++)
			if ((rank + i) % turns == 0)
				sum += 1 +
				       (scramble(rank, pattern->key, i) + pattern->epoch) % range;
		store_bits(buffer + i * size, size, bits_of(format, sum));
	}
	return count * size;
}

void pattern_fill(const struct pattern *pattern, int rank, void *buffer, size_t bytes)
{
	size_t period = write_period(pattern, rank, rank + 1, buffer, bytes);

	for (size_t at = period; at < bytes; at += period)
		memcpy((char *)buffer + at, buffer, min_u64(period, bytes - at));
}

void pattern_poison(void *buffer, size_t bytes)
{
	memset(buffer, 0xff, bytes);
}

bool pattern_check(const struct pattern *pattern, int ranks, const void *buffer, size_t bytes,
		   size_t *wrong)
{
	char expected[PATTERN_PERIOD * sizeof(uint64_t)];
	size_t period = write_period(pattern, 0, ranks, expected, bytes);
	size_t size = dtype_size(pattern->dtype);

	for (size_t at = 0; at < bytes; at += period) {
		const char *found = (const char *)buffer + at;
		size_t same = 0;

		if (!memcmp(found, expected, min_u64(period, bytes - at)))
			continue;
		while (!memcmp(found + same, expected + same, size))
			same += size;
		*wrong = (at + same) / size;
		return false;
	}
	return true;
}
