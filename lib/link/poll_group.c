#include "link/poll_group.h"

#include "link/driver.h"

/* With no data on sockets, descriptors only bring rare news. */
enum { TURNS_PER_SYSTEM_CALL = 64 };

int kvi_poll_group_open(struct poll_group *group)
{
	list_init(&group->dirty);
	list_init(&group->finished);
	list_init(&group->registry.regions);
	pthread_rwlock_init(&group->registry.nics_lock, NULL);
	pthread_mutex_init(&group->registry.regions_lock, NULL);
	return kvi_reactor_open(&group->reactor);
}

void kvi_poll_group_close(struct poll_group *group)
{
	for (size_t i = 0; i < ARRAY_SIZE(group->contexts); i++)
		if (group->contexts[i])
			group->contexts[i]->ops->close_context(group->contexts[i]);
	kvi_reactor_close(&group->reactor);
	pthread_mutex_destroy(&group->registry.regions_lock);
	pthread_rwlock_destroy(&group->registry.nics_lock);
}

bool kvi_poll_group_poll(struct poll_group *group)
{
	struct reactor_events events;

	events.count = 0;
	if (group->socket_links || ++group->turns % TURNS_PER_SYSTEM_CALL == 0)
		kvi_reactor_wait(&group->reactor, 0, &events);
	return kvi_reactor_dispatch(&group->reactor, &events);
}

void kvi_poll_group_flush(struct poll_group *group)
{
	list_drain(struct link, link, &group->dirty, dirty_node)
		kvi_link_flush(link);
}

bool kvi_poll_group_arm(struct poll_group *group)
{
	group->next_poll = NEVER;
	return kvi_reactor_arm(&group->reactor) && list_empty(&group->dirty) &&
	       list_empty(&group->finished);
}

void kvi_poll_group_sleep(struct poll_group *group, uint64_t deadline)
{
	if (kvi_poll_group_arm(group))
		kvi_reactor_run(&group->reactor, min_u64(deadline, group->next_poll));
	else
		kvi_poll_group_poll(group); /* or a busy ring would starve the descriptors */
}
