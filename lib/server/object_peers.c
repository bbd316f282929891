#include "server/object_peers.h"

/* Beside its open objects, a worker has a lease for each put and get that is under way. */
enum { MAX_LEASES = 2 * MAX_OPEN_OBJECTS };

int kvi_object_peers_open(struct object_peers *peers, struct object_store *store, unsigned count)
{
	*peers = (struct object_peers){store, .items = calloc(count, sizeof(*peers->items))};
	kvi_slab_init(&peers->calls, sizeof(struct object_call));
	kvi_slab_init(&peers->leases, sizeof(struct object_lease));
	if (!peers->items)
		return kvi_fail_memory("a lane");
	for (struct object_peer *own = peers->items; own < peers->items + count; own++) {
		list_init(&own->replies);
		list_init(&own->waits);
		list_init(&own->leases);
	}
	return 0;
}

static void free_call(struct object_peers *peers, struct object_call *call)
{
	if (call->blob) {
		space_unpin(&call->blob->block);
		kvi_blob_let_go(peers->store, call->blob);
	}
	if (call->owned)
		free(call->owned);
	slab_give(&peers->calls, call);
}

void kvi_object_peers_close(struct object_peers *peers)
{
	slab_for_each(struct object_call, call, &peers->calls)
		free_call(peers, call);
	slab_for_each(struct object_lease, lease, &peers->leases)
		kvi_blob_let_go(peers->store, kvi_object_lease_end(peers, lease));
	kvi_slab_destroy(&peers->calls);
	kvi_slab_destroy(&peers->leases);
	free(peers->items);
}

/* ---- Calls ---------------------------------------------------------------------------------- */

/* A list's may be empty, or end in the middle of a character. */
static bool read_names(struct object_call *call, const char *from)
{
	const struct object_request *request = &call->request;

	if (step_has_name(request->step))
		return kvi_object_name_read(call->name, from, request->name_bytes);
	memcpy(call->name, from, request->name_bytes);
	memcpy(call->after, from + request->name_bytes, request->after_bytes);
	call->name[request->name_bytes] = call->after[request->after_bytes] = '\0';
	return true;
}

int kvi_object_call_open(struct object_peers *peers, struct peer *peer, const struct record *record,
			 struct object_call **opened)
{
	const struct object_request *request = &record->object_request;
	struct object_peer *own = &peers->items[peer->rank];
	bool takes_window = object_request_takes_window(request);
	bool waits = request->step == OBJECT_AWAIT;
	size_t names = request->name_bytes + request->after_bytes;

	if ((takes_window && own->in_window == OBJECT_WINDOW) ||
	    (waits && own->wait_count == MAX_OBJECT_WAITS))
		return kvi_fail(-EPROTO, "it has too many requests about objects open");

	struct object_call *call = *opened = slab_take(&peers->calls);

	if (!call)
		return -ENOMEM;
	memset(call, 0, offsetof(struct object_call, request));
	list_init(&call->node);
	call->peer = peer;
	call->request = *request;
	call->payload = record->payload + names;
	if (!read_names(call, record->payload)) {
		slab_give(&peers->calls, call);
		return kvi_fail(-EPROTO, "an object's name is not printable UTF-8");
	}
	if (step_has_name(request->step))
		call->hash = kvi_object_hash(peer->peers->control->assign.job_id, call->name,
					     request->name_bytes);
	own->in_window += takes_window;
	own->wait_count += waits;
	peer->requests += takes_window;
	return 0;
}

bool kvi_object_call_keep_source(struct object_call *call)
{
	if (call->owned || call->request.access != ACCESS_INLINE ||
	    !step_has_source(call->request.step))
		return true;
	call->owned = malloc(call->request.bytes);
	if (call->owned)
		call->payload = memcpy(call->owned, call->payload, call->request.bytes);
	return call->owned;
}

void kvi_object_call_hold(struct object_call *call, struct blob *blob)
{
	call->blob = blob;
	blob->holders++;
	space_pin(&blob->block);
}

