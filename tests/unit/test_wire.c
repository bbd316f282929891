/* Decoding what a peer sent, above all when it is wrong. */
#include "unit.h"

#include "wire/control.h"
#include "wire/message.h"
#include "wire/record.h"

#define SPEC(elements)                                                                             \
	{                                                                                          \
		.count = (elements), .dtype = KVL_F32, .mode = KVL_MODE_SYNC,                      \
		.reduce = KVL_REDUCE_SUM, .update = KVL_UPDATE_ASSIGN,                             \
		.compression = KVL_COMPRESS_NONE, .name = "key"                                    \
	}

/* Both decode from an allocation of the exact size, so that ASan sees a read past the end. */
static void *exact_copy(const void *data, size_t bytes)
{
	return memcpy(malloc(bytes ? bytes : 1), data, bytes);
}

static int decode_record(const void *data, size_t bytes, struct record *record)
{
	void *copy = exact_copy(data, bytes);
	int status = kvi_record_decode(copy, bytes, record);

	free(copy);
	return status;
}

static int decode_control(const void *data, size_t bytes, struct control_message *message)
{
	void *copy = exact_copy(data, bytes);
	int status = kvi_control_decode(copy, bytes, message);

	free(copy);
	return status;
}

static int decode_request(uint8_t kind, uint8_t src, uint8_t dst, size_t payload)
{
	const struct request_record request[2] = {{RECORD_REQUEST, kind, src, dst, .key = 7}};
	struct record record;
	int status = decode_record(request, sizeof(request[0]) + payload, &record);

	if (!status) {
		assert_memory_equal(&record.request, request, sizeof(request[0]));
		assert_int_equal(record.payload_bytes, payload);
	}
	return status;
}

TEST(a_requests_buffers_must_suit_its_kind)
{
	assert_int_equal(decode_request(KVL_OP_PUSH, ACCESS_NONE, ACCESS_NONE, 0), 0);
	assert_int_equal(decode_request(KVL_OP_PUSHPULL, ACCESS_INLINE, ACCESS_INLINE, 8), 0);
	assert_int_equal(decode_request(KVL_OP_PUSHPULL, ACCESS_DIRECT, ACCESS_STREAMED, 0), 0);

	assert_int_equal(decode_request(0, ACCESS_DIRECT, ACCESS_NONE, 0), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_PUSH, ACCESS_DIRECT + 1, ACCESS_NONE, 0), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_PUSH, ACCESS_DIRECT, ACCESS_DIRECT, 0), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_PUSH, ACCESS_DIRECT, ACCESS_NONE, 8), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_PULL, ACCESS_DIRECT, ACCESS_DIRECT, 0), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_PULL, ACCESS_NONE, ACCESS_NONE, 0), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_SET, ACCESS_NONE, ACCESS_NONE, 0), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_BROADCAST, ACCESS_NONE, ACCESS_NONE, 0), -EPROTO);
	assert_int_equal(decode_request(KVL_OP_PUSHPULL, ACCESS_INLINE, ACCESS_DIRECT, 8), -EPROTO);
}

TEST(marks_are_only_for_buffers_that_a_lane_moves)
{
	for (int access = ACCESS_NONE; access <= ACCESS_DIRECT; access++) {
		const struct request_record requests[] = {
			{RECORD_REQUEST, KVL_OP_PUSH, access, .flags = REQUEST_MARKS_SOURCE},
			{RECORD_REQUEST, KVL_OP_PULL, .dst_access = access,
			 .flags = REQUEST_WANTS_MARKS},
		};
		struct record record;

		for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
			assert_int_equal(decode_record(&requests[i], sizeof(requests[i]), &record),
					 access > ACCESS_INLINE ? 0 : -EPROTO);
	}
}

TEST(a_record_needs_a_known_type_and_all_its_bytes)
{
	uint8_t bytes[sizeof(struct request_record) + 1] = {0, KVL_OP_PUSH};
	struct record record;

	for (unsigned type = 0; type <= UINT8_MAX; type++) {
		bytes[0] = (uint8_t)type;
		for (size_t size = 0; size <= sizeof(bytes); size++) {
			bool whole = (type == RECORD_REQUEST && size == sizeof(record.request)) ||
				     (type == RECORD_SEGMENT && size >= sizeof(record.segment)) ||
				     (type == RECORD_MARK && size == sizeof(record.mark)) ||
				     (type == RECORD_REPLY && size >= sizeof(record.reply)) ||
				     (type == RECORD_OBJECT_REPLY &&
				      size >= sizeof(record.object_reply));

			assert_int_equal(decode_record(bytes, size, &record), whole ? 0 : -EPROTO);
		}
	}
}

