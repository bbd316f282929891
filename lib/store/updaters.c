#include "store/updaters.h"

#include "base/error.h"

void kvi_updaters_init(struct updaters *updaters)
{
	pthread_mutex_init(&updaters->lock, NULL);
	updaters->first = NULL;
}

void kvi_updaters_destroy(struct updaters *updaters)
{
	for (struct custom_updater *next; updaters->first; updaters->first = next) {
		next = updaters->first->next;
		free(updaters->first);
	}
	pthread_mutex_destroy(&updaters->lock);
}

static struct custom_updater **link_to(struct updaters *updaters, const char *name)
{
	struct custom_updater **link = &updaters->first;

	while (*link && strcmp((*link)->name, name) != 0)
		link = &(*link)->next;
	return link;
}

int kvi_updaters_add(struct updaters *updaters, const struct custom_updater *updater)
{
	int status = 0;

	pthread_mutex_lock(&updaters->lock);

	struct custom_updater **link = link_to(updaters, updater->name);

	if (*link)
		status = kvi_fail(-EEXIST, "updater \"%s\" is registered already", updater->name);
	else if ((*link = malloc(sizeof(**link))))
		**link = *updater;
	else
		status = kvi_fail_memory("an updater");
	pthread_mutex_unlock(&updaters->lock);
	return status;
}

int kvi_updaters_find(struct updaters *updaters, const struct updater *updater,
		      const struct custom_updater **found)
{
	struct phrase names = {""};

	*found = NULL;
	if (updater->kind != KVL_UPDATE_CUSTOM)
		return 0;
	pthread_mutex_lock(&updaters->lock);
	*found = *link_to(updaters, updater->name);
	for (struct custom_updater *each = updaters->first; each && !*found; each = each->next)
		kvi_text_append(names.text, sizeof(names.text), "%s%s", names.text[0] ? ", " : "",
				each->name);
	pthread_mutex_unlock(&updaters->lock);
	if (*found)
		return 0;
	return kvi_fail(-ENOENT,
			"it has no updater \"%s\" (it has %s); a server program adds one with "
			"kvl_register_updater",
			updater->name, names.text[0] ? names.text : "none");
}
