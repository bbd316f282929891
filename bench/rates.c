#include "rates.h"

#include "stats.h"

#define COLUMNS " %10s %10s %9s %5s %8s  %s"

struct rates rates_of(uint64_t ops, uint64_t size, uint64_t nanoseconds,
		      const struct busiest_port *port)
{
	double messages = (double)ops / in_seconds(max_u64(nanoseconds, 1));
	double bytes = messages * (double)size;

	return (struct rates){bytes, bytes, bytes, messages, *port};
}

double others_share(int members)
{
	return (double)(members - 1) / members;
}

json_t *with_rates(json_t *object, const struct rates *rates)
{
	const char *port = rates->port.name.text;

	/* clang-format off */
	return json_merged(object, json_pack("{sf sf sf so ss? sf}",
		"algorithm_bytes_per_second", rates->algorithm,
		"bus_bytes_per_second", rates->bus,
		"link_gigabits_per_second", in_gigabits(rates->link),
		"line_rate_share", share_json(rates->port.share),
		"busiest_port", *port ? port : NULL,
		"messages_per_second", rates->messages));
	/* clang-format on */
}

void rates_print_legend(void)
{
	puts("algbw and busbw are as in nccl-tests. link and msg/s are one worker's, in one "
	     "direction.\n"
	     "line is the busiest port's share of its line rate, where that is known.");
}

void rates_print_heading(void)
{
	printf(COLUMNS "\n", "algbw", "busbw", "link Gb/s", "line", "msg/s", "verified");
}

int rates_print(const struct rates *rates, bool verified)
{
	const char *port = rates->port.name.text;

	printf(COLUMNS, format_rate(rates->algorithm).text, format_rate(rates->bus).text,
	       format_gigabits(rates->link).text, format_share(rates->port.share).text,
	       format_count(rates->messages).text, verified ? "yes" : "NO");
	if (*port)
		printf("  (%s)", port);
	putchar('\n');
	return flush_output();
}