TEST(a_message_must_account_for_every_byte_of_its_segment)
{
	static const char large[100] = "left out";
	const struct kvl_part sent[] = {{"abc", 3}, {NULL, 0}, {large, sizeof(large)}, {"z", 1}};
	struct message_header header = {.type = MESSAGE_REQUEST, .part_count = ARRAY_SIZE(sent)};
	struct kvl_part parts[ARRAY_SIZE(sent)];
	size_t bytes;
	char *head = kvi_message_encode(&header, sent, sizeof(large), &bytes);

	for (size_t part = 0; part < bytes; part++)
		assert_int_equal(kvi_message_decode(head, part, &header), -EPROTO);
	assert_int_equal(kvi_message_decode(head, bytes, &header), 0);
	kvi_message_parts(head, header.part_count, parts);
	assert_memory_equal(parts[0].data, "abc", 3);
	assert_null(parts[2].data);
	assert_int_equal(parts[2].bytes, sizeof(large));
	assert_memory_equal(parts[3].data, "z", 1);

	memset(head + sizeof(header), 0x7f, sizeof(uint64_t));
	assert_int_equal(kvi_message_decode(head, bytes, &header), -EPROTO);
	free(head);
}

TEST(a_control_message_waits_for_its_last_byte)
{
	const struct control_message sent = {
		CONTROL_CREATE, .create = {5, 1, {8, 32}, .spec = SPEC(10)}, .text = "some text"};
	struct control_message received;
	char wire[CONTROL_MAX_BYTES] = "";
	size_t bytes = kvi_control_encode(&sent, wire);

	for (size_t part = 0; part < bytes; part++)
		assert_int_equal(decode_control(wire, part, &received), 0);
	assert_int_equal(decode_control(wire, bytes + 3, &received), bytes);
	assert_memory_equal(&received.create, &sent.create, sizeof(sent.create));
	assert_string_equal(received.text, sent.text);
}

TEST(a_bad_control_header_is_refused_before_its_body_comes)
{
	static const struct control_header headers[] = {
		{0, 0, 0},
		{CONTROL_TYPE_COUNT, 0, 0},
		{CONTROL_HEARTBEAT, UINT32_MAX, 0},
		{CONTROL_HEARTBEAT, REASON_MAX, 0},
		{CONTROL_DECLARE, sizeof(struct spec) - 1, 0},
	};
	struct control_message message;

	for (size_t i = 0; i < ARRAY_SIZE(headers); i++)
		assert_int_equal(decode_control(&headers[i], sizeof(headers[i]), &message),
				 -EPROTO);
}

TEST(impossible_control_fields_are_refused)
{
	static const struct control_message messages[] = {
		{CONTROL_ASSIGN, .assign = {.max_workers = 1, .servers = 0}},
		{CONTROL_ASSIGN, .assign = {.max_workers = 1, .servers = 2, .server = 2}},
		{CONTROL_ASSIGN,
		 .assign = {.server = -1, .max_workers = 1, .servers = 1, .heartbeat = UINT64_MAX}},
		{CONTROL_ASSIGN,
		 .assign = {.server = -1, .max_workers = 1, .servers = 1, .worker = 1}},
		{CONTROL_ASSIGN,
		 .assign = {.server = -1, .max_workers = MAX_WORKERS + 1, .servers = 1}},
		{CONTROL_ASSIGN, .assign = {.max_workers = 1, .servers = 1}},
		{CONTROL_ASSIGN, .assign = {.max_workers = 1, .servers = 1, .servers_alike = 1}},
		{CONTROL_PEER, .peer.role = KVL_ROLE_SCHEDULER},
		{CONTROL_LANE, .lane = {.index = 1, .count = 1}},
		{CONTROL_LANE, .lane = {.count = MAX_LANES + 1}},
		{CONTROL_LANE, .lane = {.count = 1, .port = 65536}},
		{CONTROL_DECLARE, .declare = SPEC(0)},
		{CONTROL_DECLARE, .declare = SPEC(UINT64_C(1) << 62)},
		{CONTROL_CREATE, .create = {MAX_KEYS, 0, {0, 4}, .spec = SPEC(1)}},
		{CONTROL_CREATE, .create = {0, 0, {2, 4}, .spec = SPEC(10)}},
		{CONTROL_CREATE, .create = {0, 0, {UINT64_MAX - 3, 8}, .spec = SPEC(10)}},
		{CONTROL_PLACED, .placed.stripe_count = 0},
		{CONTROL_PLACED, .placed.stripe_count = MAX_STRIPES + 1},
		{CONTROL_SUSPECT, .suspect.role = 0},
		{CONTROL_FAIL, .status = 0},
		{CONTROL_BARRIER, .barrier.roles = 0},
		{CONTROL_BARRIER, .barrier = {.roles = KVL_WORKERS, .purpose = BARRIER_ADMIT + 1}},
		{CONTROL_RELAY, .relay.from_role = KVL_ROLE_WORKER},
		{CONTROL_RANK, .rank.step = RANK_CLEAR + 1},
		{CONTROL_JOB, .job.workers = MAX_WORKERS + 1},
		{CONTROL_REPORT_END, .report.from = {.role = KVL_ROLE_SERVER, .lane = MAX_LANES}},
		{CONTROL_REPORT_LINK, .report.from.role = KVL_ROLE_WORKER},
		{CONTROL_REPORT_WAIT,
		 .report = {.from.role = KVL_ROLE_WORKER, .wait.kind = WAIT_KIND_COUNT}},
	};
	struct control_message received;
	char wire[CONTROL_MAX_BYTES];

	for (size_t i = 0; i < ARRAY_SIZE(messages); i++)
		if (decode_control(wire, kvi_control_encode(&messages[i], wire), &received) !=
		    -EPROTO)
			fail_msg("message %zu was accepted", i);
}

