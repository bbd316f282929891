/*
 * During a checkpoint no worker writes a key, and none is made or freed. Observers still read, but
 * not while a restore loads. So files are written from the stores, and read into them, with no
 * lock. Objects are never that quiet: see object_save.h and object_restore.h.
 */
#include "server/service.h"

#include "checkpoint/key.h"
#include "link/link.h"
#include "server/lane.h"
#include "server/object_restore.h"
#include "server/object_save.h"
#include "store/restore.h"
#include "store/save.h"
#include "wire/message.h"

/* Not an errno: the request must wait for the program to register its updaters. */
enum { NOT_YET = 1 };

/* How long a save waits for the folder: enough for the servers of a job that has just ended. */
#define CLAIM_PATIENCE (3 * SECOND)

int kvi_service_register(struct service *service, const struct custom_updater *updater)
{
	int status = kvi_updaters_add(&service->updaters, updater);

	if (!status)
		kvi_messenger_retry_system(service->messenger);
	return status;
}

void kvi_service_seal(struct service *service)
{
	if (!atomic_exchange(&service->sealed, true))
		kvi_messenger_retry_system(service->messenger);
}

static int find_updater(struct service *service, const struct updater *updater,
			const struct custom_updater **custom)
{
	bool sealed = service->sealed;
	int status = kvi_updaters_find(&service->updaters, updater, custom);

	return status && !sealed ? NOT_YET : status;
}

static void do_nothing(struct lane *lane, void *argument)
{
	(void)lane;
	(void)argument;
}

/* Orders what this thread does to the stripes with what the lanes do. */
static void meet_lanes(struct service *service)
{
	for (unsigned i = 0; i < service->lane_count; i++)
		kvi_lane_call(service->lanes[i], do_nothing, NULL);
}

static struct object_lanes lanes_of(const struct service *service)
{
	return (struct object_lanes){.own = service->lanes,
				     .count = service->lane_count,
				     .control = service->control,
				     .supplier = service->supplier};
}

static void hold_objects(const struct service *service, enum object_hold hold)
{
	const struct object_lanes lanes = lanes_of(service);

	kvi_object_lanes_hold(&lanes, hold);
}

static void look_for_writes(struct lane *lane, void *found)
{
	if (lane->pipeline.failed)
		return;
	list_for_each(struct stripe, stripe, &lane->pipeline.slices.stripes, slices_node)
		list_for_each(struct op, op, &stripe->applying, node)
			*(bool *)found |= op_writes(op->kind) || op->kind == OP_RESERVE_ROWS;
}

/* A worker that was lost may have left a long write, which goes on in slices without it. */
static void await_writes(struct service *service)
{
	for (unsigned i = 0; i < service->lane_count;) {
		bool found = false;

		kvi_lane_call(service->lanes[i], look_for_writes, &found);
		if (found)
			nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
		else
			i++;
	}
}

/* Every stripe, for the caller to free. */
static int list_stripes(struct service *service, struct stripe ***stripes, size_t *count)
{
	await_writes(service);
	*count = 1;
	for (unsigned i = 0; i < service->lane_count; i++)
		*count += service->lanes[i]->pipeline.ordering.stripe_count;
	*stripes = calloc(*count, sizeof(struct stripe *));
	*count = 0;
	if (!*stripes)
		return kvi_fail_memory("a checkpoint");
	for (unsigned i = 0; i < service->lane_count; i++)
		for_each_stripe(stripe, &service->lanes[i]->pipeline.ordering)
			if (stripe->dropper < 0)
				(*stripes)[(*count)++] = stripe;
	return 0;
}

/* A reply, whose memory is freed after it has been sent. */
struct answer {
	struct kvl_part parts[2];
	size_t count;
	void *owned;
	struct draft draft;
	struct link_info info;
};

static void add_text(struct answer *answer, const char *text)
{
	answer->parts[answer->count++] = (struct kvl_part){text, strlen(text) + 1};
}

int kvi_service_claim(struct service *service, const char *folder)
{
	int status = kvi_checkpoint_claim(folder, clock_now() + CLAIM_PATIENCE, &service->claim);

	if (status == -ENOLCK && !service->warned_of_no_locks)
		kvi_log(service->control->logger, LOG_WARN, "%s", kvl_error());
	service->warned_of_no_locks |= status == -ENOLCK;
	return status == -ENOLCK ? 0 : status;
}

