/* Settings: where they come from, how they may be spelt, and what a bad one is told. */
#include "unit.h"

#include <ctype.h>

#include "base/clock.h"
#include "base/option_table.h"
#include "environment.h"

#define JOB "scheduler=head:9000", "workers=4"

static struct options options;

static int load(const char *const *variables, const char *const *given)
{
	return load_with_only(variables, given, &options);
}

TEST(no_settings_make_a_job_of_one)
{
	assert_int_equal(load(STRINGS("KVLANE_WORKERS=", "DMLC_ROLE= \r"), STRINGS("lanes=2")), 0);
	assert_true(options.alone);
	assert_int_equal(options.workers, 1);
	assert_int_equal(options.rank, 0);
	assert_true(options.auth);
}

TEST(options_outrank_our_variables_which_outrank_dmlc)
{
	const char *const *variables =
		STRINGS("KVLANE_WORKERS=3", "KVLANE_SCHEDULER=ours:2", "DMLC_NUM_WORKER=2",
			"DMLC_NUM_SERVER=1", "DMLC_PS_ROOT_URI=theirs", "DMLC_PS_ROOT_PORT=1");

	assert_int_equal(load(variables + 2, NULL), 0);
	assert_int_equal(options.workers, 2);
	assert_string_equal(options.scheduler.host, "theirs");
	assert_int_equal(options.scheduler.port, 1);

	assert_int_equal(load(variables, NULL), 0);
	assert_int_equal(options.workers, 3);
	assert_string_equal(options.scheduler.host, "ours");
	assert_int_equal(options.scheduler.port, 2);

	assert_int_equal(load(variables, STRINGS("workers=9", JOB)), 0);
	assert_int_equal(options.workers, 4);
	assert_int_equal(options.servers, 1);
	assert_int_equal(options.scheduler.port, 9000);
}

TEST(a_token_file_option_outranks_a_token_variable)
{
	assert_int_equal(load(STRINGS("KVLANE_TOKEN=old"), STRINGS("token_file=/new")), 0);
	assert_string_equal(options.token, "");
	assert_int_equal(load(STRINGS("KVLANE_TOKEN=new", "KVLANE_TOKEN_FILE=/old"), NULL), 0);
	assert_string_equal(options.token, "new");
	assert_int_equal(load(NULL, STRINGS("token=new", "token_file=/old")), 0);
	assert_string_equal(options.token, "new");
}

TEST(ps_lite_variables_give_way_to_ours)
{
	const char *const *variables =
		STRINGS("DMLC_ENABLE_RDMA=IBVerbs\r", "PS_VERBOSE=2", "DMLC_WORKER_ID=7");

	assert_int_equal(load(variables, STRINGS(JOB)), 0);
	assert_int_equal(options.transport, TRANSPORT_RDMA);
	assert_int_equal(options.log, LOG_DEBUG);
	assert_int_equal(options.rank, -1);
	assert_int_equal(options.rank_wish, 7);

	assert_int_equal(load(variables, STRINGS(JOB, "transport=tcp", "log=off", "rank=1")), 0);
	assert_int_equal(options.transport, TRANSPORT_TCP);
	assert_int_equal(options.log, LOG_OFF);
	assert_int_equal(options.rank_wish, -1);
}

TEST(case_spaces_and_carriage_returns_do_not_matter)
{
	assert_int_equal(load(STRINGS("DMLC_ROLE= Server\r", "KVLANE_SERVERS=\t2 \r\n"),
			      STRINGS(" Scheduler = Head:9000\r", "WORKERS=4", "Transport=TCP ",
				      "peer-timeout=0.25s", "pool_bytes=2 MiB", "auth=False",
				      "token= Mixed Case\r", "ports=7000 - 7009")),
			 0);
	assert_int_equal(options.role, KVL_ROLE_SERVER);
	assert_int_equal(options.servers, 2);
	assert_string_equal(options.scheduler.host, "Head");
	assert_int_equal(options.transport, TRANSPORT_TCP);
	assert_int_equal(options.peer_timeout, 250 * MILLISECOND);
	assert_int_equal(options.stall_warning, 250 * MILLISECOND);
	assert_int_equal(options.pool_bytes, 2 * MiB);
	assert_false(options.auth);
	assert_string_equal(options.token, "Mixed Case");
	assert_int_equal(options.ports.first, 7000);
	assert_int_equal(options.ports.last, 7009);
}

