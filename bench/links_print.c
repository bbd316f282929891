/* Compares the pairs that `kvlane-bench links` has measured, and prints them. */
#include "links_pair.h"
#include "support/json.h"

/* A pair is slow when one of its figures is this many times worse than is usual for its kind. */
#define SLOW_FACTOR 2.0

enum { FIGURE_UP = AT_WORKER, FIGURE_DOWN = AT_LANE, FIGURE_ROUND_TRIP, FIGURE_COUNT };

/* Pairs within a host are no yardstick for those between hosts. */
enum { KIND_COUNT = 2 * (TRANSPORT_TCP + 1) };

static const char *const figure_names[FIGURE_COUNT] = {"up", "down", "round_trip"};

/* The median pace of each kind of pair; of two middle ones, the better. */
struct norms {
	double pace[KIND_COUNT][FIGURE_COUNT];
};

static unsigned kind_of(const struct pair *pair)
{
	return 2 * pair->transport + !strcmp(pair->ends[AT_WORKER].host, pair->ends[AT_LANE].host);
}

/* The time that something takes, so lower is better for every figure. */
static double pace_of(const struct pair *pair, int figure)
{
	return figure == FIGURE_ROUND_TRIP ? (double)pair->round_trip.median
					   : 1 / pair->bytes_per_second[figure];
}

