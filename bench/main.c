#include "benchmarks.h"
#include "support/command.h"

static const char usage[] =
	"Usage: kvlane-bench BENCHMARK [FLAG]...\n"
	"Measures the speed of kvlane. Each benchmark checks its data, and answers --help.\n"
	"\n"
	"  collective  workers all-reduce, gather or exchange values, with no server\n"
	"  pushpull    workers push values and get their sum back\n"
	"  push        workers only push\n"
	"  pull        workers only pull\n"
	"  rows        workers push and pull random rows of a table\n"
	"  growth      a table gets only new ids: the slowest push, and the memory of a row\n"
	"  objects     workers get, put and delete objects, and the memory of one\n"
	"  links       each pair of a worker and a lane by itself, with its device and retries\n"
	"  sum         the summing kernels alone, on one thread\n"
	"  report      links, collectives, scaling, kernels and peers, as one HTML page\n"
	"  compare     the ratios of two runs' figures, with an exit status for a slower run\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench pushpull --transport tcp\n"
	"  kvlane-bench sum --help\n"
	"  kvlane-bench --version\n";

int main(int argc, char **argv)
{
	static const struct subcommand benchmarks[] = {
		{"pushpull", bench_transfer},     {"push", bench_transfer},
		{"pull", bench_transfer},         {"rows", bench_rows},
		{"links", bench_links},           {"sum", bench_sum},
		{"report", bench_report},         {"compare", bench_compare},
		{"collective", bench_collective}, {"growth", bench_growth},
		{"objects", bench_objects},       {0},
	};

	return run_subcommand("kvlane-bench", usage, benchmarks, argc, argv);
}