TEST(a_peers_status_never_reads_as_success_or_as_pending)
{
	static const int32_t statuses[] = {1, -EAGAIN, INT32_MIN};
	struct control_message message = {.type = CONTROL_FAIL};
	char wire[CONTROL_MAX_BYTES];

	for (size_t i = 0; i < ARRAY_SIZE(statuses); i++) {
		message.status = statuses[i];

		size_t bytes = kvi_control_encode(&message, wire);

		assert_int_equal(decode_control(wire, bytes, &message), bytes);
		assert_int_equal(message.status, -EPROTO);
	}
}

TEST(random_control_bytes_give_an_error_or_printable_text)
{
	struct control_message message;
	char wire[CONTROL_MAX_BYTES];
	uint64_t seed = 4;
	unsigned accepted = 0;

	for (int trial = 0; trial < 5000; trial++) {
		const struct control_header header = {
			random_below(&seed, CONTROL_TYPE_COUNT),
			random_below(&seed, sizeof(struct control_placed) + REASON_MAX), -EIO};
		size_t bytes = sizeof(header) + header.bytes;

		for (size_t i = 0; i < bytes; i++)
			wire[i] = (char)(1 + random_below(&seed, UINT8_MAX));
		memcpy(wire, &header, sizeof(header));

		int used = decode_control(wire, bytes, &message);

		if (used == -EPROTO)
			continue;
		assert_int_equal(used, bytes);
		assert_non_null(memchr(message.text, 0, sizeof(message.text)));
		assert_null(strpbrk(message.text, "\033\n\r"));
		accepted++;
	}
	assert_in_range(accepted, 500, 4500);
}

TEST(a_request_to_join_is_checked)
{
	struct control_join joins[] = {
		{.role = KVL_ROLE_SERVER, .rank = -1},
		{.role = KVL_ROLE_SCHEDULER},
		{.role = KVL_ROLE_WORKER, .rank = -2},
		{.role = KVL_ROLE_WORKER, .peer_timeout = UINT64_MAX},
	};

	memset(joins[0].identity.host, 'h', HOST_NAME_TEXT);
	for (size_t i = 0; i < ARRAY_SIZE(joins); i++)
		assert_int_equal(kvi_control_check_join(&joins[i]), i ? -EPROTO : 0);
	assert_int_equal(strlen(joins[0].identity.host), HOST_NAME_TEXT - 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_requests_buffers_must_suit_its_kind),
		cmocka_unit_test(marks_are_only_for_buffers_that_a_lane_moves),
		cmocka_unit_test(a_record_needs_a_known_type_and_all_its_bytes),
		cmocka_unit_test(a_message_must_account_for_every_byte_of_its_segment),
		cmocka_unit_test(a_control_message_waits_for_its_last_byte),
		cmocka_unit_test(a_bad_control_header_is_refused_before_its_body_comes),
		cmocka_unit_test(impossible_control_fields_are_refused),
		cmocka_unit_test(a_peers_status_never_reads_as_success_or_as_pending),
		cmocka_unit_test(random_control_bytes_give_an_error_or_printable_text),
		cmocka_unit_test(a_request_to_join_is_checked),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