static int begin_save(struct service *service, const char *folder, struct answer *answer)
{
	int status = kvi_service_claim(service, folder);

	if (status)
		return status;
	answer->parts[answer->count++] = (struct kvl_part){&answer->draft, sizeof(answer->draft)};
	return kvi_checkpoint_begin(folder, &answer->draft);
}

static void end_saving(struct service *service)
{
	kvi_object_save_end(service->saving);
	service->saving = NULL;
}

static int take_snapshot(struct service *service, const struct draft *draft,
			 struct kvl_part listed_lanes, struct answer *answer)
{
	const struct object_lanes lanes = lanes_of(service);

	end_saving(service);
	return kvi_object_save_begin(&lanes, listed_lanes, draft, &service->saving,
				     &answer->parts[answer->count++]);
}

static int write_shards(struct service *service, const struct draft *draft, bool only_changes,
			const struct saved_file *objects, struct answer *answer)
{
	struct saving saving = {draft, (unsigned)service->control->assign.server, &service->base,
				objects, only_changes};
	struct stripe **stripes;
	size_t count;
	int status = list_stripes(service, &stripes, &count);
	struct store **stores = status ? NULL : calloc(count + 1, sizeof(struct store *));
	char *report = NULL;

	for (size_t i = 0; stores && i < count; i++)
		stores[i] = stripes[i]->store;
	status = stores ? kvi_stores_save(stores, count, &saving, &report)
			: kvi_fail_memory("a checkpoint");
	meet_lanes(service);
	free(stores);
	free(stripes);
	if (!status)
		add_text(answer, answer->owned = report);
	return status;
}

static bool is_text(struct kvl_part part)
{
	return part.bytes && !((const char *)part.data)[part.bytes - 1];
}

static int commit(struct service *service, const struct draft *draft, struct kvl_part joined,
		  struct kvl_part blob, struct answer *answer)
{
	unsigned servers = service->control->assign.servers;
	struct kvl_part *reports = calloc(servers, sizeof(*reports));
	size_t count = 0;

	if (!reports)
		return kvi_fail_memory("a checkpoint");
	for (size_t at = 0; at < joined.bytes && count < servers;
	     at += reports[count++].bytes + 1) {
		const char *report = (const char *)joined.data + at;

		reports[count] = (struct kvl_part){report, strlen(report)};
	}

	int status = kvi_checkpoint_commit(draft, reports, count, blob);

	free(reports);
	if (status)
		return status;
	kvi_pruning_begin(&service->pruning, draft);
	add_text(answer, service->pruning.next);
	return 0;
}

static int prune(struct service *service, struct kvl_part part, struct answer *answer)
{
	int32_t verdict;

	if (part.bytes != sizeof(verdict) || !service->pruning.next[0])
		return kvi_fail(-EPROTO, "a request to remove old checkpoints is out of place");
	memcpy(&verdict, part.data, sizeof(verdict));
	kvi_pruning_advance(&service->pruning, verdict);
	add_text(answer, service->pruning.next);
	return 0;
}

static int continue_save(struct service *service, const struct kvl_message *request,
			 struct answer *answer)
{
	const struct kvl_part *parts = request->parts;
	uint32_t count = request->tag == SYSTEM_COMMIT ? 3 : request->tag == SYSTEM_DISCARD ? 1 : 2;
	struct saved_file objects;
	struct draft draft;

	if (request->part_count != count || parts[0].bytes != sizeof(draft) ||
	    (request->tag == SYSTEM_COMMIT && !is_text(parts[1])))
		return kvi_fail(-EPROTO, "a request to save makes no sense");
	memcpy(&draft, parts[0].data, sizeof(draft));
	draft.path[sizeof(draft.path) - 1] = draft.nonce[sizeof(draft.nonce) - 1] = '\0';
	if (request->tag == SYSTEM_SNAPSHOT)
		return take_snapshot(service, &draft, parts[1], answer);
	if (request->tag == SYSTEM_WRITE || request->tag == SYSTEM_WRITE_CHANGES) {
		int status = kvi_object_save_finish(service->saving, parts[1], &objects);

		return status ? status
			      : write_shards(service, &draft, request->tag == SYSTEM_WRITE_CHANGES,
					     &objects, answer);
	}
	if (request->tag == SYSTEM_COMMIT)
		return commit(service, &draft, parts[1], parts[2], answer);
	kvi_checkpoint_discard(&draft);
	return 0;
}

static void close_checkpoint(struct service *service)
{
	kvi_object_restore_end(service->staged);
	service->staged = NULL;
	service->loads_objects = false;
	kvi_checkpoint_close(service->checkpoint);
	service->checkpoint = NULL;
}

