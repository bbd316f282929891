#include "server/objects.h"

#include "server/object_data.h"

/* A step returns 0 for a call that is ready for its reply, an error, OBJECT_IN_ENGINE or these. */
enum { STARVED = OBJECT_IN_ENGINE + 1, HANDED_ON };

/* The ids of stripes begin with the server's rank and the lane's index. */
enum { ID_COUNTER_BITS = 43 };

_Static_assert((uint64_t)MAX_WORKERS *MAX_LANES <= UINT64_C(1) << (63 - ID_COUNTER_BITS),
	       "every lane has ids of its own");

/* The last holder was a worker that has gone, so the scheduler tells the other lanes. */
static void report_orphan(struct object_store *store, uint64_t stripes_id)
{
	struct control_client *control = container_of(store, struct lane_objects, store)->control;

	if (control)
		kvi_control_post(control, &(struct control_message){.type = CONTROL_ORPHAN,
								    .stripes_id = stripes_id});
}

int kvi_lane_objects_open(struct lane_objects *objects, struct control_client *control,
			  struct engine *engine, struct budget *budget, unsigned lane)
{
	uint64_t number = (uint64_t)control->assign.server * MAX_LANES + lane;

	*objects = (struct lane_objects){
		.control = control,
		.engine = engine,
		.store = {.last_id = number << ID_COUNTER_BITS, .orphaned = report_orphan},
		.waits.peers = &objects->peers,
	};
	list_init(&objects->early);
	list_init(&objects->starved);
	list_init(&objects->held);
	kvi_object_snapshot_init(&objects->snapshot, &objects->store);
	kvi_object_store_init(&objects->store, budget);
	return kvi_object_peers_open(&objects->peers, &objects->store, control->assign.max_workers);
}

void kvi_lane_objects_close(struct lane_objects *objects)
{
	objects->control = NULL;
	kvi_object_snapshot_end(&objects->snapshot);
	kvi_object_peers_close(&objects->peers);
	kvi_object_store_close(&objects->store);
}

static void describe(struct object_call *call, const struct blob *blob)
{
	call->reply.version = blob->version;
	call->reply.bytes = blob->object_bytes;
}

/* Lets go of a version. If nobody else holds it, the call's worker is to drop its other stripes. */
static void hand_over(struct lane_objects *objects, struct object_call *call, struct blob *blob)
{
	if (blob->holders == 1 && blob_has_stripes(blob) &&
	    !(call->request.flags & OBJECT_ONE_WAY) &&
	    kvi_object_lease_grant(&objects->peers, call, blob, false) == 0) {
		call->reply.flags |= OBJECT_MUST_DROP;
		call->reply.dropped_bytes = blob->object_bytes;
	}
	kvi_blob_let_go(&objects->store, blob);
}

static int lease_version(struct lane_objects *objects, struct object_call *call, struct blob *blob)
{
	int status = kvi_object_lease_grant(&objects->peers, call, blob, false);

	call->reply.flags = status ? 0 : OBJECT_LEASED;
	return status;
}

static int name_the_shortage(const struct lane_objects *objects)
{
	return kvi_fail(-ENOMEM, "server %d has no room for it, and nothing was changed: %s",
			objects->control->assign.server, kvl_error());
}

/* ---- Writing -------------------------------------------------------------------------------- */

/* The version has just lost its name. */
static void supersede(struct lane_objects *objects, struct object_call *call, struct blob *blob)
{
	if (objects->snapshot.unreached)
		kvi_object_snapshot_keep(&objects->snapshot, call->name, blob);
	hand_over(objects, call, blob);
}

static int publish(struct lane_objects *objects, struct object_call *call, struct blob *blob)
{
	struct blob *replaced;

	if (kvi_object_commit(&objects->store, call->name, call->hash, blob, &replaced))
		return name_the_shortage(objects);
	describe(call, blob);
	if (replaced)
		supersede(objects, call, replaced);
	if (objects->waits.by_hash.root)
		kvi_object_waits_wake(&objects->waits, call->name, call->hash, blob);
	return 0;
}

