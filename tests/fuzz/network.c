#include "network.h"

#include <stdio.h>

struct packet {
	struct list node;
	size_t bytes;
	char data[];
};

/* One direction of a link. */
struct path {
	struct link link;
	struct list records;
	size_t bytes;
};

static struct network {
	struct options options;
	struct logger logger;
	struct poll_group poll_group;
	size_t ring_bytes;
	bool was_tampered_with;
	struct end {
		struct collectives collectives;
		struct control_client control;
		struct peer peers[WORKERS];
		struct path paths[WORKERS];
	} ends[WORKERS];
} network;

static int hold_nothing(void *owner, const void *start, size_t bytes, unsigned **users)
{
	(void)owner, (void)start, (void)bytes, (void)users;
	return 0;
}

void network_open(unsigned borders, size_t ring_bytes)
{
	network = (struct network){.ring_bytes = ring_bytes, .poll_group.reactor.doorbell = -1};
	for (unsigned rank = 0; rank < WORKERS; rank++) {
		struct end *end = &network.ends[rank];

		end->control.options = &network.options;
		end->control.logger = &network.logger;
		end->control.assign.worker = (int32_t)rank;
		end->control.assign.max_workers = WORKERS;
		end->collectives.hold = hold_nothing;
		end->collectives.mesh.control = &end->control;
		end->collectives.mesh.group = &network.poll_group;
		kvi_collectives_init(&end->collectives, NULL);
		for (unsigned other = 0; other < WORKERS; other++) {
			end->paths[other].link.max_frame = ring_bytes / 4;
			list_init(&end->paths[other].records);
			end->peers[other] = (struct peer){
				.mesh = &end->collectives.mesh,
				.rank = other,
				.link = &end->paths[other].link,
				.identity.host_id = {__builtin_popcount(borders % (1U << other))}};
		}
	}
}

void network_close(void)
{
	for (struct end *end = network.ends; end < network.ends + WORKERS; end++) {
		kvi_collectives_stop(&end->collectives, &(struct failure){-ECANCELED, "the end"});
		require(!end->collectives.pending);
		kvi_collectives_destroy(&end->collectives);
		for (unsigned other = 0; other < WORKERS; other++)
			list_drain(struct packet, packet, &end->paths[other].records, node)
				free(packet);
	}
}

struct collectives *network_worker(unsigned rank)
{
	return &network.ends[rank].collectives;
}

bool network_advance(unsigned rank)
{
	if (!collectives_have_work(network_worker(rank)))
		return false;
	kvi_collectives_advance(network_worker(rank));
	return true;
}

static void settle(unsigned rank, unsigned other, enum peer_state state)
{
	struct peer *peer = &network.ends[rank].peers[other];

	require(kvi_collectives_take_contact(network_worker(rank), NULL)); /* starts its mesh */
	peer->state = state;
	peer->mesh->handler->settled(peer->mesh, peer);
}

void network_kill(unsigned rank)
{
	for (unsigned other = 0; other < WORKERS; other++) {
		if (other == rank || network.ends[other].peers[rank].state == PEER_GONE)
			continue;
		settle(other, rank, PEER_GONE);
		settle(rank, other, PEER_GONE);
	}
}

static void receive(struct peer *peer, const struct packet *packet)
{
	struct peer_record record;
	struct kvl_part payload;

	if (!fails(kvi_peer_record_decode(packet->data, packet->bytes, &record, &payload))) {
		require((const char *)payload.data + payload.bytes == packet->data + packet->bytes);
		if (record.header.type > PEER_BYE &&
		    !fails(peer->mesh->handler->record(peer->mesh, peer, &record, payload)))
			return;
	}
	kvi_link_fail(peer->link, -EPROTO, "it broke the protocol");
}

bool network_deliver(unsigned from, unsigned to)
{
	struct peer *sender = &network.ends[from].peers[to],
		    *receiver = &network.ends[to].peers[from];
	struct path *path = &network.ends[from].paths[to];

	if (sender->state == PEER_AWAITS_HELLO) {
		settle(from, to, PEER_LINKED);
		settle(to, from, PEER_LINKED);
		return true;
	}
	if (sender->state != PEER_LINKED || list_empty(&path->records))
		return false;

	struct packet *packet = container_of(list_shift(&path->records), struct packet, node);

	path->bytes -= packet->bytes;
	receive(receiver, packet);
	free(packet);
	if (receiver->link->failure.status)
		network_kill(from);
	else if (path->link.starved)
		sender->mesh->handler->writable(sender->mesh, sender);
	path->link.starved = false;
	return true;
}

