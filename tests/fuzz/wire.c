/* An input's first byte says what the rest is. */
#include "frames.h"
#include "wire/control.h"
#include "wire/message.h"
#include "wire/record.h"

enum form { RECORD, CONTROL, JOIN, MESSAGE, RING, STREAM, FORM_COUNT };

static void fuzz_record(struct bytes input)
{
	struct record record;
	const struct request_record *request = &record.request;

	if (fails(kvi_record_decode(input.data, input.size, &record)))
		return;
	require(record.type >= RECORD_REQUEST && record.type <= RECORD_OBJECT_REPLY);
	require(record.payload > input.data && record.payload_bytes < input.size);
	require(record.payload + record.payload_bytes == input.data + input.size);
	require(!memcmp(&record, input.data, input.size - record.payload_bytes));
	if (record.type != RECORD_REQUEST)
		return;
	require(kvi_op_name(request->kind)[0]);
	require(request->src_access <= ACCESS_DIRECT && request->dst_access <= ACCESS_DIRECT);
	require(!record.payload_bytes || request->src_access == ACCESS_INLINE);
}

static void check_spec(const struct spec *spec)
{
	require(kvi_text_is_name(spec->name, sizeof(spec->name)) && kvi_spec_equal(spec, spec));
	require(spec->count && spec->count <= MAX_VALUE_BYTES);
	require(spec_bytes(spec) <= (spec_is_table(spec) ? MAX_ROW_BYTES : MAX_VALUE_BYTES));
	require(kvi_spec_text(spec).text[0]);
}

/* The fields that receivers print, or use as an index or a length. */
static void check_message(const struct control_message *message)
{
	require(message->status <= 0 && message->status != -EAGAIN);
	require(is_clean_text(message->text, sizeof(message->text)));
	switch (message->type) {
	case CONTROL_ASSIGN:
		require(is_clean_text(message->assign.scheduler,
				      sizeof(message->assign.scheduler)));
		require(is_clean_text(message->assign.outward, sizeof(message->assign.outward)));
		require(message->assign.max_workers <= MAX_WORKERS);
		break;
	case CONTROL_PEER:
		require(is_clean_text(message->peer.identity.host, HOST_NAME_TEXT));
		require(kvi_role_name(message->peer.role)[0]);
		break;
	case CONTROL_LANE:
		require(is_clean_text(message->lane.host, HOST_MAX) &&
			message->lane.index < MAX_LANES);
		break;
	case CONTROL_DECLARE:
		check_spec(&message->declare);
		break;
	case CONTROL_CREATE:
		check_spec(&message->create.spec);
		break;
	case CONTROL_PLACED:
		require(message->status || message->placed.stripe_count <= MAX_STRIPES);
		break;
	case CONTROL_RELAY:
		require(message->relay.bytes <= RELAY_BYTES);
		break;
	case CONTROL_REPORT_LINK:
		require(kvi_transport_name(message->report.link.transport)[0]);
		break;
	case CONTROL_REPORT_WAIT:
		require(is_clean_text(message->report.wait.key, sizeof(message->report.wait.key)));
		break;
	default:
		require(message->type && message->type < CONTROL_TYPE_COUNT);
	}
}

static void fuzz_control(struct bytes input)
{
	struct control_message message, again;
	char first[CONTROL_MAX_BYTES], second[CONTROL_MAX_BYTES];
	int used;

	if (fails(used = kvi_control_decode(input.data, input.size, &message)) || !used)
		return;
	require((size_t)used <= min_u64(input.size, CONTROL_MAX_BYTES));
	require(kvi_control_decode(input.data, (size_t)used - 1, &again) == 0);
	check_message(&message);

	size_t bytes = kvi_control_encode(&message, first);

	require(bytes <= (size_t)used && kvi_control_decode(first, bytes, &again) == (int)bytes);
	require(kvi_control_encode(&again, second) == bytes && !memcmp(first, second, bytes));
}

static void fuzz_join(struct bytes input)
{
	struct control_join join;

	take_into(&input, &join, sizeof(join));
	if (fails(kvi_control_check_join(&join)))
		return;
	require(is_clean_text(join.identity.host, HOST_NAME_TEXT) && kvi_role_name(join.role)[0]);
	require(join.rank >= -1 && join.peer_timeout <= INT64_MAX / 4);
}