static int reopen(struct service *service, const char *path)
{
	close_checkpoint(service);
	return kvi_checkpoint_open(path, &service->checkpoint);
}

static int list_names(const struct checkpoint *checkpoint, const char *only, struct answer *answer)
{
	if (*only && !kvi_saved_key_find(checkpoint, only))
		return kvi_fail(-EINVAL, "%s has no key \"%s\"; its manifest.json lists the keys",
				checkpoint->path, only);

	char *names = answer->owned = calloc(checkpoint->key_count + 1, KEY_NAME_MAX + 1);
	char *end = names;

	if (!names)
		return kvi_fail_memory("a checkpoint");
	for (size_t i = 0; i < checkpoint->key_count; i++)
		end = stpcpy(end, checkpoint->keys[i].spec.name) + 1;
	add_text(answer, checkpoint->path);
	answer->parts[answer->count++] = (struct kvl_part){names, (size_t)(end - names)};
	return 0;
}

/* The stripes that the open checkpoint has a key for, or those of its key `only`. */
struct targets {
	struct stripe **stripes; /* every one */
	size_t stripe_count;
	struct restore_target *list;
	size_t count;
};

static const struct saved_key *saved_key_of(const struct service *service,
					    const struct store *store, const char *only)
{
	if (*only && strcmp(only, store->spec.name) != 0)
		return NULL;
	return kvi_saved_key_find(service->checkpoint, store->spec.name);
}

/* Checks that each can take its key. Call free_targets whatever this returns. */
static int list_targets(struct service *service, const char *only, struct targets *targets)
{
	*targets = (struct targets){0};

	int status = list_stripes(service, &targets->stripes, &targets->stripe_count);

	targets->list = calloc(targets->stripe_count + 1, sizeof(*targets->list));
	if (!targets->list)
		return kvi_fail_memory("a checkpoint");
	for (size_t i = 0; !status && i < targets->stripe_count; i++) {
		struct store *store = targets->stripes[i]->store;
		struct restore_target target = {store, saved_key_of(service, store, only), NULL};

		if (!target.saved)
			continue;
		status = kvi_store_check_saved(store, target.saved);
		if (!status)
			status = find_updater(service, &target.saved->updater, &target.custom);
		if (status == -ENOENT) /* to the program, that would mean no checkpoint */
			status = kvi_fail(-EINVAL, "key \"%s\" was saved with an updater, but %s",
					  store->spec.name, kvl_error());
		targets->list[targets->count++] = target;
	}
	return status;
}

static void free_targets(struct service *service, struct targets *targets)
{
	meet_lanes(service);
	free(targets->stripes);
	free(targets->list);
}

static int verify_share(const struct service *service, const struct file_version *trusted)
{
	const struct control_assign *assign = &service->control->assign;

	return kvi_checkpoint_verify(service->checkpoint, (unsigned)assign->server, assign->servers,
				     trusted);
}

static int verify(struct service *service, const char *path)
{
	int status = reopen(service, path);

	if (!status)
		status = verify_share(service, &service->base.verified);
	close_checkpoint(service);
	return status;
}

/* Closes the gaps between objects. True if the keys' growth then fits the budget. */
static bool make_room_for_keys(const struct service *service)
{
	const struct budget *budget = service->lanes[0]->config.budget;
	uint64_t pass = ++service->supplier->passes;

	while (kvi_budget_left(budget) <= service->growth)
		if (!kvi_supplier_make_room(service->supplier, budget, service->growth, pass))
			return false;
	return true;
}

static int check_room(struct service *service, struct targets *targets)
{
	int status = kvi_stores_check_restore(service->checkpoint, targets->list, targets->count,
					      &service->growth);

	if (status != -ENOMEM || !make_room_for_keys(service))
		return status;
	return kvi_stores_check_restore(service->checkpoint, targets->list, targets->count,
					&service->growth);
}

static int check(struct service *service, const char *path, const char *only, struct answer *answer)
{
	const struct control_assign *assign = &service->control->assign;
	int status = assign->server || !service->checkpoint ? reopen(service, path) : 0;

	if (status == -ENOENT)
		return kvi_fail(
			-EXDEV,
			"it can't see %s, which server 0 can: the servers must share a disk", path);
	if (status)
		return status;

	const struct checkpoint *checkpoint = service->checkpoint;
	uint8_t *marks = answer->owned = calloc(checkpoint->key_count + 1, 1);
	struct targets targets;

	if (!marks)
		return kvi_fail_memory("a checkpoint");
	answer->parts[answer->count++] = (struct kvl_part){marks, checkpoint->key_count};
	status = list_targets(service, only, &targets);
	for (size_t i = 0; i < targets.count; i++)
		marks[targets.list[i].saved - checkpoint->keys] = 1;
	if (!status)
		status = verify_share(service, NULL);
	if (!status)
		status = check_room(service, &targets);
	free_targets(service, &targets);
	service->loads_objects = !status && !*only && checkpoint_has_objects(checkpoint);
	return status;
}