int kvi_lane_objects_publish(struct lane_objects *objects, const struct arrival *arrival)
{
	struct blob *replaced;
	int status = kvi_object_commit(&objects->store, arrival->name, arrival->hash, arrival->blob,
				       &replaced);

	if (status)
		return status;
	if (replaced)
		kvi_blob_let_go(&objects->store, replaced);
	kvi_object_waits_wake(&objects->waits, arrival->name, arrival->hash, arrival->blob);
	return 0;
}

static int step_put(struct lane_objects *objects, struct object_call *call)
{
	struct blob *blob = kvi_blob_at_home(&objects->store, call->request.bytes, 0);

	if (!blob)
		return STARVED;
	kvi_object_call_hold(call, blob);
	kvi_blob_let_go(&objects->store, blob);
	blob->missing = 0;

	int status = kvi_object_take_data(objects->engine, call);

	return status ? status : publish(objects, call, blob);
}

static int step_begin(struct lane_objects *objects, struct object_call *call)
{
	struct blob *blob =
		kvi_blob_at_home(&objects->store, call->request.stripe_bytes, call->request.bytes);

	if (!blob)
		return STARVED;

	int status = lease_version(objects, call, blob);

	kvi_blob_let_go(&objects->store, blob);
	return status;
}

/* NULL if there is none. */
static struct blob *find_named_stripe(const struct lane_objects *objects,
				      const struct object_call *call)
{
	if (!(call->request.flags & OBJECT_AT_HOME))
		return kvi_object_find_stripe(&objects->store, call->request.handle);

	const struct object_lease *lease = kvi_object_lease_find(&objects->peers, call);

	return lease ? lease->blob : NULL;
}

static int step_write(struct lane_objects *objects, struct object_call *call)
{
	const struct object_request *request = &call->request;
	struct blob *blob = find_named_stripe(objects, call);

	if (!blob && !(request->flags & OBJECT_AT_HOME) &&
	    !(blob = kvi_blob_away(&objects->store, request->handle, request->stripe_bytes)))
		return STARVED;
	if (!blob || request->bytes > blob->missing ||
	    !range_fits(request->offset, request->bytes, blob->bytes))
		return kvi_fail(-EPROTO, "it writes outside the object that it has begun");
	blob->missing -= request->bytes;
	kvi_object_call_hold(call, blob);
	return kvi_object_take_data(objects->engine, call);
}

static int step_commit(struct lane_objects *objects, struct object_call *call)
{
	struct object_lease *lease = kvi_object_lease_find(&objects->peers, call);

	if (!lease || lease->pins || lease->blob->version || lease->blob->missing ||
	    lease->blob->block.pins)
		return kvi_fail(-EPROTO, "it commits an object that it hasn't written");

	struct blob *blob = kvi_object_lease_end(&objects->peers, lease);
	int status = publish(objects, call, blob);

	kvi_blob_let_go(&objects->store, blob);
	return status;
}

static int step_delete(struct lane_objects *objects, struct object_call *call)
{
	struct blob *blob = kvi_object_delete(&objects->store, call->name, call->hash);

	if (blob) {
		describe(call, blob);
		supersede(objects, call, blob);
	} else {
		call->reply.status = -ENOENT;
	}
	return 0;
}

static int step_release(struct lane_objects *objects, struct object_call *call)
{
	struct object_lease *lease = kvi_object_lease_find(&objects->peers, call);

	if (!lease)
		return -EPROTO;

	struct blob *blob = kvi_object_lease_end(&objects->peers, lease);

	if (call->request.flags & OBJECT_DROPPED && blob->holders == 1)
		blob->object_bytes = blob->bytes;
	hand_over(objects, call, blob);
	return 0;
}

static int step_drop(struct lane_objects *objects, struct object_call *call)
{
	kvi_object_drop_stripe(&objects->store, call->request.handle);
	return 0;
}

/* ---- Reading -------------------------------------------------------------------------------- */

/* A miss is common, so it has no message: the worker knows what to say. */
static struct blob *look_up(const struct lane_objects *objects, struct object_call *call)
{
	struct blob *blob = object_find(&objects->store, call->name, call->hash);

	if (blob)
		describe(call, blob);
	else
		call->reply.status = -ENOENT;
	return blob;
}

static int step_stat(struct lane_objects *objects, struct object_call *call)
{
	look_up(objects, call);
	return 0;
}

