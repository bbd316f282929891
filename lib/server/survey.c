/* A worker asks what the lane's end of their link knows of the network. */
#include "link/survey.h"

#include "server/parts.h"

struct question {
	unsigned rank;
	struct survey survey;
};

static void survey_here(struct lane *lane, void *argument)
{
	struct question *question = argument;

	kvi_link_survey(lane->peers[question->rank].link, lane->config.member->identity.host,
			&question->survey);
}

void kvi_server_answer_survey(struct server *server, struct kvl_message *request)
{
	struct question question = {.rank = (unsigned)request->rank};
	uint32_t lane = UINT32_MAX;

	if (request->part_count == 1 && request->parts[0].bytes == sizeof(lane))
		memcpy(&lane, request->parts[0].data, sizeof(lane));
	if (lane >= server->lane_count || request->role != KVL_ROLE_WORKER ||
	    question.rank >= server->member->assign.seats) {
		kvi_mail_refuse(server->mail, request,
				kvi_fail(-EPROTO, "a request for a survey names no link"));
		return;
	}
	kvi_lane_call(server->lanes[lane], survey_here, &question);
	kvi_mail_reply(server->mail, request,
		       &(struct kvl_part){&question.survey, sizeof(question.survey)}, 1);
}
