/* The parts of `kvlane-bench links` that real jobs can't pin down: made-up ports and figures. */
#include "../unit/unit.h"

#include <unistd.h>

#include "../../bench/links_pair.h"
#include "link/rdma/rdma.h"

/* The script runs in the port's folder. */
static struct kvl_link_end info_of_port(const char *script)
{
	char folder[] = "/tmp/kvlane-test.XXXXXX", command[1024];
	struct link_info info = {.host = "gpu1", .device = "mlx5_0:1"};
	struct kvl_link_end end = {.size = sizeof(end)};

	assert_non_null(mkdtemp(folder));
	snprintf(command, sizeof(command), "cd %s && mkdir counters hw_counters && %s", folder,
		 script);
	assert_int_equal(system(command), 0);
	kvi_link_info_port(folder, &info);
	snprintf(command, sizeof(command), "rm -r %s", folder);
	assert_int_equal(system(command), 0);
	kvi_link_info_publish(&info, &end);
	return end;
}

static struct pair pair_of(uint32_t worker, enum transport transport, double up)
{
	return (struct pair){.worker = worker,
			     .transport = transport,
			     .verified = true,
			     .round_trip = {5000, 9000},
			     .bytes_per_second = {up, 8e9},
			     .ends = {{.host = "gpu1"}, {.host = "gpu2"}}};
}

/* Valid until the next call. */
static const char *printed(const struct pair *pairs, size_t count, bool json)
{
	static char text[8192];
	FILE *capture = tmpfile();
	int own = dup(STDOUT_FILENO);

	assert_non_null(capture);
	fflush(stdout);
	dup2(fileno(capture), STDOUT_FILENO);

	int status = pairs_print(pairs, count, json);

	dup2(own, STDOUT_FILENO);
	close(own);
	assert_int_equal(status, 0);
	assert_int_equal(fseek(capture, 0, SEEK_SET), 0);
	text[fread(text, 1, sizeof(text) - 1, capture)] = '\0';
	fclose(capture);
	return text;
}

static void assert_has_once(const char *text, const char *part)
{
	const char *first = strstr(text, part);

	if (!first || strstr(first + 1, part))
		fail_msg("\"%s\" is not just once in: %s", part, text);
}

TEST(a_ports_retries_are_summed_and_its_other_counters_listed)
{
	struct pair pair = pair_of(0, TRANSPORT_RDMA, 8e9);

	pair.ends[AT_WORKER] = info_of_port(
		"echo '100 Gb/sec (4X EDR)' >rate && echo 'N/A (no PMA)' >counters/symbol_error && "
		"echo 0 >counters/link_downed && cd hw_counters && echo 3 >packet_seq_err && "
		"echo 4 >local_ack_timeout_err && echo 5000000000 >np_cnp_sent");
	pair.ends[AT_LANE].megabits = info_of_port("echo '2.5 Gb/sec (1X SDR)' >rate").megabits;
	assert_int_equal(pair.ends[AT_WORKER].counter_count, 4);

	const char *table = printed(&pair, 1, false);

	assert_has_once(table, " mlx5_0:1/-  100/2.5 ");
	assert_has_once(table, " 7/-\n");
	assert_has_once(table, "per port");
	assert_has_once(table, "at mlx5_0:1 of gpu1: local_ack_timeout_err +4, packet_seq_err +3, "
			       "np_cnp_sent +5000000000\n");
	assert_null(strstr(table, "emulated"));

	pair.ends[AT_LANE].emulated = true;
	assert_has_once(printed(&pair, 1, false), " rdma* ");
	assert_has_once(printed(&pair, 1, true), "\"emulated\": true");
}

TEST(a_pair_is_slow_only_beside_its_like)
{
	struct pair pairs[] = {
		pair_of(0, TRANSPORT_RDMA, 8e9), pair_of(1, TRANSPORT_RDMA, 2e9),
		pair_of(2, TRANSPORT_RDMA, 5e9), pair_of(3, TRANSPORT_RDMA, 8e9),
		pair_of(4, TRANSPORT_TCP, 1e9),  pair_of(5, TRANSPORT_TCP, 9e9),
	};

	pairs[1].round_trip.median *= 3;
	pairs[5].ends[AT_LANE] = pairs[5].ends[AT_WORKER];

	const char *table = printed(pairs, ARRAY_SIZE(pairs), false);

	assert_has_once(table, "<<");
	assert_has_once(table, "  << SLOW: up 4.0x, p50 3.0x\n2 gpu1");
	assert_has_once(printed(pairs, ARRAY_SIZE(pairs), true),
			"\"slow\": [\"up\", \"round_trip\"]");
}

TEST(a_peers_link_info_is_cut_to_size)
{
	struct link_info info;

	memset(&info, '\033', sizeof(info));
	kvi_link_info_sanitize(&info);
	assert_int_equal(info.counter_count, MAX_LINK_INFO_COUNTERS);
	assert_null(strchr(info.host, '\033'));
	assert_null(strchr(info.counters[MAX_LINK_INFO_COUNTERS - 1].name, '\033'));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_ports_retries_are_summed_and_its_other_counters_listed),
		cmocka_unit_test(a_pair_is_slow_only_beside_its_like),
		cmocka_unit_test(a_peers_link_info_is_cut_to_size),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