static void assert_every_source_is_named(const struct option_row *row, const char *value)
{
	char variable[64], setting[2 * PATH_BYTES];

	snprintf(setting, sizeof(setting), "%s=%s", row->doc.name, value);
	assert_refused(load(NULL, STRINGS(setting)), -EINVAL, "option", row->doc.name, "must");

	snprintf(variable, sizeof(variable), "KVLANE_%s", row->doc.name);
	for (char *letter = variable; *letter; letter++)
		*letter = (char)toupper(*letter);
	for (const char *const *name = STRINGS(variable, row->dmlc); *name; name++) {
		snprintf(setting, sizeof(setting), "%s=%s", *name, value);
		assert_refused(load(STRINGS(setting), NULL), -EINVAL, *name, "must");
	}
}

TEST(a_bad_value_of_any_option_names_its_source)
{
	char too_long[PATH_BYTES + 1] = "";
	const struct option_row *row;

	memset(too_long, 'x', PATH_BYTES);
	for (size_t i = 0; (row = kvi_option_row(i)); i++) {
		assert_every_source_is_named(row, too_long);
		if (row->type == OPTION_TEXT) {
			assert_null(strstr(kvl_error(), "xxx")); /* it might be the token */
			continue;
		}
		assert_every_source_is_named(row, "1,5");
		assert_message_has(STRINGS(row->type == OPTION_HOSTS ? "\"1\"" : "\"1,5\""));
	}
	assert_refused(load(STRINGS("DMLC_PS_ROOT_URI=head", "DMLC_PS_ROOT_PORT=9000x"), NULL),
		       -EINVAL, "DMLC_PS_ROOT_PORT", "\"9000x\"");
	assert_refused(load(STRINGS("DMLC_WORKER_ID=-1"), STRINGS(JOB)), -EINVAL, "DMLC_WORKER_ID");
}

TEST(a_bad_value_is_shown_without_what_was_ignored)
{
	assert_refused(load(STRINGS("KVLANE_TRANSPORT= udp\r"), NULL), -EINVAL, "\"udp\"",
		       "auto|rdma|shm|tcp");
}

TEST(a_partition_is_hexadecimal_as_in_an_interfaces_name)
{
	for (const char *const *text = STRINGS("partition=0x800a", "partition= 800A\r"); *text;
	     text++) {
		assert_int_equal(load(NULL, STRINGS(*text)), 0);
		assert_int_equal(options.partition, 0x800a);
	}
}

TEST(numbers_out_of_range_are_refused)
{
	const char *const *settings = STRINGS(
		"workers=0", "workers=-1", "workers=4294967297", "workers=2.0",
		"workers=", "lanes=65", "traffic_class=256", "ring_bytes=4095", "pool_bytes=2G",
		"pool_bytes=18014398509483008K", "pool_bytes=16MM", "start_timeout=-1",
		"start_timeout=1e3", "start_timeout=.", "peer_timeout=5m", "ports=9-8", "ports=0",
		"ports=1-65536", "ports=1-", "partition=0", "partition=32769", "partition=0x",
		"partition=-1", "partition=0x0x1", "service_level=16", "roce_version=3");

	for (; *settings; settings++)
		assert_refused(load(NULL, STRINGS(*settings)), -EINVAL, "but must be");
}

TEST(an_unknown_option_is_an_error_and_an_unknown_variable_is_not)
{
	assert_refused(load(NULL, STRINGS("wokers=2")), -EINVAL, "\"wokers\"");
	assert_refused(load(NULL, STRINGS("workers")), -EINVAL, "\"workers\"", "name=value");
	assert_int_equal(load(STRINGS("KVLANE_SERVICE_HOST=x"), STRINGS("log=off")), 0);
}