/* From here on no put can take the memory that the keys will need. */
static int stage(struct service *service, const struct kvl_message *request)
{
	const struct object_lanes lanes = lanes_of(service);
	struct budget *budget = service->lanes[0]->config.budget;
	uint64_t id_seed;
	int status = 0;

	if (!service->checkpoint || service->staged || request->part_count != 2 ||
	    request->parts[0].bytes != sizeof(id_seed))
		return kvi_fail(-EPROTO, "a request to restore objects makes no sense");
	memcpy(&id_seed, request->parts[0].data, sizeof(id_seed));
	hold_objects(service, HOLD_WRITES);
	if (service->loads_objects) {
		/* They may not pack as tightly as they did on a server that was full. */
		kvi_budget_stretch(budget);
		status = kvi_object_restore_stage(&lanes, request->parts[1], id_seed,
						  service->checkpoint, &service->staged);
		kvi_budget_unstretch(budget);
	}
	if (status || !service->checkpoint->key_count)
		return status;
	make_room_for_keys(service);
	status = kvi_budget_take(budget, service->growth, "its keys, beside the objects,");
	if (!status)
		kvi_budget_give(budget, service->growth);
	return status;
}

static int read_blob(const struct checkpoint *checkpoint, struct answer *answer)
{
	answer->owned = malloc(checkpoint->blob_bytes + 1);
	answer->parts[answer->count++] = (struct kvl_part){answer->owned, checkpoint->blob_bytes};
	return answer->owned ? kvi_checkpoint_read_blob(checkpoint, answer->owned)
			     : kvi_fail_memory("the blob");
}

static int peek_blob(const char *path, struct answer *answer)
{
	struct checkpoint *checkpoint = NULL;
	int status = kvi_checkpoint_open(path, &checkpoint);

	if (!status)
		status = read_blob(checkpoint, answer);
	kvi_checkpoint_close(checkpoint);
	return status;
}

static void set_loading_here(struct lane *lane, void *loading)
{
	kvi_pipeline_set_loading(&lane->pipeline, *(const bool *)loading);
}

static void set_loading(struct service *service, bool loading)
{
	for (unsigned i = 0; i < service->lane_count; i++)
		kvi_lane_call(service->lanes[i], set_loading_here, &loading);
}

static int load_stripes(struct service *service, const char *only)
{
	struct targets targets;
	int status = list_targets(service, only, &targets);

	if (!status)
		status = kvi_stores_restore(service->checkpoint, targets.list, targets.count);
	for (size_t i = 0; !status && i < targets.stripe_count; i++) {
		struct stripe *stripe = targets.stripes[i];
		const struct store *store = stripe->store;

		if (saved_key_of(service, store, only))
			stripe->initialised =
				store->written || !(store->spec.flags & KVL_KEY_NEEDS_INIT);
		else if (!*only && !store->span.offset)
			kvi_log(service->control->logger, LOG_WARN,
				"%s has no key \"%s\", which stays as it is",
				service->checkpoint->path, store->spec.name);
	}
	free_targets(service, &targets);
	return status;
}

/* With some stripes loaded and some not, training must not go on. */
static int load(struct service *service, const char *only)
{
	set_loading(service, true);
	for (unsigned i = 0; i < service->lane_count; i++)
		kvi_lane_await_acks(service->lanes[i], ALL_KEYS);

	int status = service->staged ? kvi_object_restore_publish(service->staged) : 0;

	if (!status) {
		hold_objects(service, HOLD_WRITES);
		status = load_stripes(service, only);
	}
	if (!status) {
		set_loading(service, false);
		hold_objects(service, HOLD_NOTHING);
	} else {
		kvi_error_set("failed in the middle of a restore: %s", kvl_error());
		kvi_control_abort(service->control, -EIO, kvl_error());
	}
	close_checkpoint(service);
	return status ? -EIO : 0;
}

static int serve_path(struct service *service, uint64_t tag, const char *path, const char *only,
		      struct answer *answer)
{
	int status;

