#include "stats.h"

#include <limits.h>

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

struct phrase format_tail(uint64_t p99, uint64_t samples)
{
	return samples < MIN_TAIL_SAMPLES ? phrase_of("-") : format_time(p99);
}

json_t *tail_json(uint64_t p99, uint64_t samples)
{
	return samples < MIN_TAIL_SAMPLES ? json_null() : json_real(in_microseconds(p99));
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

double in_gigabits(double bytes)
{
	return bytes * CHAR_BIT / 1e9;
}

double share_of_line(double bytes_a_second, uint64_t megabits)
{
	return megabits ? in_gigabits(bytes_a_second) * 1000 / (double)megabits : 0;
}

struct phrase format_share(double share)
{
	return share > 0 ? phrase_of("%.0f%%", 100 * share) : phrase_of("-");
}

json_t *share_json(double share)
{
	return share > 0 ? json_real(share) : json_null();
}

struct phrase format_size(uint64_t bytes)
{
	static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
	size_t unit = 0;

	for (; bytes && bytes % KiB == 0 && unit + 1 < ARRAY_SIZE(units); unit++)
		bytes /= KiB;
	return phrase_of("%" PRIu64 " %s", bytes, units[unit]);
}

static int decimals_for_three_digits(double value)
{
	return (value < 99.95) + (value < 9.995);
}

/* Three significant digits, in units that are each a thousand of the one before. */
static struct phrase format_scaled(double value, const char *const *units, size_t unit_count)
{
	size_t unit = 0;

	for (; value >= 999.5 && unit + 1 < unit_count; unit++)
		value /= 1000;
	return phrase_of("%.*f%s%s", decimals_for_three_digits(value), value,
			 *units[unit] ? " " : "", units[unit]);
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

struct phrase format_gigabits(double bytes_a_second)
{
	double gigabits = in_gigabits(bytes_a_second);

	return phrase_of("%.*f", gigabits < 1 ? 3 : decimals_for_three_digits(gigabits), gigabits);
}

struct phrase format_count(double count)
{
	static const char *const units[] = {"", "k", "M", "G"};

	return format_scaled(count, units, ARRAY_SIZE(units));
}

json_t *json_merged(json_t *object, json_t *more)
{
	int failed = json_object_update(object, more);

	json_decref(more);
	if (!failed)
		return object;
	json_decref(object);
	return NULL;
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