TEST(partial_settings_never_run_alone)
{
	const char *const *settings = STRINGS(
		"KVLANE_ROLE=worker", "KVLANE_RANK=0", "KVLANE_WORKERS=1", "KVLANE_SERVERS=0",
		"KVLANE_SCHEDULER=head:1", "KVLANE_RENDEZVOUS=file", "DMLC_ROLE=worker",
		"DMLC_NUM_WORKER=1", "DMLC_NUM_SERVER=1", "DMLC_PS_ROOT_URI=head",
		"DMLC_PS_ROOT_PORT=1", "DMLC_WORKER_ID=0", "DMLC_SERVER_ID=0");

	for (; *settings; settings++) {
		char name[32] = "";

		memcpy(name, *settings, strcspn(*settings, "="));
		assert_refused(load(STRINGS(*settings), NULL), -EINVAL, name, "is missing");
	}
}

TEST(settings_that_contradict_each_other_are_refused)
{
	assert_refused(load(STRINGS("KVLANE_RANK=4"), STRINGS(JOB)), -EINVAL, "KVLANE_RANK is 4",
		       "end at 3");
	assert_refused(load(STRINGS("DMLC_NUM_SERVER=0"), STRINGS(JOB, "role=server")), -EINVAL,
		       "DMLC_NUM_SERVER is 0");
	assert_refused(load(NULL, STRINGS("rendezvous=file", "workers=2")), -EINVAL,
		       "needs a rank");
}

TEST(a_long_name_of_a_launchers_job_is_not_cut_within_a_character)
{
	char port[128], restarts[128], id[128] = "TORCHELASTIC_RUN_ID=";
	struct options loaded;

	for (int i = 0; i < 30; i++)
		kvi_text_append(id, sizeof(id), "\xc3\xa9");
	snprintf(port, sizeof(port), "MASTER_PORT=%070d", 1);
	for (int digits = 70; digits < 72; digits++) {
		snprintf(restarts, sizeof(restarts), "TORCHELASTIC_RESTART_COUNT=%0*d", digits, 0);
		assert_int_equal(
			load_with_only(STRINGS("WORLD_SIZE=2", "RANK=0", port, restarts, id), NULL,
				       &loaded),
			0);
		assert_true(kvi_text_is_name(loaded.local_job, sizeof(loaded.local_job)));
	}
}

TEST(addresses_have_several_forms)
{
	static const struct {
		const char *text, *host;
		uint16_t port;
	} forms[] = {
		{"head-1.example", "head-1.example", 0},
		{"10.0.0.1:65535", "10.0.0.1", 65535},
		{"::1", "::1", 0},
		{"[::1]", "::1", 0},
		{"[::1]:9000", "::1", 9000},
		{"[fe80::1%eth0]:1", "fe80::1%eth0", 1},
	};
	const char *const *bad =
		STRINGS("", ":9000", "head:", "head:0", "head:65536", "head:90x", "[::1",
			"[::1]9000", "[]:1", "tcp://head:1", "a b", "a:b:c", "fe80::1%",
			"[fe80::1%\x94]:1", "fe80::1%a b", "fe80::1%a]", "fe80::1%a%b");
	struct host_port address;

	for (size_t i = 0; i < ARRAY_SIZE(forms); i++) {
		assert_true(kvi_parse_host_port(forms[i].text, &address));
		assert_string_equal(address.host, forms[i].host);
		assert_int_equal(address.port, forms[i].port);
	}
	for (; *bad; bad++)
		if (kvi_parse_host_port(*bad, &address))
			fail_msg("\"%s\" was taken for an address", *bad);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(no_settings_make_a_job_of_one),
		cmocka_unit_test(options_outrank_our_variables_which_outrank_dmlc),
		cmocka_unit_test(a_token_file_option_outranks_a_token_variable),
		cmocka_unit_test(ps_lite_variables_give_way_to_ours),
		cmocka_unit_test(case_spaces_and_carriage_returns_do_not_matter),
		cmocka_unit_test(a_bad_value_of_any_option_names_its_source),
		cmocka_unit_test(a_bad_value_is_shown_without_what_was_ignored),
		cmocka_unit_test(a_partition_is_hexadecimal_as_in_an_interfaces_name),
		cmocka_unit_test(numbers_out_of_range_are_refused),
		cmocka_unit_test(an_unknown_option_is_an_error_and_an_unknown_variable_is_not),
		cmocka_unit_test(partial_settings_never_run_alone),
		cmocka_unit_test(settings_that_contradict_each_other_are_refused),
		cmocka_unit_test(a_long_name_of_a_launchers_job_is_not_cut_within_a_character),
		cmocka_unit_test(addresses_have_several_forms),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
