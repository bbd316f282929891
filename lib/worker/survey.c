/* Where a key lies, and what both ends of a link know of the network between them. */
#include "link/survey.h"

#include "wire/message.h"
#include "worker/state.h"

int kvi_key_lane(const kvl_key *key)
{
	return key->stripe_count == 1 ? (int)(key->stripes->route - key->worker->routes) : -1;
}

static void take_survey(void *survey, const struct kvl_message *reply)
{
	if (reply->part_count == 1 && reply->parts[0].bytes == sizeof(struct survey))
		memcpy(survey, reply->parts[0].data, sizeof(struct survey));
}

int kvi_worker_survey(struct worker *worker, size_t lane, struct survey *own, struct survey *far)
{
	const struct control_lane *entry = &worker->control->lanes[lane];
	const struct kvl_envelope envelope = {
		.roles = KVL_SERVERS,
		.rank = (int32_t)entry->server,
		.part_count = 1,
		.parts = &(struct kvl_part){&entry->index, sizeof(entry->index)},
		.tag = SYSTEM_SURVEY,
		.on_reply = take_survey,
		.context = far,
	};

	*far = (struct survey){0};

	int status = kvi_messenger_send(worker->messenger, &envelope, true, NULL);

	kvi_survey_sanitize(far);
	kvi_worker_lock(worker);
	kvi_link_survey(worker->routes[lane].link, worker->control->identity.host, own);
	worker_unlock(worker);
	return status;
}