	switch (tag) {
	case SYSTEM_BEGIN_SAVE:
		return begin_save(service, path, answer);
	case SYSTEM_VERIFY:
		return verify(service, path);
	case SYSTEM_PEEK_BLOB:
		return peek_blob(path, answer);
	case SYSTEM_CLOSE:
		close_checkpoint(service);
		hold_objects(service, HOLD_NOTHING);
		return 0;
	case SYSTEM_OPEN:
		status = reopen(service, path);
		return status ? status : list_names(service->checkpoint, only, answer);
	case SYSTEM_CHECK:
		return check(service, path, only, answer);
	default:
		if (!service->checkpoint || (tag != SYSTEM_READ_BLOB && tag != SYSTEM_LOAD))
			return kvi_fail(-EPROTO,
					"a request with the tag %" PRIu64 " is out of place", tag);
		return tag == SYSTEM_LOAD ? load(service, only)
					  : read_blob(service->checkpoint, answer);
	}
}

struct link_question {
	unsigned rank;
	struct link_info *info;
};

static void describe_link_here(struct lane *lane, void *argument)
{
	struct link_question *question = argument;

	kvi_link_get_info(lane->pipeline.peers.items[question->rank].endpoint.link,
			  lane->config.control->identity.host, question->info);
}

/* What the lane's end of the asker's link knows of the network. */
static int describe_link(struct service *service, const struct kvl_message *request,
			 struct link_info *info)
{
	struct link_question question = {(unsigned)request->rank, info};
	uint32_t lane = UINT32_MAX;

	if (request->part_count == 1 && request->parts[0].bytes == sizeof(lane))
		memcpy(&lane, request->parts[0].data, sizeof(lane));
	if (lane >= service->lane_count || request->role != KVL_ROLE_WORKER ||
	    question.rank >= service->control->assign.max_workers)
		return kvi_fail(-EPROTO, "a question about a link names none");
	kvi_lane_call(service->lanes[lane], describe_link_here, &question);
	return 0;
}

static int serve_objects(struct service *service, const struct kvl_message *request)
{
	if (request->tag == SYSTEM_STAGE)
		return stage(service, request);
	if (request->tag == SYSTEM_RELEASE)
		end_saving(service);
	if (request->tag != SYSTEM_PLACE)
		hold_objects(service, request->tag == SYSTEM_HOLD ? HOLD_WRITES : HOLD_NOTHING);
	else if (service->staged)
		kvi_object_restore_place(service->staged);
	return 0;
}

static int serve(struct service *service, const struct kvl_message *request, struct answer *answer)
{
	const struct kvl_part first =
		request->part_count ? request->parts[0] : (struct kvl_part){0};
	const struct custom_updater *custom;
	struct updater updater;

	if (request->tag == SYSTEM_LINK_INFO) {
		answer->parts[answer->count++] =
			(struct kvl_part){&answer->info, sizeof(answer->info)};
		return describe_link(service, request, &answer->info);
	}
	if (request->tag == SYSTEM_FIND_UPDATER && first.bytes == sizeof(updater)) {
		memcpy(&updater, first.data, sizeof(updater));

		int status = kvi_updater_check(&updater, KVL_F32, true);

		return status ? status : find_updater(service, &updater, &custom);
	}
	if ((request->tag >= SYSTEM_WRITE && request->tag <= SYSTEM_DISCARD) ||
	    request->tag == SYSTEM_SNAPSHOT)
		return continue_save(service, request, answer);
	if (request->tag >= SYSTEM_HOLD && request->tag <= SYSTEM_PLACE)
		return serve_objects(service, request);
	if (request->tag == SYSTEM_PRUNE)
		return prune(service, first, answer);
	if (request->part_count != 2 || !is_text(first) || !is_text(request->parts[1]))
		return kvi_fail(-EPROTO, "a request has no path");
	return serve_path(service, request->tag, first.data, request->parts[1].data, answer);
}

bool kvi_service_serve(struct service *service, struct kvl_message *request)
{
	struct answer answer = {0};
	int status = serve(service, request, &answer);

	if (status < 0)
		kvi_messenger_refuse(service->messenger, request, status);
	else if (!status)
		kvi_messenger_reply(service->messenger, request, answer.parts, answer.count);
	free(answer.owned);
	return status != NOT_YET;
}

void kvi_service_stop(struct service *service)
{
	end_saving(service);
	close_checkpoint(service);
}

void kvi_service_close(struct service *service)
{
	kvi_lock_release(&service->claim);
	kvi_updaters_destroy(&service->updaters);
}
