#include "mem/budget.h"

#include <limits.h>
#include <stdio.h>
#include <sys/resource.h>

#include "base/error.h"
#include "base/file.h"
#include "mem/region.h"

/* This share of the limit is left for page tables, rings, requests and the program itself. */
enum { MARGIN_DIVISOR = 32 };

/* Less than this isn't worth the reading of several files. */
#define LEAST_CHECKED_BYTES (32 * MiB)
#define MEASURED_EVERY (1 * MiB)

/* "max", or no file, is no limit. */
static uint64_t read_limit(const char *root, const char *mount, const char *group, const char *name)
{
	char path[PATH_MAX], text[32], *end = text;
	uint64_t bytes = 0;

	if (snprintf(path, sizeof(path), "%s%s%s/%s", root, mount, group, name) >= PATH_MAX)
		return UINT64_MAX;

	FILE *file = fopen(path, "re");

	if (!file)
		return UINT64_MAX;
	if (fgets(text, sizeof(text), file))
		bytes = strtoull(text, &end, 10);
	fclose(file);
	return end == text ? UINT64_MAX : bytes;
}

/* A container may know its group by the host's path, and yet have it mounted as the top. */
static uint64_t least_above(const char *root, const char *mount, char *group,
			    const char *const *names)
{
	for (uint64_t least = UINT64_MAX;;) {
		char *slash = strrchr(group, '/');

		for (const char *const *name = names; *name; name++)
			least = min_u64(least, read_limit(root, mount, group, *name));
		if (!slash)
			return least;
		*slash = '\0';
	}
}

/* A line is "0::/group" in version 2, and "4:memory:/group" in version 1. */
static uint64_t limit_of_line(const char *root, char *line)
{
	/* Above memory.high the kernel doesn't kill, but slows the process to a crawl. */
	static const char *const version_2[] = {"memory.max", "memory.high", NULL};
	static const char *const version_1[] = {"memory.limit_in_bytes", NULL};
	char *rest = line;

	line[strcspn(line, "\n")] = '\0';
	strsep(&rest, ":");

	const char *controller = strsep(&rest, ":");

	if (rest && !*controller)
		return least_above(root, "/sys/fs/cgroup", rest, version_2);
	if (rest && strcmp(controller, "memory") == 0)
		return least_above(root, "/sys/fs/cgroup/memory", rest, version_1);
	return UINT64_MAX;
}

uint64_t kvi_cgroup_memory_limit(const char *root)
{
	char text[PATH_MAX];
	uint64_t least = UINT64_MAX;

	snprintf(text, sizeof(text), "%s/proc/self/cgroup", root);

	FILE *groups = fopen(text, "re");

	if (!groups)
		return least;
	while (fgets(text, sizeof(text), groups))
		least = min_u64(least, limit_of_line(root, text));
	fclose(groups);
	return least;
}

struct memory_limit kvi_memory_limit(void)
{
	const struct memory_limit limits[] = {
		{kvi_host_memory(), "its host's memory", MEMORY_RESIDENT},
		{kvi_cgroup_memory_limit(""), "its cgroup's limit", MEMORY_RESIDENT},
		{kvi_soft_limit(RLIMIT_AS), "ulimit -v", MEMORY_MAPPED},
		{kvi_soft_limit(RLIMIT_DATA), "ulimit -d", MEMORY_WRITABLE},
	};
	struct memory_limit least = limits[0];

	for (size_t i = 1; i < ARRAY_SIZE(limits); i++)
		if (limits[i].bytes < least.bytes)
			least = limits[i];
	return least;
}

/* Resident memory leaves out files and shared memory, which may be another process's. */
static uint64_t bytes_in_use(enum memory_measure measure)
{
	enum { SIZE, RESIDENT, SHARED, TEXT, LIBRARIES, DATA, FIELDS };
	uint64_t pages[FIELDS];
	char text[256], *at = text;

	if (kvi_file_read_text("the file", "/proc/self/statm", text, sizeof(text), NULL))
		return 0;
	for (int field = 0; field < FIELDS; field++)
		pages[field] = strtoull(at, &at, 10);
	if (measure == MEMORY_RESIDENT)
		return (pages[RESIDENT] - pages[SHARED]) * kvi_page_size();
	return pages[measure == MEMORY_MAPPED ? SIZE : DATA] * kvi_page_size();
}

bool kvi_memory_can_hold(uint64_t bytes)
{
	if (bytes < LEAST_CHECKED_BYTES)
		return true;

	uint64_t limit = kvi_memory_limit().bytes;

	return range_fits(bytes_in_use(MEMORY_RESIDENT), bytes, limit - limit / MARGIN_DIVISOR);
}

