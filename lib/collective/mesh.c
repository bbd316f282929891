#include "collective/mesh.h"

#include <sodium.h>
#include <stdio.h>

#include "net/acceptor.h"

static unsigned own_rank(const struct mesh *mesh)
{
	return (unsigned)mesh->control->assign.worker;
}

static unsigned peer_count(const struct mesh *mesh)
{
	return mesh->peers ? mesh->control->assign.max_workers : 0;
}

struct phrase kvi_peer_name(const struct peer *peer)
{
	struct phrase name;

	if (peer->identity.pid)
		return kvi_node_name(KVL_ROLE_WORKER, (int)peer->rank, &peer->identity);
	snprintf(name.text, sizeof(name.text), "worker %u", peer->rank);
	return name;
}

static bool is_unsettled(enum peer_state state)
{
	return state != PEER_IDLE && state < PEER_LINKED;
}

static void set_state(struct peer *peer, enum peer_state state)
{
	peer->mesh->unsettled += (unsigned)is_unsettled(state) - is_unsettled(peer->state);
	peer->state = state;
}

static void post(struct mesh *mesh, struct control_contact contact, const char *text)
{
	struct control_message message = {.type = CONTROL_CONTACT, .contact = contact};

	kvi_text_copy(message.text, sizeof(message.text), text);
	kvi_control_post(mesh->control, &message);
}

static void tell(const struct peer *peer, enum contact_step step, const char *text)
{
	post(peer->mesh,
	     (struct control_contact){.step = step,
				      .rank = peer->rank,
				      .incarnation = peer->incarnation,
				      .address = peer->mesh->address},
	     text);
}

static void close_link(struct peer *peer)
{
	list_remove(&peer->hang_up_node);
	kvi_link_close(peer->link);
	peer->link = NULL;
}

void kvi_mesh_hang_up(struct mesh *mesh)
{
	list_drain(struct peer, peer, &mesh->hang_ups, hang_up_node)
		close_link(peer);
}

/* To PEER_GONE or PEER_UNREACHABLE. */
static void lose(struct peer *peer, enum peer_state state)
{
	struct mesh *mesh = peer->mesh;

	kvi_dialer_cancel(&mesh->dialer, peer->rank);
	if (peer->link && list_empty(&peer->hang_up_node))
		list_append(&mesh->hang_ups, &peer->hang_up_node);
	set_state(peer, state);
	mesh->handler->settled(mesh, peer);
	kvi_lock_notify(mesh->dialer.lock);
}

static void adopt_link(struct peer *peer)
{
	peer->transport = peer->link->transport;
	set_state(peer, peer->is_parting ? PEER_PARTING : PEER_LINKED);
	peer->mesh->handler->settled(peer->mesh, peer);
}

/* The peer says the same in turn, unless it is gone, and the scheduler then explains that. */
static void give_up(struct peer *peer, const char *reason)
{
	tell(peer, CONTACT_GIVE_UP, reason);
	outcome_record(&peer->why_unreachable, -ECONNRESET, reason);
	set_state(peer, PEER_AWAITS_VERDICT);
}

/* ---- A link's events ------------------------------------------------------------------------ */

static int take_record(struct peer *peer, const struct peer_record *record, struct kvl_part payload)
{
	if ((peer->state == PEER_AWAITS_HELLO) != (record->header.type == PEER_HELLO))
		return kvi_fail(-EPROTO, "a record of type %u is out of place",
				record->header.type);
	if (record->header.type == PEER_HELLO) {
		peer->identity = record->hello;
		adopt_link(peer);
	} else if (record->header.type == PEER_BYE) {
		lose(peer, PEER_GONE);
	} else if (peer_is_linked(peer)) {
		peer->counters.bytes_received += payload.bytes;
		return peer->mesh->handler->record(peer->mesh, peer, record, payload);
	}
	return 0;
}

static void receive_record(struct link *link, const void *data, size_t bytes)
{
	struct peer *peer = link->owner;
	struct peer_record record;
	struct kvl_part payload;
	int status = kvi_peer_record_decode(data, bytes, &record, &payload);

	peer->balance--;
	peer->mesh->news++;
	if (!status)
		status = take_record(peer, &record, payload);
	if (status == -ENOMEM)
		kvi_control_abort(peer->mesh->control, status,
				  "ran out of memory for another worker's group");
	else if (status)
		kvi_link_fail(link, status, "it broke the protocol: %s", kvl_error());
}

static void note_room(struct link *link)
{
	struct peer *peer = link->owner;

	if (peer_is_linked(peer))
		peer->mesh->handler->writable(peer->mesh, peer);
}