static void fuzz_message(struct bytes input)
{
	static struct kvl_part parts[MAX_PARTS], again[MAX_PARTS];
	struct message_header header;
	size_t bytes;

	if (fails(kvi_message_decode(input.data, input.size, &header)))
		return;
	require(header.part_count <= MAX_PARTS);
	kvi_message_parts(input.data, header.part_count, parts);
	for (uint32_t i = 0; i < header.part_count; i++) {
		const char *data = parts[i].data;

		if (!data) /* so that it stays apart */
			parts[i].bytes = max_u64(parts[i].bytes, input.size);
		else
			require(range_fits((size_t)(data - input.data), parts[i].bytes,
					   input.size) &&
				(data - input.data) % PART_ALIGNMENT == 0);
	}

	char *head = kvi_message_encode(&header, parts, input.size, &bytes);

	require(bytes == input.size && !fails(kvi_message_decode(head, bytes, &header)));
	kvi_message_parts(head, header.part_count, again);
	for (uint32_t i = 0; i < header.part_count; i++) {
		require(again[i].bytes == parts[i].bytes && !again[i].data == !parts[i].data);
		require(!parts[i].data || !memcmp(again[i].data, parts[i].data, parts[i].bytes));
	}
	free(head);
}

void fuzz_one(struct bytes input)
{
	static void (*const forms[FORM_COUNT])(struct bytes) = {
		fuzz_record, fuzz_control, fuzz_join, fuzz_message, fuzz_ring, fuzz_stream};
	enum form form = take_byte(&input) % FORM_COUNT;

	forms[form](input);
}

static void add_form(enum form form, const void *data, size_t size)
{
	char seed[1 + CONTROL_MAX_BYTES] = {form};

	memcpy(seed + 1, data, size);
	add_seed(seed, 1 + size);
}

static void add_control_seeds(void)
{
	const struct spec spec = {.count = 8,
				  .dtype = KVL_F32,
				  .mode = KVL_MODE_SYNC,
				  .reduce = KVL_REDUCE_SUM,
				  .update = KVL_UPDATE_ADD,
				  .compression = KVL_COMPRESS_NONE,
				  .name = "weights"};
	const struct reporter from = {.role = KVL_ROLE_WORKER};
	static struct control_message messages[CONTROL_TYPE_COUNT];
	char encoded[CONTROL_MAX_BYTES];

	messages[CONTROL_ASSIGN].assign = (struct control_assign){
		.servers = 1, .max_workers = 1, .servers_on_host = 1, .servers_alike = 1};
	messages[CONTROL_PEER].peer.role = KVL_ROLE_SERVER;
	messages[CONTROL_LANE].lane.count = 1;
	messages[CONTROL_BARRIER].barrier.roles = KVL_WORKERS;
	messages[CONTROL_DECLARE].declare = spec;
	messages[CONTROL_CREATE].create = (struct control_create){.stripe = {0, 32}, .spec = spec};
	messages[CONTROL_PLACED].placed.stripe_count = 1;
	messages[CONTROL_FAIL] = (struct control_message){.status = -EIO, .text = "caf\xc3\xa9"};
	messages[CONTROL_RELAY].relay.from_role = KVL_ROLE_WORKER;
	messages[CONTROL_RELAY].relay.to_role = KVL_ROLE_SERVER;
	messages[CONTROL_REPORT_LINK].report.from = from;
	messages[CONTROL_REPORT_WAIT].report.from = from;
	for (uint32_t type = 1; type < CONTROL_TYPE_COUNT; type++) {
		messages[type].type = type;
		add_form(CONTROL, encoded, kvi_control_encode(&messages[type], encoded));
	}
}

void fuzz_write_seeds(void)
{
	const struct request_record request = {RECORD_REQUEST, KVL_OP_PUSHPULL, .bytes = 8,
					       .src_access = ACCESS_DIRECT,
					       .dst_access = ACCESS_STREAMED};
	const struct control_join join = {.identity.host = "node-a", .role = KVL_ROLE_WORKER};
	const struct kvl_part parts[] = {{"part", 4}, {NULL, 0}, {NULL, MiB}};
	const struct message_header header = {MESSAGE_REQUEST, .part_count = ARRAY_SIZE(parts)};
	size_t bytes;
	char *head = kvi_message_encode(&header, parts, KiB, &bytes);

	add_form(RECORD, &request, sizeof(request));
	add_form(RECORD, &(struct object_request){RECORD_OBJECT_REQUEST, .step = OBJECT_USAGE},
		 sizeof(struct object_request));
	add_form(JOIN, &join, sizeof(join));
	add_form(MESSAGE, head, bytes);
	free(head);
	add_control_seeds();
	for (int at_lane = 0; at_lane < 2; at_lane++) {
		struct bytes frames = frames_seed(at_lane);

		add_form(RING, frames.data, frames.size);
		add_form(STREAM, frames.data, frames.size);
	}
}
