/* A worker asks what the lane's end of their link knows of the network. */
#include "link/info.h"

#include "server/parts.h"

struct question {
	unsigned rank;
	struct link_info *info;
};

static void describe_here(struct lane *lane, void *argument)
{
	struct question *question = argument;

	kvi_link_get_info(lane->peers[question->rank].link, lane->config.control->identity.host,
			  question->info);
}

int kvi_server_link_info(struct server *server, const struct kvl_message *request,
			 struct link_info *info)
{
	struct question question = {(unsigned)request->rank, info};
	uint32_t lane = UINT32_MAX;

	if (request->part_count == 1 && request->parts[0].bytes == sizeof(lane))
		memcpy(&lane, request->parts[0].data, sizeof(lane));
	if (lane >= server->lane_count || request->role != KVL_ROLE_WORKER ||
	    question.rank >= server->control->assign.max_workers)
		return kvi_fail(-EPROTO, "a request for a survey names no link");
	kvi_lane_call(server->lanes[lane], describe_here, &question);
	return 0;
}
