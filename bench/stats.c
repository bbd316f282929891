#include "stats.h"

static int compare_samples(const void *left, const void *right)
{
	uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

	return (a > b) - (a < b);
}

struct percentiles percentiles_of(uint64_t *samples, size_t count)
{
	qsort(samples, count, sizeof(*samples), compare_samples);
	return (struct percentiles){
		.median = samples[div_up(count, 2) - 1],
		.p99 = samples[div_up(count * 99, 100) - 1],
	};
}

uint64_t sweep_size(size_t index)
{
	static const uint64_t sizes[] = {8,         64,  512,     4 * KiB,  32 * KiB,
					 256 * KiB, MiB, 4 * MiB, 16 * MiB, 64 * MiB};

	return index < ARRAY_SIZE(sizes) ? sizes[index] : 0;
}

double in_microseconds(uint64_t nanoseconds)
{
	return (double)nanoseconds / (double)MICROSECOND;
}

double bytes_per_second(uint64_t bytes, uint64_t nanoseconds)
{
	return (double)bytes / in_seconds(max_u64(nanoseconds, 1));
}

struct phrase format_size(uint64_t bytes)
{
	static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
	size_t unit = 0;

	for (; bytes && bytes % KiB == 0 && unit + 1 < ARRAY_SIZE(units); unit++)
		bytes /= KiB;
	return phrase_of("%" PRIu64 " %s", bytes, units[unit]);
}

/* Three significant digits, in units that are each a thousand of the one before. */
static struct phrase format_scaled(double value, const char *const *units, size_t unit_count)
{
	size_t unit = 0;

	for (; value >= 999.5 && unit + 1 < unit_count; unit++)
		value /= 1000;
	int decimals = (value < 99.95) + (value < 9.995);
	return phrase_of("%.*f %s", decimals, value, units[unit]);
}

struct phrase format_time(uint64_t nanoseconds)
{
	static const char *const units[] = {"ns", "us", "ms", "s"};

	return format_scaled((double)nanoseconds, units, ARRAY_SIZE(units));
}

struct phrase format_rate(double bytes_a_second)
{
	static const char *const units[] = {"B/s", "kB/s", "MB/s", "GB/s", "TB/s"};

	return format_scaled(bytes_a_second, units, ARRAY_SIZE(units));
}

const char *const *dtype_names(void)
{
	static const char *names[DTYPE_COUNT + 1];

	for (int i = 0; i < DTYPE_COUNT; i++)
		names[i] = dtype_name(KVL_F32 + i);
	return names;
}

int flush_output(void)
{
	return fflush(stdout) ? kvi_fail_errno("can't write the result") : 0;
}