static void suspect(const struct peer *peer)
{
	struct control_message message = {
		.type = CONTROL_SUSPECT,
		.suspect = {KVL_ROLE_WORKER, peer->rank, peer->incarnation}};

	kvi_text_copy(message.text, sizeof(message.text), peer->link->failure.message);
	kvi_control_post(peer->mesh->control, &message);
}

/* Ops stay pending until the scheduler has said whose fault it is. */
static void link_failed(struct link *link)
{
	struct peer *peer = link->owner;
	struct control_client *control = peer->mesh->control;

	if (peer->state == PEER_AWAITS_HANG_UP) {
		lose(peer, PEER_GONE);
	} else if (peer_is_linked(peer)) {
		set_state(peer, PEER_AWAITS_VERDICT);
		if (link->failure.status == -EFAULT)
			kvi_control_abort(control, -EFAULT,
					  "failed: a request's buffer is not valid memory");
		else
			suspect(peer);
	}
}

static void attach_link(struct peer *peer, struct link *link)
{
	static const struct link_handler handler = {
		.record = receive_record, .writable = note_room, .failed = link_failed};

	peer->link = link;
	peer->balance = 0;
	link->owner = peer;
	link->handler = &handler;
}

/* ---- The lower rank's side ------------------------------------------------------------------ */

static void admit(void *owner, int socket, const struct address *from, const void *greeting)
{
	struct mesh *mesh = owner;
	const struct link_hello *hello = greeting;
	struct peer *peer = hello->worker < peer_count(mesh) ? &mesh->peers[hello->worker] : NULL;
	struct link *link;

	if (!peer || peer->state != PEER_AWAITS_HELLO || peer->incarnation != hello->incarnation) {
		kvi_link_refuse(socket, kvi_fail(-EPROTO, "worker %u, at %s, wasn't invited",
						 hello->worker, kvi_address_host(from).text));
		return;
	}
	close_link(peer);
	kvi_link_devices_find(mesh->control->options, mesh->devices);

	/* Its links to other workers all go by one port, as its own CPU bounds them. */
	int device =
		kvi_link_devices_take_turn(mesh->devices, mesh->control->assign.workers_before);
	const struct link_offer offer = {
		.devices = mesh->devices, .device = device, .between_workers = true};

	if (!kvi_link_accept(mesh->group, socket, hello, &offer, &link))
		attach_link(peer, link);
}

static void stop_listening(struct mesh *mesh)
{
	kvi_acceptor_close(mesh->acceptor);
	mesh->acceptor = NULL;
}

static void acceptor_failed(void *owner, int status)
{
	struct mesh *mesh = owner;
	char reason[REASON_MAX];

	(void)status;
	snprintf(reason, sizeof(reason), "%s can't take links: %s", mesh->control->logger->name,
		 kvl_error());
	for (unsigned rank = 0; rank < peer_count(mesh); rank++)
		if (mesh->peers[rank].state == PEER_AWAITS_HELLO)
			give_up(&mesh->peers[rank], reason);
	stop_listening(mesh);
}

/* Its port comes after those of this node's lanes. */
static uint32_t advertised_port(const struct control_client *control)
{
	uint32_t port = control->options->advertise.port;

	for (size_t lane = 0; lane < control->lane_count; lane++)
		port += (int)control->lanes[lane].server == control->assign.server;
	return min_u64(port, UINT16_MAX);
}

static int listen_on_tcp(struct mesh *mesh)
{
	const struct control_client *control = mesh->control;
	const struct options *options = control->options;
	struct address address;
	int status = kvi_address_for_lanes(options, &control->local, &address);

	if (!status)
		status = kvi_auth_check_listener(options, &control->lane_secret, &address);
	if (!status)
		status = kvi_acceptor_listen_in(mesh->acceptor, &address, options->ports,
						"links between workers");
	if (status)
		return status;
	kvi_text_copy(mesh->address.host, sizeof(mesh->address.host),
		      options->advertise.host[0] ? options->advertise.host
						 : kvi_address_host(&address).text);
	mesh->address.port =
		options->advertise.port ? advertised_port(control) : kvi_address_port(&address);
	return 0;
}

/* Workers on this host can do without the port. */
static int start_listening(struct mesh *mesh)
{
	const struct acceptor_config config = {.reactor = &mesh->group->reactor,
					       .secret = &mesh->control->lane_secret,
					       .logger = mesh->control->logger,
					       .greeting_bytes = sizeof(struct link_hello),
					       .expected = peer_count(mesh),
					       .admit = admit,
					       .failed = acceptor_failed,
					       .owner = mesh};
	struct address local;
	int status = kvi_acceptor_open(&config, &mesh->acceptor);

	mesh->address = (struct control_lane){0};
	randombytes_buf(mesh->address.socket_id, ID_BYTES);
	kvi_address_unix(mesh->address.socket_id, &local);
	if (!status)
		status = kvi_acceptor_listen(mesh->acceptor, &local);
	if (status) {
		stop_listening(mesh);
		return status;
	}
	mesh->why_no_port.status = 0;
	status = listen_on_tcp(mesh);
	if (status)
		kvi_failure_set(&mesh->why_no_port, status, "%s", kvl_error());
	return 0;
}