static int step_open(struct lane_objects *objects, struct object_call *call)
{
	struct blob *blob = look_up(objects, call);

	return blob ? lease_version(objects, call, blob) : 0;
}

static int step_get(struct lane_objects *objects, struct object_call *call)
{
	struct blob *blob = look_up(objects, call);
	uint64_t bytes;

	if (!blob)
		return 0;
	if (!object_get_fits(&call->request, blob->object_bytes, &bytes)) {
		call->reply.status = -ERANGE;
		return 0;
	}
	if (blob_has_stripes(blob))
		return lease_version(objects, call, blob);
	kvi_object_call_hold(call, blob);
	return kvi_object_give_data(objects->engine, &objects->peers, call, bytes);
}

static int step_read(struct lane_objects *objects, struct object_call *call)
{
	struct blob *blob = find_named_stripe(objects, call);

	if (!blob || blob->missing ||
	    !range_fits(call->request.offset, call->request.bytes, blob->bytes))
		return kvi_fail(-EPROTO, "it reads outside the version that it holds");
	kvi_object_call_hold(call, blob);
	return kvi_object_give_data(objects->engine, &objects->peers, call, call->request.bytes);
}

static int step_await(struct lane_objects *objects, struct object_call *call)
{
	kvi_object_waits_add(&objects->waits, call,
			     object_find(&objects->store, call->name, call->hash));
	return HANDED_ON;
}

static int give_payload(const struct lane_objects *objects, struct object_call *call, size_t bytes)
{
	call->payload = call->owned = malloc(bytes);
	return call->owned ? 0
			   : kvi_fail(-ENOMEM, "server %d is out of memory for a reply",
				      objects->control->assign.server);
}

/* Even the smallest ring's record has room for an entry. */
static int step_list(struct lane_objects *objects, struct object_call *call)
{
	const struct catalog *catalog = &objects->store.catalog;
	const struct catalog_entry *next = kvi_catalog_next(catalog, call->name, call->after);
	size_t room = min_u64(link_max_record(call->peer->endpoint.link) - sizeof(call->reply),
			      MAX_INLINE_BYTES);
	int status = next ? give_payload(objects, call, room) : 0;

	for (uint64_t count = 0; !status && next; count++) {
		const struct object_entry entry = {next->newest->version,
						   next->newest->object_bytes,
						   (uint8_t)strlen(next->name)};
		char *end = call->owned + call->payload_bytes;

		if (count == call->request.bytes ||
		    sizeof(entry) + entry.name_bytes > room - call->payload_bytes) {
			call->reply.flags = OBJECT_LISTS_MORE;
			break;
		}
		memcpy(mempcpy(end, &entry, sizeof(entry)), next->name, entry.name_bytes);
		call->payload_bytes += sizeof(entry) + entry.name_bytes;
		next = kvi_catalog_next(catalog, call->name, next->name);
	}
	return status;
}

static int step_usage(struct lane_objects *objects, struct object_call *call)
{
	const struct kvl_object_usage usage = kvi_object_store_usage(&objects->store);
	int status = give_payload(objects, call, sizeof(usage));

	if (!status)
		memcpy(call->owned, &usage, call->payload_bytes = sizeof(usage));
	return status;
}

/* ---- Calls ---------------------------------------------------------------------------------- */

static void end_step(struct lane_objects *objects, struct object_call *call, int status)
{
	if (status < 0)
		kvi_object_call_refuse(&objects->peers, call, status);
	else if (!status)
		kvi_object_call_reply(&objects->peers, call);
}

static void park(struct lane_objects *objects, struct object_call *call, struct list *list)
{
	if (kvi_object_call_keep_source(call)) {
		list_remove(&call->node);
		list_append(list, &call->node);
		return;
	}
	kvi_error_set("out of memory for the request");
	end_step(objects, call, name_the_shortage(objects));
}

static bool is_held(enum object_hold hold, enum object_step step)
{
	return step <= OBJECT_COMMIT || step == OBJECT_DELETE ||
	       (hold == HOLD_NAMES && (step_has_name(step) || step == OBJECT_LIST));
}

