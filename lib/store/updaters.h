/* The custom updaters that a server program has registered. Any thread may use these. */
#pragma once

#include <pthread.h>

#include "base/updater.h"

struct custom_updater {
	struct custom_updater *next;
	char name[UPDATER_NAME_MAX + 1];
	unsigned states;
	void (*update)(void *context, const struct kvl_update_call *call);
	void *context;
};

struct updaters {
	pthread_mutex_t lock;
	struct custom_updater *first;
};

void kvi_updaters_init(struct updaters *updaters);
void kvi_updaters_destroy(struct updaters *updaters);

/* It is copied. */
int kvi_updaters_add(struct updaters *updaters, const struct custom_updater *updater);
/* NULL for an updater that isn't custom. -ENOENT lists the names that there are. */
int kvi_updaters_find(struct updaters *updaters, const struct updater *updater,
		      const struct custom_updater **found);