static void invite(struct peer *peer)
{
	struct mesh *mesh = peer->mesh;

	if (!mesh->acceptor && start_listening(mesh)) {
		kvi_error_set("%s can't listen: %s", mesh->control->logger->name, kvl_error());
		give_up(peer, kvl_error());
		return;
	}
	tell(peer, CONTACT_INVITE, mesh->why_no_port.status ? mesh->why_no_port.message : "");
	set_state(peer, PEER_AWAITS_HELLO);
}

/* ---- The higher rank's side ----------------------------------------------------------------- */

static void end_dial(struct dialer *dialer, unsigned rank, struct link *link)
{
	struct mesh *mesh = container_of(dialer, struct mesh, dialer);
	struct peer *peer = &mesh->peers[rank];
	const struct peer_record hello = {.header.type = PEER_HELLO,
					  .hello = mesh->control->identity};

	mesh->news++;
	if (!link) {
		give_up(peer, kvl_error());
		return;
	}
	attach_link(peer, link);
	peer_send(peer, &hello, NULL, 0); /* a new link has room */
	adopt_link(peer);
}

static void dial(struct peer *peer, const struct control_message *invitation)
{
	set_state(peer, PEER_IS_DIALLED);
	if (kvi_dialer_add(&peer->mesh->dialer, &invitation->contact, invitation->text))
		give_up(peer, kvl_error());
}

/* ---- By way of the scheduler ---------------------------------------------------------------- */

static void approach(struct peer *peer)
{
	if (peer->rank > own_rank(peer->mesh)) {
		invite(peer);
	} else {
		tell(peer, CONTACT_ASK, "");
		set_state(peer, PEER_AWAITS_INVITATION);
	}
	if (peer->is_parting) /* this worker began to leave before it knew whom to tell */
		tell(peer, CONTACT_LEAVING, "");
}

void kvi_mesh_want(struct peer *peer)
{
	struct mesh *mesh = peer->mesh;

	if (peer->state != PEER_IDLE)
		return;
	if (mesh->knows_standings) {
		approach(peer);
		return;
	}
	if (!mesh->subscribed)
		post(mesh, (struct control_contact){.step = CONTACT_SUBSCRIBE}, "");
	mesh->subscribed = true;
	set_state(peer, PEER_AWAITS_STANDING);
}

static void take_standing(struct peer *peer, uint32_t incarnation)
{
	if (incarnation && !peer->mesh->knows_standings) {
		peer->incarnation = incarnation;
		return;
	}
	if (peer->state != PEER_GONE)
		lose(peer, PEER_GONE);
	if (!incarnation)
		return;
	close_link(peer);
	outcome_clear(&peer->why_unreachable);
	peer->state = PEER_IDLE;
	peer->is_parting = false;
	peer->incarnation = incarnation;
	peer->identity = (struct identity){0};
	peer->mesh->handler->settled(peer->mesh, peer);
}

static void take_giving_up(struct peer *peer, const char *reason)
{
	if (!peer->why_unreachable.status)
		give_up(peer, reason);
	lose(peer, PEER_UNREACHABLE);
}

static void take_step(struct peer *peer, const struct control_message *message)
{
	enum contact_step step = message->contact.step;
	enum peer_state state = peer->state;

	if (state == PEER_GONE || state == PEER_UNREACHABLE)
		return;
	peer->identity = message->contact.identity;
	peer->is_parting |= step == CONTACT_LEAVING;
	if (step == CONTACT_GIVE_UP)
		take_giving_up(peer, message->text);
	else if (step == CONTACT_DECLINE)
		lose(peer, PEER_GONE);
	else if (step == CONTACT_LEAVING && state == PEER_LINKED)
		set_state(peer, PEER_PARTING);
	else if (state == PEER_IDLE && peer->mesh->is_leaving)
		tell(peer, CONTACT_DECLINE, "");
	else if (step == CONTACT_ASK && state == PEER_IDLE)
		invite(peer);
	else if (step == CONTACT_INVITE && (state == PEER_IDLE || state == PEER_AWAITS_INVITATION))
		dial(peer, message);
}

