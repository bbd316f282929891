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
			     .flows = {{up, 9}, {8e9, 9}, {8e9, 9}, {6e9, 7}, {1e9, 9}},
			     .ends = {{.host = "gpu1"}, {.host = "gpu2"}}};
}

/* Valid until the next call. */
static const char *printed(const struct pair *pairs, size_t count, bool json)
{
	static char text[16384];
	FILE *capture = tmpfile();
	int own = dup(STDOUT_FILENO);

	assert_non_null(capture);
	fflush(stdout);
	dup2(fileno(capture), STDOUT_FILENO);

	int status = pairs_print(pairs, count, json, NULL);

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
	pairs[1].flows[FLOW_WRITE].bytes_per_second /= 2;
	pairs[5].ends[AT_LANE] = pairs[5].ends[AT_WORKER];

	const char *table = printed(pairs, ARRAY_SIZE(pairs), false);

	assert_has_once(table, "  << SLOW: p50 3.0x\n2 gpu1");
	assert_has_once(table, "  << SLOW: up 4.0x, write 2.0x\n2 gpu1");
	assert_null(strstr(strstr(table, "write 2.0x"), "<<"));
	assert_has_once(printed(pairs, ARRAY_SIZE(pairs), true),
			"\"slow\": [\"up\", \"write\", \"round_trip\"]");
}

TEST(a_share_of_the_line_rate_is_given_only_where_a_real_line_is_crossed)
{
	struct pair pair = pair_of(0, TRANSPORT_RDMA, 10e9);

	pair.ends[AT_WORKER].megabits = 100000;
	pair.ends[AT_LANE].megabits = 400000;
	pair.incast_total = 30e9;
	pair.incast_at_port = 25e9;
	assert_has_once(
		printed(&pair, 1, false),
		" 80.0 (80%)  64.0 (64%)  64.0 (64%)  48.0 (48%)  8.00 (8%)  240 (50%)       7 ");
	assert_has_once(printed(&pair, 1, true), "\"up_line_rate_share\": 0.8,");

	struct pair others[] = {pair, pair, pair};

	others[0].ends[AT_LANE].emulated = true;
	others[1].ends[AT_LANE].megabits = 0;
	others[2].ends[AT_LANE] = pair.ends[AT_WORKER];
	assert_null(strchr(printed(others, ARRAY_SIZE(others), false), '%'));
	assert_null(strstr(printed(others, ARRAY_SIZE(others), true), "share\": 0"));
}

TEST(an_end_has_its_firmware_driver_and_gid_and_the_incasts_counters)
{
	struct pair pair = pair_of(0, TRANSPORT_RDMA, 8e9);

	pair.ends[AT_LANE] = (struct kvl_link_end){.host = "gpu2",
						   .device = "mlx5_1:1",
						   .firmware = "28.39.1002",
						   .driver = "mlx5_core 6.12.9",
						   .gid = "::ffff:192.0.2.2"};
	pair.incast_ends[AT_LANE] = info_of_port("echo 6 >hw_counters/packet_seq_err");
	assert_has_once(printed(&pair, 1, true),
			"\"firmware\": \"28.39.1002\", \"driver\": \"mlx5_core 6.12.9\", "
			"\"gid\": \"::ffff:192.0.2.2\"");
	assert_has_once(printed(&pair, 1, true), "\"incast_retries\": 6");
	assert_has_once(printed(&pair, 1, false), " -/6\n");
	assert_has_once(printed(&pair, 1, false),
			"in the incast, at mlx5_0:1 of gpu1: packet_seq_err +6");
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
		cmocka_unit_test(
			a_share_of_the_line_rate_is_given_only_where_a_real_line_is_crossed),
		cmocka_unit_test(an_end_has_its_firmware_driver_and_gid_and_the_incasts_counters),
		cmocka_unit_test(a_peers_link_info_is_cut_to_size),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