void *kvi_memory_allocate(uint64_t bytes)
{
	return kvi_memory_can_hold(bytes) ? malloc(bytes) : NULL;
}

void kvi_budget_init(struct budget *budget, struct memory_limit limit, uint64_t reserved)
{
	/* A small job touches little of what is reserved, and so may run under a small limit. */
	reserved = min_u64(reserved + limit.bytes / MARGIN_DIVISOR, limit.bytes / 2);
	*budget = (struct budget){.limit = limit, .usual = limit.bytes - reserved};
	budget->allowed = budget->usual;
}

static uint64_t less(uint64_t bytes, uint64_t fewer)
{
	return bytes - min_u64(fewer, bytes);
}

static uint64_t allowed_now(const struct budget *budget)
{
	return less(budget->allowed, budget->shortfall);
}

/* Keeps the margin free, or a server that is full would lack the memory to list or save its data.
 */
static void measure_shortfall(struct budget *budget, uint64_t coming)
{
	const struct memory_limit *limit = &budget->limit;

	if (limit->measure == MEMORY_RESIDENT)
		return;
	if (atomic_fetch_add(&budget->unmeasured, coming) + coming < MEASURED_EVERY &&
	    coming <= kvi_budget_left(budget))
		return;
	budget->unmeasured = 0;

	uint64_t room =
		less(limit->bytes - limit->bytes / MARGIN_DIVISOR, bytes_in_use(limit->measure));

	budget->shortfall = less(less(budget->usual, budget->held), room);
}

void kvi_budget_measure(struct budget *budget)
{
	measure_shortfall(budget, MEASURED_EVERY);
}

static bool take_within(struct budget *budget, uint64_t bytes, uint64_t limit)
{
	uint64_t held = budget->held;

	while (range_fits(held, bytes, limit))
		if (atomic_compare_exchange_weak(&budget->held, &held, held + bytes))
			return true;
	return false;
}

static int refuse(const struct budget *budget, uint64_t bytes, const char *what)
{
	return kvi_fail(-ENOMEM, "%s for %s is too much: %s; give it more memory, or add servers",
			kvi_bytes_text(bytes).text, what, kvi_budget_text(budget).text);
}

bool kvi_budget_try(struct budget *budget, uint64_t bytes)
{
	measure_shortfall(budget, bytes);
	return take_within(budget, bytes, allowed_now(budget));
}

int kvi_budget_take(struct budget *budget, uint64_t bytes, const char *what)
{
	return kvi_budget_try(budget, bytes) ? 0 : refuse(budget, bytes, what);
}

int kvi_budget_overdraw(struct budget *budget, uint64_t bytes)
{
	return take_within(budget, bytes, budget->limit.bytes) ? 0 : refuse(budget, bytes, "it");
}

int kvi_budget_expect(struct budget *budget, uint64_t bytes)
{
	measure_shortfall(budget, bytes);

	uint64_t room = kvi_budget_left(budget) + budget->limit.bytes / MARGIN_DIVISOR / 2;

	if (atomic_fetch_add(&budget->passing, bytes) + bytes <= room)
		return 0;
	budget->passing -= bytes;
	return refuse(budget, bytes, "the request itself, which could be sent in parts,");
}

void kvi_budget_expect_less(struct budget *budget, uint64_t bytes)
{
	budget->passing -= bytes;
}

void kvi_budget_pin(struct budget *budget, uint64_t bytes)
{
	budget->held += bytes;
}

void kvi_budget_stretch(struct budget *budget)
{
	kvi_budget_measure(budget);
	budget->allowed += budget->limit.bytes / MARGIN_DIVISOR / 2;
}

void kvi_budget_unstretch(struct budget *budget)
{
	budget->allowed -= budget->limit.bytes / MARGIN_DIVISOR / 2;
}

uint64_t kvi_budget_left(const struct budget *budget)
{
	return less(allowed_now(budget), budget->held);
}

void kvi_budget_give(struct budget *budget, uint64_t bytes)
{
	budget->held -= bytes;
}

struct phrase kvi_budget_text(const struct budget *budget)
{
	struct phrase phrase = {""};

	kvi_text_append(phrase.text, sizeof(phrase.text),
			"its data has %s of the %s that it may (%s is %s)",
			kvi_bytes_text(budget->held).text, kvi_bytes_text(allowed_now(budget)).text,
			budget->limit.source, kvi_bytes_text(budget->limit.bytes).text);
	return phrase;
}
