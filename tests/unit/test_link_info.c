/* What a link's end tells of its device, read from made-up folders of sysfs. */
#include "unit.h"

#include <sys/utsname.h>

#include "base/sized.h"
#include "base/text.h"
#include "link/rdma/rdma.h"

/* The script runs in an empty folder, which stands for both the device's and the port's. */
static struct link_info info_after(const char *script)
{
	char folder[] = "/tmp/kvlane-test.XXXXXX", command[2048];
	struct link_info info = {0};

	assert_non_null(mkdtemp(folder));
	snprintf(command, sizeof(command), "cd %s && mkdir counters hw_counters && %s", folder,
		 script);
	assert_int_equal(system(command), 0);
	kvi_link_info_device(folder, &info);
	kvi_link_info_port(folder, &info);
	snprintf(command, sizeof(command), "rm -r %s", folder);
	assert_int_equal(system(command), 0);
	return info;
}

static uint64_t retries_of(const struct link_info *info)
{
	uint64_t retries = 0;

	for (unsigned i = 0; i < info->counter_count; i++)
		retries += info->counters[i].is_retry ? info->counters[i].value : 0;
	return retries;
}

#define CARD                                                                                       \
	"echo 28.39.1002 >fw_ver && mkdir -p device mlx5_core/module && "                          \
	"ln -s ../mlx5_core device/driver"

TEST(a_driver_has_its_own_version_or_the_kernels)
{
	struct link_info info = info_after(CARD " && echo 24.10-1.1.4 >mlx5_core/module/version");
	struct utsname system;
	char expected[sizeof(info.driver)] = "mlx5_core ";

	assert_string_equal(info.firmware, "28.39.1002");
	assert_string_equal(info.driver, "mlx5_core 24.10-1.1.4");
	assert_int_equal(uname(&system), 0);
	kvi_text_append(expected, sizeof(expected), "%s", system.release);
	info = info_after(CARD);
	assert_string_equal(info.driver, expected);
	info = info_after("echo >fw_ver && echo eth0 >parent");
	assert_string_equal(info.firmware, "");
	assert_memory_equal(info.driver, "rdma_rxe ", strlen("rdma_rxe "));
	info = info_after("true");
	assert_string_equal(info.driver, "");
}

TEST(broadcoms_and_intels_counters_are_known)
{
	struct link_info info = info_after(
		"cd hw_counters && echo 1 | tee to_retransmits seq_err_naks_rcvd rnr_naks_rcvd "
		"oos_drop_count rx_ecn_marked_pkts >rx_cnp_pkts");

	assert_int_equal(info.counter_count, 6);
	assert_int_equal(retries_of(&info), 3);
	info = info_after("cd hw_counters && echo 1 | tee cnpHandled cnpSent >RxECNMrkd");
	assert_int_equal(info.counter_count, 3);
	assert_int_equal(retries_of(&info), 0);
}

TEST(a_port_with_more_counters_than_fit_keeps_its_retries)
{
	struct link_info info = info_after(
		"cd counters && echo 1 | tee symbol_error link_error_recovery link_downed "
		"port_rcv_errors port_xmit_discards port_xmit_wait local_link_integrity_errors "
		">excessive_buffer_overrun_errors && cd ../hw_counters && echo 1 | tee "
		"local_ack_timeout_err packet_seq_err implied_nak_seq_err rnr_nak_retry_err "
		"roce_adp_retrans to_retransmits seq_err_naks_rcvd rnr_naks_rcvd duplicate_request "
		"out_of_sequence out_of_buffer np_ecn_marked_roce_packets np_cnp_sent "
		"rp_cnp_handled oos_drop_count rx_ecn_marked_pkts >rx_cnp_pkts");

	assert_int_equal(info.counter_count, MAX_LINK_INFO_COUNTERS);
	assert_int_equal(retries_of(&info), 8);
}

TEST(a_callers_shorter_struct_is_not_overrun)
{
	const struct link_info info = {.host = "gpu1", .firmware = "1.2", .gid = "fe80::1"};
	struct kvl_link_end end = {.size = first_size(kvl_link_end), .firmware = "the caller's"};

	kvi_link_info_publish(&info, &end);
	assert_int_equal(end.size, first_size(kvl_link_end));
	assert_string_equal(end.host, "gpu1");
	assert_string_equal(end.firmware, "the caller's");
	end.size = sizeof(end);
	kvi_link_info_publish(&info, &end);
	assert_string_equal(end.firmware, "1.2");
	assert_string_equal(end.gid, "fe80::1");
}

TEST(a_peers_texts_are_ended_and_cleaned)
{
	struct link_info info;

	memset(&info, '\033', sizeof(info));
	kvi_link_info_sanitize(&info);
	assert_int_equal(strspn(info.firmware, "?"), sizeof(info.firmware) - 1);
	assert_int_equal(strspn(info.driver, "?"), sizeof(info.driver) - 1);
	assert_int_equal(strspn(info.gid, "?"), sizeof(info.gid) - 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_driver_has_its_own_version_or_the_kernels),
		cmocka_unit_test(broadcoms_and_intels_counters_are_known),
		cmocka_unit_test(a_port_with_more_counters_than_fit_keeps_its_retries),
		cmocka_unit_test(a_callers_shorter_struct_is_not_overrun),
		cmocka_unit_test(a_peers_texts_are_ended_and_cleaned),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