/* False if it is starved, and is as it was. */
static bool run(struct lane_objects *objects, struct object_call *call)
{
	static int (*const steps[])(struct lane_objects *, struct object_call *) = {
		[OBJECT_PUT] = step_put,     [OBJECT_BEGIN] = step_begin,
		[OBJECT_WRITE] = step_write, [OBJECT_COMMIT] = step_commit,
		[OBJECT_GET] = step_get,     [OBJECT_OPEN] = step_open,
		[OBJECT_READ] = step_read,   [OBJECT_RELEASE] = step_release,
		[OBJECT_DROP] = step_drop,   [OBJECT_STAT] = step_stat,
		[OBJECT_AWAIT] = step_await, [OBJECT_DELETE] = step_delete,
		[OBJECT_LIST] = step_list,   [OBJECT_USAGE] = step_usage,
	};

	if (objects->hold && is_held(objects->hold, call->request.step)) {
		park(objects, call, &objects->held);
		return true;
	}

	int status = steps[call->request.step](objects, call);

	if (status == OBJECT_IN_ENGINE)
		list_remove(&call->node);
	end_step(objects, call, status);
	return status != STARVED;
}

static void run_or_park(struct lane_objects *objects, struct object_call *call)
{
	if (!run(objects, call))
		park(objects, call, &objects->starved);
}

int kvi_lane_objects_receive(struct lane_objects *objects, struct peer *peer,
			     const struct record *record)
{
	struct object_call *call;
	int status = kvi_object_call_open(&objects->peers, peer, record, &call);

	if (status)
		return status;
	if (!peer->peers->started)
		park(objects, call, &objects->early);
	else
		run_or_park(objects, call);
	return 0;
}

void kvi_lane_objects_start(struct lane_objects *objects)
{
	list_drain(struct object_call, call, &objects->early, node)
		run_or_park(objects, call);
}

/* For a put whose data has come. */
static void end_put(struct lane_objects *objects, struct object_call *call)
{
	if (objects->hold)
		park(objects, call, &objects->held);
	else
		end_step(objects, call, publish(objects, call, call->blob));
}

void kvi_lane_objects_hold(struct lane_objects *objects, enum object_hold hold)
{
	struct list calls;

	objects->hold = hold;
	list_move_all(&calls, &objects->held);
	list_drain(struct object_call, call, &calls, node) {
		if (call->blob)
			end_put(objects, call);
		else
			run_or_park(objects, call);
	}
}

void kvi_lane_objects_end_task(struct lane_objects *objects, struct lane_task *task)
{
	struct object_call *call = container_of(task, struct object_call, task);

	if (!task->answered) {
		task->answered = true;
		if (call->request.step == OBJECT_PUT && !call->peer->endpoint.lost)
			end_put(objects, call);
		else
			end_step(objects, call, 0);
	}
	if (task->task.state == TASK_DONE)
		kvi_object_call_leave_engine(&objects->peers, call);
}

static void drop_parked(struct lane_objects *objects, struct list *list, unsigned rank)
{
	for_each_call(call, list) if (call->peer->rank == rank)
		kvi_object_call_drop(&objects->peers, call);
}

void kvi_lane_objects_forget(struct lane_objects *objects, unsigned rank)
{
	drop_parked(objects, &objects->early, rank);
	drop_parked(objects, &objects->starved, rank);
	drop_parked(objects, &objects->held, rank);
	kvi_object_waits_forget(&objects->waits, rank);
	kvi_object_peer_forget(&objects->peers, rank);
}

uint64_t kvi_lane_objects_run_timers(struct lane_objects *objects, uint64_t now)
{
	struct space *space = &objects->store.space;
	uint64_t next_deadline = kvi_object_waits_expire(&objects->waits, now);

	if (now >= objects->next_tick) {
		kvi_space_tick(space);
		objects->next_tick = now + SECOND;
	}
	return min_u64(next_deadline, space_needs_ticks(space) ? objects->next_tick : NEVER);
}

const struct object_call *kvi_lane_objects_feed(struct lane_objects *objects)
{
	for_each_call(call, &objects->starved) if (!run(objects, call)) return call;
	return NULL;
}

void kvi_lane_objects_refuse_starved(struct lane_objects *objects)
{
	end_step(objects, list_first(&objects->starved, struct object_call, node),
		 name_the_shortage(objects));
}