bool kvi_mesh_take_contact(struct mesh *mesh, const struct control_message *message)
{
	const struct control_contact *contact = &message->contact;

	if (contact->rank >= peer_count(mesh))
		return false;
	if (mesh->is_stopped)
		return true;
	mesh->news++;
	if (contact->step == CONTACT_SUBSCRIBE) {
		mesh->knows_standings = true;
		for (unsigned rank = 0; rank < peer_count(mesh); rank++)
			if (mesh->peers[rank].state == PEER_AWAITS_STANDING)
				approach(&mesh->peers[rank]);
	} else if (contact->rank == own_rank(mesh)) {
		return contact->step == CONTACT_STANDING;
	} else if (contact->step == CONTACT_STANDING) {
		take_standing(&mesh->peers[contact->rank], contact->incarnation);
	} else {
		take_step(&mesh->peers[contact->rank], message);
	}
	return true;
}

bool kvi_mesh_say_goodbye(struct peer *peer)
{
	if (!peer_send(peer, &(struct peer_record){.header.type = PEER_BYE}, NULL, 0))
		return false;
	set_state(peer, PEER_AWAITS_HANG_UP);
	return true;
}

/* Its peers may be computing, and not look at their links. */
void kvi_mesh_leave(struct mesh *mesh)
{
	mesh->is_leaving = true;
	for (unsigned rank = 0; rank < peer_count(mesh); rank++) {
		struct peer *peer = &mesh->peers[rank];

		if (peer->state == PEER_IDLE || peer->state > PEER_LINKED)
			continue;
		if (peer->state != PEER_AWAITS_STANDING)
			tell(peer, CONTACT_LEAVING, "");
		peer->is_parting = true;
		if (peer->state == PEER_LINKED)
			set_state(peer, PEER_PARTING);
		if (peer_is_linked(peer))
			mesh->handler->writable(mesh, peer);
	}
}

/* A link that is half made stays open, or its peer might report it before it has heard this. */
void kvi_mesh_decline(struct mesh *mesh)
{
	for (unsigned rank = 0; rank < peer_count(mesh); rank++) {
		struct peer *peer = &mesh->peers[rank];

		if (peer->state < PEER_AWAITS_INVITATION || peer->state > PEER_AWAITS_HELLO)
			continue;
		tell(peer, CONTACT_DECLINE, "");
		lose(peer, PEER_GONE);
		list_remove(&peer->hang_up_node);
		poll_group_wake(mesh->group); /* the caller that leaves is about to sleep */
	}
}

const struct peer *kvi_mesh_find_unsettled(const struct mesh *mesh)
{
	for (unsigned rank = 0; rank < peer_count(mesh); rank++)
		if (is_unsettled(mesh->peers[rank].state))
			return &mesh->peers[rank];
	return NULL;
}

void kvi_mesh_check_paths(struct mesh *mesh)
{
	for (unsigned rank = 0; rank < peer_count(mesh); rank++) {
		const struct peer *peer = &mesh->peers[rank];

		if (peer_is_linked(peer) || peer->state == PEER_AWAITS_HANG_UP)
			kvi_link_check_path(peer->link);
	}
}

uint64_t kvi_mesh_balance(const struct mesh *mesh)
{
	uint64_t balance = 0;

	for (unsigned rank = 0; rank < peer_count(mesh); rank++)
		if (peer_is_linked(&mesh->peers[rank]))
			balance += mesh->peers[rank].balance;
	return balance;
}

void kvi_mesh_init(struct mesh *mesh, struct node_lock *lock)
{
	list_init(&mesh->hang_ups);
	mesh->dialer = (struct dialer){.lock = lock,
				       .control = mesh->control,
				       .group = mesh->group,
				       .devices = mesh->devices,
				       .pairing = mesh->pairing,
				       .ended = end_dial};
	kvi_dialer_init(&mesh->dialer);
}

int kvi_mesh_start(struct mesh *mesh)
{
	mesh->peers = calloc(mesh->control->assign.max_workers, sizeof(*mesh->peers));
	if (!mesh->peers)
		return kvi_fail_memory("the links to other workers");
	for (unsigned rank = 0; rank < peer_count(mesh); rank++) {
		mesh->peers[rank] = (struct peer){.mesh = mesh, .rank = rank, .incarnation = 1};
		list_init(&mesh->peers[rank].hang_up_node);
	}
	mesh->peers[own_rank(mesh)].identity = mesh->control->identity;
	return 0;
}

void kvi_mesh_stop(struct mesh *mesh)
{
	mesh->is_stopped = true;
	kvi_dialer_stop(&mesh->dialer);
	stop_listening(mesh);
	for (unsigned rank = 0; rank < peer_count(mesh); rank++) {
		close_link(&mesh->peers[rank]);
		set_state(&mesh->peers[rank], PEER_GONE);
	}
}

void kvi_mesh_destroy(struct mesh *mesh)
{
	kvi_dialer_destroy(&mesh->dialer);
	for (unsigned rank = 0; rank < peer_count(mesh); rank++)
		outcome_clear(&mesh->peers[rank].why_unreachable);
	free(mesh->peers);
}
