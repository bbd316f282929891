/*
 * A worker's links to other workers. It knows nothing of groups.
 *
 * A link is made when either end first wants it, and needs nothing of the other's program. The
 * lower rank listens, and sends its address by way of the scheduler. The higher dials, on a thread
 * of its own. Everything here runs under the node's lock, and the worker's driver polls the links.
 */
#pragma once

#include "collective/dialer.h"
#include "request/outcome.h"
#include "wire/collective.h"

enum peer_state {
	PEER_IDLE,
	PEER_AWAITS_STANDING, /* it is wanted, and the scheduler has yet to say who has the rank */
	PEER_AWAITS_INVITATION,
	PEER_IS_DIALLED,
	PEER_AWAITS_HELLO,   /* `link` may be one that the dialer will give up for another */
	PEER_AWAITS_VERDICT, /* a link broke or couldn't be made, which a death may explain */
	PEER_AWAITS_HANG_UP, /* we have said goodbye */
	PEER_PARTING,        /* linked, and one of us is about to say goodbye */
	PEER_LINKED,
	PEER_UNREACHABLE,
	PEER_GONE,
};

struct peer {
	struct mesh *mesh;
	unsigned rank;
	enum peer_state state;
	bool is_parting;
	uint32_t incarnation;
	struct identity identity; /* zeros until it is known */
	struct link *link;
	struct list hang_up_node;
	struct outcome why_unreachable;

	enum transport transport;
	uint64_t balance; /* records sent, less those received */
	struct link_counters counters;
};

struct mesh_handler {
	/*
	 * The peer is now linked, unreachable or gone; or idle, since another has taken its rank.
	 */
	void (*settled)(struct mesh *mesh, struct peer *peer);
	/* -ENOMEM fails the job, and any other error the link. */
	int (*record)(struct mesh *mesh, struct peer *peer, const struct peer_record *record,
		      struct kvl_part payload);
	/* There may be room again, after peer_send found none. */
	void (*writable)(struct mesh *mesh, struct peer *peer);
};

struct mesh {
	const struct mesh_handler *handler;
	struct control_client *control;
	struct poll_group *group;
	struct pairing *pairing;
	struct link_devices *devices;

	struct peer *peers; /* by rank; NULL until the mesh is started */
	unsigned unsettled; /* peers for whose sake the links must be polled */
	uint64_t news;      /* counts whatever has come from other workers */
	bool subscribed, knows_standings, is_leaving, is_stopped;
	struct list hang_ups; /* peers whose links are to be closed when no handler runs */

	struct dialer dialer;
	struct acceptor *acceptor;
	struct control_lane address;
	struct failure why_no_port;
};

/* Set `handler` to `devices` first. Destroy it without the lock, and after kvi_mesh_stop. */
void kvi_mesh_init(struct mesh *mesh, struct node_lock *lock);
void kvi_mesh_destroy(struct mesh *mesh);
/* Before the calls below, unless it has been started. */
int kvi_mesh_start(struct mesh *mesh);
/* Closes every link, for good. The handler isn't told. */
void kvi_mesh_stop(struct mesh *mesh);

/* The handler hears of the outcome later, unless the peer is settled already. */
void kvi_mesh_want(struct peer *peer);
/* False if the message makes no sense. */
bool kvi_mesh_take_contact(struct mesh *mesh, const struct control_message *message);
/* Between polls. */
void kvi_mesh_hang_up(struct mesh *mesh);
/* Makes no more links. The handler must say goodbye on each, and then none is unsettled. */
void kvi_mesh_leave(struct mesh *mesh);
/* While leaving: gives up the links that have yet to be made. */
void kvi_mesh_decline(struct mesh *mesh);
/* As a linked peer's last record. False if there is no room. */
bool kvi_mesh_say_goodbye(struct peer *peer);

/* NULL if there is none. */
const struct peer *kvi_mesh_find_unsettled(const struct mesh *mesh);
void kvi_mesh_check_paths(struct mesh *mesh);
/* Of all the links that are up; see struct control_stuck. */
uint64_t kvi_mesh_balance(const struct mesh *mesh);
/* "worker 1 (host gpu7, pid 4242)", or less if that isn't known. */
struct phrase kvi_peer_name(const struct peer *peer);

static inline bool peer_is_linked(const struct peer *peer)
{
	return peer->state == PEER_LINKED || peer->state == PEER_PARTING;
}

/* The longest payload that a linked peer can be sent. It is a multiple of a cache line. */
static inline size_t peer_chunk_bytes(const struct peer *peer)
{
	return min_u64(link_max_record(peer->link) + sizeof(struct frame) - CACHE_LINE,
		       MAX_CHUNK_BYTES);
}

/* To a linked peer. False if there is no room. It leaves when the poll group is flushed. */
static inline bool peer_send(struct peer *peer, const struct peer_record *record,
			     const void *payload, size_t bytes)
{
	if (!kvi_link_send(peer->link, record, peer_record_bytes(record->header.type), payload,
			   bytes)) {
		peer->counters.credit_stalls++;
		return false;
	}
	peer->balance++;
	peer->counters.bytes_sent += bytes;
	return true;
}
