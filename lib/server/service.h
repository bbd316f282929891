/* The library's own requests to a server, on the message thread: updaters, checkpoints, links. */
#pragma once

#include "checkpoint/base.h"
#include "message/messenger.h"
#include "server/supplier.h"
#include "store/updaters.h"

struct service {
	/* The server sets these. */
	struct control_client *control;
	struct messenger *messenger;
	struct lane *const *lanes;
	unsigned lane_count;
	struct supplier *supplier;

	struct updaters updaters;
	atomic_bool sealed;

	struct checkpoint *checkpoint; /* being restored */
	uint64_t growth;               /* of the keys, by that */
	bool loads_objects;
	struct object_restore *staged;

	struct object_save *saving;
	struct file_lock claim; /* on the folder of the last save */
	bool warned_of_no_locks;
	struct pruning pruning;
	struct base base;
};

/* Once the lanes have stopped, and before they are closed. */
void kvi_service_stop(struct service *service);
void kvi_service_close(struct service *service);

/* The messenger's hook. */
bool kvi_service_serve(struct service *service, struct kvl_message *request);

/* Locks the folder, as a save to it would. On server 0, while no request can be under way. */
int kvi_service_claim(struct service *service, const char *folder);

/* From any thread. */
int kvi_service_register(struct service *service, const struct custom_updater *updater);
/* The program has registered all of its updaters, so a request for another need wait no longer. */
void kvi_service_seal(struct service *service);
