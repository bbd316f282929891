/* Compares the pairs that `kvlane-bench links` has measured, and prints them. */
#include "links_pair.h"
#include "origin.h"

/* A pair is slow when one of its figures is this many times worse than is usual for its kind. */
#define SLOW_FACTOR 2.0

/* A pair is judged by the flows that it has to itself, and by its round trip. */
enum { FIGURE_ROUND_TRIP = FLOW_INCAST, FIGURE_COUNT };

/* Pairs within a host are no yardstick for those between hosts. */
enum { KIND_COUNT = 2 * (TRANSPORT_TCP + 1) };

static const char *const flow_names[FLOW_COUNT] = {"up", "down", "write", "both", "incast"};

/* The median pace of each kind of pair; of two middle ones, the better. */
struct norms {
	double pace[KIND_COUNT][FIGURE_COUNT];
};

static unsigned kind_of(const struct pair *pair)
{
	return 2 * pair->transport + pair_is_within_host(pair);
}

/* The time that something takes, so lower is better for every figure. */
static double pace_of(const struct pair *pair, int figure)
{
	return figure == FIGURE_ROUND_TRIP ? (double)pair->round_trip.median
					   : 1 / pair->flows[figure].bytes_per_second;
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

/* 0 where no line is crossed, or its rate means nothing. */
static double share_of(const struct pair *pair, double rate, uint32_t megabits)
{
	return is_emulated(pair) || pair_is_within_host(pair) ? 0 : share_of_line(rate, megabits);
}

/* The slower end sets the line rate. */
static double flow_share(const struct pair *pair, enum flow flow)
{
	return share_of(pair, pair->flows[flow].bytes_per_second,
			min_u64(pair->ends[AT_WORKER].megabits, pair->ends[AT_LANE].megabits));
}

static double incast_share(const struct pair *pair)
{
	return share_of(pair, pair->incast_at_port, pair->ends[AT_LANE].megabits);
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

/* ---- JSON ----------------------------------------------------------------------------------- */

static json_t *number_if(bool known, uint64_t number)
{
	return known ? json_integer((json_int_t)number) : json_null();
}

static json_t *text_if_any(const char *text)
{
	return *text ? json_string(text) : json_null();
}

static json_t *retries_json(const struct kvl_link_end *end)
{
	uint64_t retries;
	bool counted = count_retries(end, &retries);

	return number_if(counted, retries);
}

static json_t *counters_json(const struct kvl_link_end *end)
{
	json_t *counters = json_object();

	for (unsigned i = 0; i < end->counter_count; i++)
		json_object_set_new(counters, end->counters[i].name,
				    json_integer((json_int_t)end->counters[i].value));
	return counters;
}

static json_t *end_json(const struct pair *pair, int which)
{
	const struct kvl_link_end *end = &pair->ends[which], *incast = &pair->incast_ends[which];

	/* clang-format off */
	return json_pack("{ss so so so so so so so so so so so}",
		"host", end->host,
		"address", text_if_any(end->address),
		"device", text_if_any(end->device),
		"firmware", text_if_any(end->firmware),
		"driver", text_if_any(end->driver),
		"gid", text_if_any(end->gid),
		"megabits_per_second", number_if(end->megabits, end->megabits),
		"mtu", number_if(end->mtu, end->mtu),
		"retries", retries_json(end),
		"counters", counters_json(end),
		"incast_retries", retries_json(incast),
		"incast_counters", counters_json(incast));
	/* clang-format on */
}

static json_t *with_field(json_t *object, const char *prefix, const char *name, json_t *value)
{
	return json_merged(object, json_pack("{so}", phrase_of("%s_%s", prefix, name).text, value));
}

static json_t *with_rate(json_t *object, const char *prefix, double rate, double share)
{
	object = with_field(object, prefix, "bytes_per_second", json_real(rate));
	object = with_field(object, prefix, "gigabits_per_second", json_real(in_gigabits(rate)));
	return with_field(object, prefix, "line_rate_share", share_json(share));
}

static json_t *pair_json(const struct pair *pair, const struct norms *norms)
{
	static const char *const scopes[TRANSPORT_TCP + 1] = {
		[TRANSPORT_RDMA] = "port", [TRANSPORT_TCP] = "connection"};
	json_t *slow = json_array();

	for (int figure = 0; figure < FIGURE_COUNT; figure++) {
		const char *name = figure == FIGURE_ROUND_TRIP ? "round_trip" : flow_names[figure];

		if (slowdown(pair, norms, figure) >= SLOW_FACTOR)
			json_array_append_new(slow, json_string(name));
	}
	/* clang-format off */
	json_t *object = json_pack("{ss si si si ss sf sf so si sf so so so ss? sb sb si}",
		"benchmark", "links",
		"worker", (int)pair->worker,
		"server", (int)pair->server,
		"lane", (int)pair->lane,
		"transport", kvi_transport_name(pair->transport),
		"median_us", in_microseconds(pair->round_trip.median),
		"p99_us", in_microseconds(pair->round_trip.p99),
		"tail_us", tail_json(pair->round_trip.p99, pair->round_trips),
		"round_trips", (int)pair->round_trips,
		"messages_per_second", pair->messages_per_second,
		"slow", slow,
		"worker_end", end_json(pair, AT_WORKER),
		"lane_end", end_json(pair, AT_LANE),
		"counters_per", scopes[pair->transport],
		"verified", (int)pair->verified,
		"emulated", is_emulated(pair),
		"incast_workers", (int)pair->incast_workers);
	/* clang-format on */
	for (enum flow flow = 0; flow < FLOW_COUNT; flow++) {
		const struct flow_rate *rate = &pair->flows[flow];

		object = with_rate(object, flow_names[flow], rate->bytes_per_second,
				   flow_share(pair, flow));
		object = with_field(object, flow_names[flow], "rounds",
				    json_integer((json_int_t)rate->rounds));
	}
	return with_rate(object, "incast_total", pair->incast_total, incast_share(pair));
}

/* ---- Tables --------------------------------------------------------------------------------- */

/* The columns of the table of paths, and of the table of flows. Both begin with the pair. */
enum { WORKER, LANE, LINK, DEVICE, RATE, MTU, TRIPS, P50, P99, MESSAGES, RETRIES, COLUMN_COUNT };
enum { FIRST_FLOW = LINK, TOTAL = FIRST_FLOW + FLOW_COUNT, ROUNDS, INCAST_RETRIES };

struct row {
	struct phrase cells[COLUMN_COUNT], note;
};

struct table {
	struct row heading;
	int text_columns; /* which come first, and are set to the left */
	void (*describe)(const struct pair *pair, const struct norms *norms, struct row *row);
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

static struct phrase retries_at(const struct pair *pair, const struct kvl_link_end ends[END_COUNT])
{
	struct phrase both = {""};

	for (int end = 0; end < END_COUNT; end++) {
		uint64_t retries;

		if (count_retries(&ends[end], &retries))
			WRITE(both, "%s%" PRIu64, end ? "/" : "", retries);
		else if (!end || pair->transport != TRANSPORT_SHM)
			WRITE(both, "%s-", end ? "/" : "");
	}
	return both;
}

static void describe_ends(const struct pair *pair, struct row *row)
{
	struct phrase devices[END_COUNT] = {0}, rates[END_COUNT] = {0}, mtus[END_COUNT] = {0};

	for (int end = 0; end < END_COUNT; end++) {
		const struct kvl_link_end *info = &pair->ends[end];

		WRITE(devices[end], "%s", info->device);
		if (info->megabits)
			WRITE(rates[end], "%g", info->megabits / 1000.0);
		if (info->mtu)
			WRITE(mtus[end], "%u", info->mtu);
	}
	row->cells[DEVICE] = both_ends(devices);
	row->cells[RATE] = both_ends(rates);
	row->cells[MTU] = both_ends(mtus);
}

static void note_if_slow(struct row *row, const char *column, double factor)
{
	if (factor >= SLOW_FACTOR)
		WRITE(row->note, "%s %s %.1fx",
		      strstr(row->note.text, "SLOW") ? "," : "  << SLOW:", column, factor);
}

static void describe_path(const struct pair *pair, const struct norms *norms, struct row *row)
{
	WRITE(row->cells[LINK], "%s%s", kvi_transport_name(pair->transport),
	      is_emulated(pair) ? "*" : "");
	describe_ends(pair, row);
	WRITE(row->cells[TRIPS], "%u", pair->round_trips);
	row->cells[P50] = format_time(pair->round_trip.median);
	row->cells[P99] = format_tail(pair->round_trip.p99, pair->round_trips);
	row->cells[MESSAGES] = format_count(pair->messages_per_second);
	row->cells[RETRIES] = retries_at(pair, pair->ends);
	if (!pair->verified)
		WRITE(row->note, "  << WRONG DATA");
	note_if_slow(row, "p50", slowdown(pair, norms, FIGURE_ROUND_TRIP));
}

static struct phrase rate_and_share(double rate, double share)
{
	struct phrase cell = format_gigabits(rate);

	if (share > 0)
		WRITE(cell, " (%s)", format_share(share).text);
	return cell;
}

static void describe_flows(const struct pair *pair, const struct norms *norms, struct row *row)
{
	uint64_t fewest = UINT64_MAX;

	for (int flow = 0; flow < FLOW_COUNT; flow++) {
		row->cells[FIRST_FLOW + flow] =
			rate_and_share(pair->flows[flow].bytes_per_second, flow_share(pair, flow));
		fewest = min_u64(fewest, pair->flows[flow].rounds);
		if (flow != FLOW_INCAST)
			note_if_slow(row, flow_names[flow], slowdown(pair, norms, flow));
	}
	row->cells[TOTAL] = rate_and_share(pair->incast_total, incast_share(pair));
	WRITE(row->cells[ROUNDS], "%" PRIu64, fewest);
	row->cells[INCAST_RETRIES] = retries_at(pair, pair->incast_ends);
}

static void describe(const struct table *table, const struct pair *pair, const struct norms *norms,
		     struct row *row)
{
	*row = (struct row){0};
	WRITE(row->cells[WORKER], "%u %s", pair->worker, pair->ends[AT_WORKER].host);
	WRITE(row->cells[LANE], "%u.%u %s", pair->server, pair->lane, pair->ends[AT_LANE].host);
	table->describe(pair, norms, row);
}

static void widen(int widths[COLUMN_COUNT], const struct row *row)
{
	for (int column = 0; column < COLUMN_COUNT; column++)
		widths[column] = (int)max_u64(widths[column], strlen(row->cells[column].text));
}

static void print_row(const struct table *table, const int widths[COLUMN_COUNT],
		      const struct row *row)
{
	for (int column = 0; column < COLUMN_COUNT && widths[column]; column++)
		printf("%s%*s", column ? "  " : "",
		       column < table->text_columns ? -widths[column] : widths[column],
		       row->cells[column].text);
	puts(row->note.text);
}

/* Says whether any row has a note. */
static bool print_table(const struct table *table, const struct pair *pairs, size_t count,
			const struct norms *norms)
{
	int widths[COLUMN_COUNT] = {0};
	bool any_note = false;
	struct row row;

	widen(widths, &table->heading);
	for (size_t i = 0; i < count; i++) {
		describe(table, &pairs[i], norms, &row);
		widen(widths, &row);
	}
	print_row(table, widths, &table->heading);
	for (size_t i = 0; i < count; i++) {
		describe(table, &pairs[i], norms, &row);
		print_row(table, widths, &row);
		any_note |= row.note.text[0] != '\0';
	}
	return any_note;
}

/* Only for RDMA, since the table has all that TCP counts. */
static void print_risen_counters(const struct pair *pair, const struct kvl_link_end ends[END_COUNT],
				 const char *when)
{
	for (int end = 0; end < END_COUNT && pair->transport == TRANSPORT_RDMA; end++) {
		const struct kvl_link_end *info = &ends[end];
		bool any = false;

		for (unsigned i = 0; i < info->counter_count; i++) {
			if (!info->counters[i].value)
				continue;
			if (!any)
				printf("worker %u with lane %u.%u%s, at %s of %s:", pair->worker,
				       pair->server, pair->lane, when, info->device, info->host);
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
	puts("\nA lane is SERVER.LANE, and A/B is the worker's end and the lane's. Up is towards "
	     "the lane.\n"
	     "Both is up and write at once. In an incast all workers send up, and total is their "
	     "sum;\n"
	     "the retries beside it are the incast's. Rounds is the fewest behind a rate in its "
	     "row.");
	if (rdma)
		puts("On RDMA the lane READs for up, the worker READs for down, and the lane "
		     "WRITEs for write.");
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
	for (size_t i = 0; i < count; i++) {
		print_risen_counters(&pairs[i], pairs[i].ends, "");
		print_risen_counters(&pairs[i], pairs[i].incast_ends, " in the incast");
	}
}

static int print_tables(const struct pair *pairs, size_t count, const struct norms *norms)
{
	/* clang-format off */
	static const struct table paths = {
		{.cells = {{"worker"}, {"lane"}, {"link"}, {"device"}, {"Gb/s"}, {"MTU"},
			   {"trips"}, {"p50"}, {"p99"}, {"msg/s"}, {"retries"}}},
		RATE, describe_path,
	};
	static const struct table flows = {
		{.cells = {{"worker"}, {"lane"}, {"up"}, {"down"}, {"write"}, {"both"},
			   {"incast"}, {"total"}, {"rounds"}, {"retries"}}},
		FIRST_FLOW, describe_flows,
	};
	/* clang-format on */
	bool any_note = print_table(&paths, pairs, count, norms);

	puts("\nGb/s in one direction, with the share of the line rate where that is known:");
	any_note |= print_table(&flows, pairs, count, norms);
	print_legend(pairs, count, any_note);
	return flush_output();
}

int pairs_print(const struct pair *pairs, size_t count, bool json, const char *label)
{
	struct norms norms;
	int status = find_norms(pairs, count, &norms);

	if (!status && !json)
		return print_tables(pairs, count, &norms);
	for (size_t i = 0; i < count && !status; i++)
		status = print_json_line(with_origin(pair_json(&pairs[i], &norms), label));
	return status;
}