static char *append(struct path *path, size_t bytes)
{
	struct packet *packet = allocate(sizeof(*packet) + bytes);

	packet->bytes = bytes;
	list_append(&path->records, &packet->node);
	path->bytes += bytes;
	return packet->data;
}

void network_tamper(unsigned from, unsigned to, struct bytes *input)
{
	enum { CHANGE, CUT, REPEAT, DROP, WAYS };
	struct path *path = &network.ends[from].paths[to];
	uint8_t way = take_byte(input) % WAYS, place = take_byte(input);

	if (list_empty(&path->records))
		return;

	struct packet *packet = list_first(&path->records, struct packet, node);

	network.was_tampered_with = true;
	if (way == CHANGE && packet->bytes) {
		packet->data[place % min_u64(packet->bytes, CACHE_LINE)] = (char)take_byte(input);
	} else if (way == REPEAT) {
		memcpy(append(path, packet->bytes), packet->data, packet->bytes);
	} else {
		struct list later;

		list_remove(&packet->node);
		list_move_all(&later, &path->records);
		path->bytes -= packet->bytes;
		if (way == CUT && place < packet->bytes) /* a copy, so that ASan knows its end */
			memcpy(append(path, packet->bytes - place), packet->data,
			       packet->bytes - place);
		list_drain(struct packet, next, &later, node)
			list_append(&path->records, &next->node);
		free(packet);
	}
}

bool network_was_tampered_with(void)
{
	return network.was_tampered_with;
}

/* ---- In place of the links and the mesh ----------------------------------------------------- */

bool kvi_link_send(struct link *link, const void *head, size_t head_bytes, const void *payload,
		   size_t bytes)
{
	struct path *path = container_of(link, struct path, link);

	require(head_bytes + bytes <= link_max_record(link));
	link->starved = path->bytes + head_bytes + bytes > network.ring_bytes;
	if (link->starved)
		return false;

	char *data = append(path, head_bytes + bytes);

	memcpy(data, head, head_bytes);
	if (bytes)
		memcpy(data + head_bytes, payload, bytes);
	return true;
}

/* Honest members never break the protocol, whatever the order of events. */
void kvi_link_fail(struct link *link, int status, const char *format, ...)
{
	(void)format;
	require(network.was_tampered_with);
	link->failure.status = status;
}

void kvi_mesh_init(struct mesh *mesh, struct node_lock *lock)
{
	(void)lock;
	list_init(&mesh->hang_ups);
}

int kvi_mesh_start(struct mesh *mesh)
{
	mesh->peers = container_of(mesh, struct end, collectives.mesh)->peers;
	return 0;
}

void kvi_mesh_want(struct peer *peer)
{
	if (peer->state == PEER_IDLE)
		peer->state = PEER_AWAITS_HELLO;
}

bool kvi_mesh_take_contact(struct mesh *mesh, const struct control_message *message)
{
	(void)mesh, (void)message;
	return true;
}

void kvi_mesh_stop(struct mesh *mesh)
{
	(void)mesh;
}

void kvi_mesh_destroy(struct mesh *mesh)
{
	(void)mesh;
}

struct phrase kvi_peer_name(const struct peer *peer)
{
	struct phrase name;

	snprintf(name.text, sizeof(name.text), "worker %u", peer->rank);
	return name;
}

/* No worker leaves in good order, and none runs out of memory. */
#define NEVER_CALLED(...) ((void)(__VA_ARGS__), report_finding(__func__, __FILE__, __LINE__))

void kvi_mesh_hang_up(struct mesh *mesh)
{
	NEVER_CALLED(mesh);
}

void kvi_mesh_decline(struct mesh *mesh)
{
	NEVER_CALLED(mesh);
}

void kvi_mesh_leave(struct mesh *mesh)
{
	NEVER_CALLED(mesh);
}

bool kvi_mesh_say_goodbye(struct peer *peer)
{
	NEVER_CALLED(peer);
}

const struct peer *kvi_mesh_find_unsettled(const struct mesh *mesh)
{
	NEVER_CALLED(mesh);
}

void kvi_completion_cancel(struct completion *completion)
{
	NEVER_CALLED(completion);
}

void kvi_control_abort(struct control_client *control, int status, const char *what)
{
	NEVER_CALLED(control && status && what);
}