static int compare_paces(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

static int find_norms(const struct pair *pairs, size_t count, struct norms *norms)
{
	double *paces = calloc(count, sizeof(*paces));

	if (!paces)
		return kvi_fail_memory("the pairs");
	for (unsigned kind = 0; kind < KIND_COUNT; kind++) {
		for (int figure = 0; figure < FIGURE_COUNT; figure++) {
			size_t found = 0;

			for (size_t i = 0; i < count; i++)
				if (kind_of(&pairs[i]) == kind)
					paces[found++] = pace_of(&pairs[i], figure);
			qsort(paces, found, sizeof(*paces), compare_paces);
			norms->pace[kind][figure] = found ? paces[(found - 1) / 2] : 0;
		}
	}
	free(paces);
	return 0;
}

static double slowdown(const struct pair *pair, const struct norms *norms, int figure)
{
	return pace_of(pair, figure) / norms->pace[kind_of(pair)][figure];
}

static bool is_emulated(const struct pair *pair)
{
	return pair->ends[AT_WORKER].emulated || pair->ends[AT_LANE].emulated;
}

/* False if the device has no counter of them. */
static bool count_retries(const struct kvl_link_end *end, uint64_t *retries)
{
	bool counted = false;

	*retries = 0;
	for (unsigned i = 0; i < end->counter_count; i++) {
		if (end->counters[i].is_retry) {
			*retries += end->counters[i].value;
			counted = true;
		}
	}
	return counted;
}

static json_t *number_if(bool known, uint64_t number)
{
	return known ? json_integer((json_int_t)number) : json_null();
}

static json_t *end_json(const struct kvl_link_end *end)
{
	json_t *counters = json_object();
	uint64_t retries;
	bool counted = count_retries(end, &retries);

	for (unsigned i = 0; i < end->counter_count; i++)
		json_object_set_new(counters, end->counters[i].name,
				    json_integer((json_int_t)end->counters[i].value));
	/* clang-format off */
	return json_pack("{ss ss? ss? so so so so}",
		"host", end->host,
		"address", end->address[0] ? end->address : NULL,
		"device", end->device[0] ? end->device : NULL,
		"megabits_per_second", number_if(end->megabits, end->megabits),
		"mtu", number_if(end->mtu, end->mtu),
		"retries", number_if(counted, retries),
		"counters", counters);
	/* clang-format on */
}

static int print_json(const struct pair *pair, const struct norms *norms)
{
	static const char *const scopes[TRANSPORT_TCP + 1] = {
		[TRANSPORT_RDMA] = "port", [TRANSPORT_TCP] = "connection"};
	json_t *slow = json_array();

	for (int figure = 0; figure < FIGURE_COUNT; figure++)
		if (slowdown(pair, norms, figure) >= SLOW_FACTOR)
			json_array_append_new(slow, json_string(figure_names[figure]));
	/* clang-format off */
	return print_json_line(json_pack("{si si si ss sf sf si sf sf so so so ss? sb sb}",
		"worker", (int)pair->worker,
		"server", (int)pair->server,
		"lane", (int)pair->lane,
		"transport", kvi_transport_name(pair->transport),
		"median_us", in_microseconds(pair->round_trip.median),
		"p99_us", in_microseconds(pair->round_trip.p99),
		"round_trips", (int)pair->round_trips,
		"up_bytes_per_second", pair->bytes_per_second[AT_WORKER],
		"down_bytes_per_second", pair->bytes_per_second[AT_LANE],
		"slow", slow,
		"worker_end", end_json(&pair->ends[AT_WORKER]),
		"lane_end", end_json(&pair->ends[AT_LANE]),
		"counters_per", scopes[pair->transport],
		"verified", (int)pair->verified,
		"emulated", is_emulated(pair)));
	/* clang-format on */
}

/* clang-format off */
enum { WORKER, LANE, LINK, DEVICE, RATE, MTU, P50, P99, UP, DOWN, RETRIES, NOTE, COLUMN_COUNT };
/* clang-format on */

struct row {
	struct phrase cells[COLUMN_COUNT];
};

#define WRITE(cell, ...) kvi_text_append((cell).text, sizeof((cell).text), __VA_ARGS__)

/* The worker's end and then the lane's, each "-" if it is empty; just one if they are alike. */
static struct phrase both_ends(const struct phrase ends[END_COUNT])
{
	struct phrase both = {""};

	for (int end = 0; end < END_COUNT; end++)
		if (!end || strcmp(ends[0].text, ends[end].text) != 0)
			WRITE(both, "%s%s", end ? "/" : "",
			      ends[end].text[0] ? ends[end].text : "-");
	return both;
}

static void describe_ends(const struct pair *pair, struct row *row)
{
	struct phrase devices[END_COUNT] = {0}, rates[END_COUNT] = {0}, mtus[END_COUNT] = {0};

	for (int end = 0; end < END_COUNT; end++) {
		const struct kvl_link_end *info = &pair->ends[end];
		uint64_t retries;

		WRITE(devices[end], "%s", info->device);
		if (info->megabits)
			WRITE(rates[end], "%g", info->megabits / 1000.0);
		if (info->mtu)
			WRITE(mtus[end], "%u", info->mtu);
		if (count_retries(info, &retries))
			WRITE(row->cells[RETRIES], "%s%" PRIu64, end ? "/" : "", retries);
		else if (!end || pair->transport != TRANSPORT_SHM)
			WRITE(row->cells[RETRIES], "%s-", end ? "/" : "");
	}
	row->cells[DEVICE] = both_ends(devices);
	row->cells[RATE] = both_ends(rates);
	row->cells[MTU] = both_ends(mtus);
}

static void describe(const struct pair *pair, const struct norms *norms, struct row *row)
{
	static const char *const columns[FIGURE_COUNT] = {"up", "down", "p50"};
	const char *lead = "<< SLOW:";

	*row = (struct row){0};
	WRITE(row->cells[WORKER], "%u %s", pair->worker, pair->ends[AT_WORKER].host);
	WRITE(row->cells[LANE], "%u.%u %s", pair->server, pair->lane, pair->ends[AT_LANE].host);
	WRITE(row->cells[LINK], "%s%s", kvi_transport_name(pair->transport),
	      is_emulated(pair) ? "*" : "");
	describe_ends(pair, row);
	row->cells[P50] = format_time(pair->round_trip.median);
	row->cells[P99] = format_time(pair->round_trip.p99);
	row->cells[UP] = format_rate(pair->bytes_per_second[AT_WORKER]);
	row->cells[DOWN] = format_rate(pair->bytes_per_second[AT_LANE]);
	if (!pair->verified)
		WRITE(row->cells[NOTE], "  << WRONG DATA");
	for (int figure = 0; figure < FIGURE_COUNT; figure++) {
		double factor = slowdown(pair, norms, figure);

		if (factor >= SLOW_FACTOR) {
			WRITE(row->cells[NOTE], "%s%s %s %.1fx", *lead == ',' ? "" : "  ", lead,
			      columns[figure], factor);
			lead = ",";
		}
	}
}

static void widen(int widths[COLUMN_COUNT], const struct row *row)
{
	for (int column = 0; column < COLUMN_COUNT; column++)
		widths[column] = (int)max_u64(widths[column], strlen(row->cells[column].text));
}

static void print_row(const int widths[COLUMN_COUNT], const struct row *row)
{
	for (int column = 0; column < NOTE; column++)
		printf("%s%*s", column ? "  " : "",
		       column < RATE ? -widths[column] : widths[column], row->cells[column].text);
	puts(row->cells[NOTE].text);
}

/* Only for RDMA, since the table has all that TCP counts. */
static void print_risen_counters(const struct pair *pair)
{
	for (int end = 0; end < END_COUNT && pair->transport == TRANSPORT_RDMA; end++) {
		const struct kvl_link_end *info = &pair->ends[end];
		bool any = false;

		for (unsigned i = 0; i < info->counter_count; i++) {
			if (!info->counters[i].value)
				continue;
			if (!any)
				printf("worker %u with lane %u.%u, at %s of %s:", pair->worker,
				       pair->server, pair->lane, info->device, info->host);
			printf("%s %s +%" PRIu64, any ? "," : "", info->counters[i].name,
			       info->counters[i].value);
			any = true;
		}
		if (any)
			putchar('\n');
	}
}

static void print_legend(const struct pair *pairs, size_t count, bool any_note)
{
	bool rdma = false, emulated = false;

	for (size_t i = 0; i < count; i++) {
		rdma |= pairs[i].transport == TRANSPORT_RDMA;
		emulated |= is_emulated(&pairs[i]);
	}
	puts("\nA lane is SERVER.LANE, and up is towards it. A/B is the worker's end and the "
	     "lane's.");
	if (any_note)
		puts("SLOW says how many times worse a figure is than the median of like pairs.");
	else
		puts("All data was right, and no pair is twice as slow as the median of like "
		     "pairs.");
	if (emulated)
		puts("* The RDMA device is emulated (Soft-RoCE): these figures predict no real "
		     "card.");
	if (rdma)
		puts("RDMA counters are per port, so they include any other traffic on it.");
	for (size_t i = 0; i < count; i++)
		print_risen_counters(&pairs[i]);
}

static int print_table(const struct pair *pairs, size_t count, const struct norms *norms)
{
	/* clang-format off */
	static const struct row heading = {{
		{"worker"}, {"lane"}, {"link"}, {"device"}, {"Gb/s"}, {"MTU"},
		{"p50"}, {"p99"}, {"up"}, {"down"}, {"retries"}, {""},
	}};
	/* clang-format on */
	int widths[COLUMN_COUNT] = {0};
	struct row row;

	widen(widths, &heading);
	for (size_t i = 0; i < count; i++) {
		describe(&pairs[i], norms, &row);
		widen(widths, &row);
	}
	print_row(widths, &heading);
	for (size_t i = 0; i < count; i++) {
		describe(&pairs[i], norms, &row);
		print_row(widths, &row);
	}
	print_legend(pairs, count, widths[NOTE] > 0);
	return flush_output();
}

int pairs_print(const struct pair *pairs, size_t count, bool json)
{
	struct norms norms;
	int status = find_norms(pairs, count, &norms);

	if (!status && !json)
		return print_table(pairs, count, &norms);
	for (size_t i = 0; i < count && !status; i++)
		status = print_json(&pairs[i], &norms);
	return status;
}
