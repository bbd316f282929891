/* Where a key lies, and what both ends of a link know of the network between them. */
#include "link/info.h"

#include "wire/message.h"
#include "worker/state.h"

int kvi_key_lane(const kvl_key *key)
{
	return key->stripe_count == 1 ? (int)(key->stripes->route - key->worker->routes) : -1;
}

static void take_survey(void *info, const struct kvl_message *reply)
{
	if (reply->part_count == 1 && reply->parts[0].bytes == sizeof(struct link_info))
		memcpy(info, reply->parts[0].data, sizeof(struct link_info));
}

int kvi_worker_link_info(struct worker *worker, size_t lane, struct link_info *own,
			 struct link_info *far)
{
	const struct control_lane *entry = &worker->control->lanes[lane];
	const struct kvl_envelope envelope = {
		.roles = KVL_SERVERS,
		.rank = (int32_t)entry->server,
		.part_count = 1,
		.parts = &(struct kvl_part){&entry->index, sizeof(entry->index)},
		.tag = SYSTEM_LINK_INFO,
		.on_reply = take_survey,
		.context = far,
	};

	*far = (struct link_info){0};

	int status = kvi_messenger_send(worker->messenger, &envelope, true, NULL);

	kvi_link_info_sanitize(far);
	kvi_worker_lock(worker);
	kvi_link_get_info(worker->routes[lane].link, worker->control->identity.host, own);
	worker_unlock(worker);
	return status;
}
