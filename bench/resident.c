#include "resident.h"

static uint64_t bytes_in(const char *status, const char *field)
{
	const char *line = strstr(status, field);

	return line ? strtoull(line + strlen(field), NULL, 10) * KiB : 0;
}

void resident_tell(void *node, struct kvl_message *request)
{
	char status[16 * KiB];

	if (kvi_file_read_text("the file", "/proc/self/status", status, sizeof(status), NULL))
		kvl_abort(node, kvl_error());

	const struct server_memory own = {bytes_in(status, "\nVmRSS:"),
					  bytes_in(status, "\nVmHWM:")};

	kvl_reply(node, request, &(struct kvl_part){&own, sizeof(own)}, 1);
}

static void add_memory(void *context, const struct kvl_message *reply)
{
	struct server_memory *sum = context, one = {0};

	if (reply->part_count == 1 && reply->parts->bytes == sizeof(one))
		memcpy(&one, reply->parts->data, sizeof(one));
	sum->resident += one.resident;
	sum->peak += one.peak;
}

int resident_ask(const struct team *team, struct server_memory *sum)
{
	*sum = (struct server_memory){0};
	return kvl_send(team->node,
			KVL_ENVELOPE(.roles = KVL_SERVERS, .rank = KVL_EVERY_RANK,
				     .on_reply = add_memory, .context = sum),
			NULL);
}
