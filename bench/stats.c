#include "stats.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/error.h"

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

struct cell format_size(uint64_t bytes)
{
	static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
	struct cell cell;
	size_t unit = 0;

	for (; bytes && bytes % KiB == 0 && unit + 1 < ARRAY_SIZE(units); unit++)
		bytes /= KiB;
	snprintf(cell.text, sizeof(cell.text), "%" PRIu64 " %s", bytes, units[unit]);
	return cell;
}

/* Three significant digits, in units that are each a thousand of the one before. */
static struct cell format_scaled(double value, const char *const *units, size_t unit_count)
{
	struct cell cell;
	size_t unit = 0;

	for (; value >= 999.5 && unit + 1 < unit_count; unit++)
		value /= 1000;
	int decimals = (value < 99.95) + (value < 9.995);
	snprintf(cell.text, sizeof(cell.text), "%.*f %s", decimals, value, units[unit]);
	return cell;
}

struct cell format_time(uint64_t nanoseconds)
{
	static const char *const units[] = {"ns", "us", "ms", "s"};

	return format_scaled((double)nanoseconds, units, ARRAY_SIZE(units));
}

struct cell format_rate(double bytes_a_second)
{
	static const char *const units[] = {"B/s", "kB/s", "MB/s", "GB/s", "TB/s"};

	return format_scaled(bytes_a_second, units, ARRAY_SIZE(units));
}

int print_json_line(json_t *object)
{
	if (!object)
		return kvi_fail(-EIO, "can't put the result into JSON");
	int failed = json_dumpf(object, stdout, JSON_REAL_PRECISION(9));
	json_decref(object);
	if (failed || putchar('\n') == EOF || fflush(stdout))
		return kvi_fail(-EIO, "can't write the result: %s", strerror(errno));
	return 0;
}