void kvi_object_call_drop(struct object_peers *peers, struct object_call *call)
{
	struct peer *peer = call->peer;
	struct object_peer *own = &peers->items[peer->rank];
	bool took_window = object_request_takes_window(&call->request);

	own->in_window -= took_window;
	own->wait_count -= call->request.step == OBJECT_AWAIT;
	list_remove(&call->node);
	call->is_answered = true;
	if (!call->is_in_engine)
		free_call(peers, call);
	if (took_window)
		kvi_peer_end_request(peer);
}

void kvi_object_call_leave_engine(struct object_peers *peers, struct object_call *call)
{
	call->is_in_engine = false;
	if (call->is_answered)
		free_call(peers, call);
}

static bool send_reply(const struct object_call *call)
{
	return kvi_link_send(call->peer->endpoint.link, &call->reply, sizeof(call->reply),
			     call->payload, call->payload_bytes);
}

void kvi_object_call_reply(struct object_peers *peers, struct object_call *call)
{
	struct object_peer *own = &peers->items[call->peer->rank];

	call->reply.type = RECORD_OBJECT_REPLY;
	call->reply.id = call->request.id;
	if (call->peer->endpoint.lost || call->request.flags & OBJECT_ONE_WAY ||
	    (list_empty(&own->replies) && send_reply(call))) {
		kvi_object_call_drop(peers, call);
		return;
	}
	call->peer->counters.credit_stalls += list_empty(&own->replies);
	list_remove(&call->node);
	list_append(&own->replies, &call->node);
}

void kvi_object_call_refuse(struct object_peers *peers, struct object_call *call, int status)
{
	free(call->owned);
	call->payload = call->owned = strndup(kvl_error(), REASON_MAX - 1);
	call->payload_bytes = call->owned ? strlen(call->owned) : 0;
	call->reply.status = (int16_t)status;
	if (status == -EPROTO && call->peer->endpoint.link)
		kvi_link_fail(call->peer->endpoint.link, status, "it broke the protocol: %s",
			      kvl_error());
	kvi_object_call_reply(peers, call);
}

void kvi_object_peer_send_replies(struct object_peers *peers, unsigned rank)
{
	for_each_call(call, &peers->items[rank].replies)
	{
		if (!send_reply(call))
			return;
		kvi_object_call_drop(peers, call);
	}
}

void kvi_object_peer_forget(struct object_peers *peers, unsigned rank)
{
	for_each_call(call, &peers->items[rank].replies) kvi_object_call_drop(peers, call);
	list_for_each(struct object_lease, lease, &peers->items[rank].leases, node)
		kvi_blob_let_go(peers->store, kvi_object_lease_end(peers, lease));
}

/* ---- Leases --------------------------------------------------------------------------------- */

int kvi_object_lease_grant(struct object_peers *peers, struct object_call *call, struct blob *blob,
			   bool pins)
{
	struct object_peer *own = &peers->items[call->peer->rank];

	if (own->lease_count == MAX_LEASES)
		return kvi_fail(
			-ENOSPC,
			"this worker holds %d versions at one lane; issue fewer ops at once",
			MAX_LEASES);

	struct object_lease *lease = slab_take(&peers->leases);

	if (!lease)
		return kvi_fail(-ENOMEM, "server %d is out of memory for a lease",
				call->peer->peers->control->assign.server);
	*lease = (struct object_lease){.rank = call->peer->rank, .blob = blob, .pins = pins};
	list_append(&own->leases, &lease->node);
	own->lease_count++;
	blob->holders++;
	if (pins)
		space_pin(&blob->block);
	call->reply.lease = slab_handle(lease);
	call->reply.stripes_id = blob->by_id.key;
	return 0;
}

struct object_lease *kvi_object_lease_find(const struct object_peers *peers,
					   const struct object_call *call)
{
	struct object_lease *lease = slab_find(&peers->leases, call->request.handle);

	if (lease && lease->rank == call->peer->rank)
		return lease;
	kvi_error_set("it named a lease that it doesn't have");
	return NULL;
}

struct blob *kvi_object_lease_end(struct object_peers *peers, struct object_lease *lease)
{
	struct blob *blob = lease->blob;

	if (lease->pins)
		space_unpin(&blob->block);
	peers->items[lease->rank].lease_count--;
	list_remove(&lease->node);
	slab_give(&peers->leases, lease);
	return blob;
}
