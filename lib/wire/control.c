#include "wire/control.h"

#include "base/clock.h"
#include "base/error.h"

#define BODY offsetof(struct control_message, assign)
#define LONGEST_TIMEOUT (((uint64_t)INT_MAX + 1) * SECOND)

static const uint16_t body_bytes[CONTROL_TYPE_COUNT] = {
	[CONTROL_ASSIGN] = sizeof(struct control_assign),
	[CONTROL_PEER] = sizeof(struct control_peer),
	[CONTROL_LANE] = sizeof(struct control_lane),
	[CONTROL_GO] = sizeof(struct control_go),
	[CONTROL_DECLARE] = sizeof(struct spec),
	[CONTROL_CREATE] = sizeof(struct control_create),
	[CONTROL_CREATED] = sizeof(struct control_created),
	[CONTROL_PLACED] = sizeof(struct control_placed),
	[CONTROL_UNDECLARE] = sizeof(struct control_item),
	[CONTROL_DROP] = sizeof(struct control_item),
	[CONTROL_DROP_KEY] = KEY_NAME_MAX + 1,
	[CONTROL_REVOKE] = sizeof(struct control_revoke),
	[CONTROL_LEASE] = sizeof(struct control_item),
	[CONTROL_STUCK] = sizeof(struct control_stuck),
	[CONTROL_PROBE] = sizeof(struct control_probe),
	[CONTROL_FINDINGS] = sizeof(struct control_findings),
	[CONTROL_ECHO] = sizeof(struct control_item),
	[CONTROL_STORE] = sizeof(struct control_item),
	[CONTROL_STALL] = sizeof(struct control_stall),
	[CONTROL_SUSPECT] = sizeof(struct control_suspect),
	[CONTROL_LEAVE] = sizeof(struct control_item),
	[CONTROL_BARRIER] = sizeof(struct control_barrier),
	[CONTROL_RELAY] = offsetof(struct control_relay, data),
	[CONTROL_INCARNATION] = sizeof(struct control_item),
	[CONTROL_CONTACT] = sizeof(struct control_contact),
	[CONTROL_RANK] = sizeof(struct control_rank),
	[CONTROL_ORPHAN] = sizeof(uint64_t),
	[CONTROL_JOB] = sizeof(struct control_job),
	[CONTROL_NODE] = sizeof(struct control_node),
	[CONTROL_QUERY] = sizeof(struct control_item),
	[CONTROL_REPORT_LINK] = REPORT_BYTES(link),
	[CONTROL_REPORT_WAIT] = REPORT_BYTES(wait),
	[CONTROL_REPORT_END] = REPORT_BYTES(objects),
};

size_t kvi_control_encode(const struct control_message *message, char *out)
{
	bool relay = message->type == CONTROL_RELAY; /* has its data in the text's place */
	size_t body = body_bytes[message->type];
	size_t text =
		relay ? message->relay.bytes : strnlen(message->text, sizeof(message->text) - 1);
	struct control_header header = {message->type, (uint32_t)(body + text), message->status};

	memcpy(out, &header, sizeof(header));
	memcpy(out + sizeof(header), (const char *)message + BODY, body);
	memcpy(out + sizeof(header) + body, relay ? message->relay.data : message->text, text);
	return sizeof(header) + header.bytes;
}

static bool is_node_role(uint32_t role)
{
	return role == KVL_ROLE_WORKER || role == KVL_ROLE_SERVER;
}

static bool is_role(uint32_t role)
{
	return is_node_role(role) || role == KVL_ROLE_SCHEDULER;
}

static bool stripe_valid(const struct control_create *create)
{
	const struct span stripe = create->stripe;

	if (spec_is_table(&create->spec))
		return stripe.offset < stripe.bytes && stripe.bytes <= MAX_STRIPES &&
		       range_fits(create->hashes.offset, create->hashes.bytes, ROW_HASHES);
	return spec_has_range(&create->spec, stripe);
}

static bool assign_valid(struct control_assign *assign)
{
	kvi_text_sanitize(assign->scheduler, sizeof(assign->scheduler));
	return assign->servers >= 1 && assign->servers <= MAX_WORKERS &&
	       assign->max_workers <= MAX_WORKERS &&
	       assign->worker < (int32_t)assign->max_workers && assign->worker >= -1 &&
	       assign->server >= -1 && assign->server < (int32_t)assign->servers &&
	       (assign->server < 0 || assign->alike_before < assign->servers_alike) &&
	       assign->servers_alike <= assign->servers_on_host &&
	       assign->servers_on_host <= assign->servers && assign->heartbeat <= LONGEST_TIMEOUT &&
	       assign->peer_timeout <= LONGEST_TIMEOUT;
}

static bool report_valid(uint32_t type, struct report *report)
{
	if (!is_role(report->from.role) || report->from.rank >= MAX_WORKERS ||
	    report->from.lane >= MAX_LANES)
		return false;
	if (type == CONTROL_REPORT_LINK)
		return report->link.rank < MAX_WORKERS && report->link.lane < MAX_LANES &&
		       report->link.transport && report->link.transport < TRANSPORT_COUNT;
	if (type == CONTROL_REPORT_WAIT)
		kvi_text_sanitize(report->wait.key, sizeof(report->wait.key));
	return type == CONTROL_REPORT_END || report->wait.kind < WAIT_KIND_COUNT;
}

/* What can be checked without knowing the job; the receiver checks ranks and ids. */
static bool body_valid(struct control_message *message)
{
	switch (message->type) {
	case CONTROL_ASSIGN:
		kvi_text_sanitize(message->assign.outward, sizeof(message->assign.outward));
		return assign_valid(&message->assign);
	case CONTROL_PEER:
		kvi_text_sanitize(message->peer.identity.host, HOST_NAME_TEXT);
		return is_node_role(message->peer.role);
	case CONTROL_LANE:
		kvi_text_sanitize(message->lane.host, sizeof(message->lane.host));
		return message->lane.index < message->lane.count &&
		       message->lane.count <= MAX_LANES && message->lane.port <= UINT16_MAX;
	case CONTROL_DECLARE:
		return kvi_spec_check(&message->declare) == 0;
	case CONTROL_CREATE:
		return message->create.key < MAX_KEYS &&
		       kvi_spec_check(&message->create.spec) == 0 && stripe_valid(&message->create);
	case CONTROL_BARRIER:
		return roles_valid(message->barrier.roles) &&
		       message->barrier.purpose <= BARRIER_ADMIT;
	case CONTROL_DROP_KEY:
		return kvi_text_is_name(message->name, sizeof(message->name));
	case CONTROL_REVOKE:
		return message->revoke.key < MAX_KEYS && message->revoke.dropper < MAX_WORKERS;
	case CONTROL_CONTACT:
		kvi_text_sanitize(message->contact.identity.host, HOST_NAME_TEXT);
		kvi_text_sanitize(message->contact.address.host, HOST_MAX);
		return message->contact.step <= CONTACT_LEAVING &&
		       message->contact.address.port <= UINT16_MAX;
	case CONTROL_RANK:
		return message->rank.step <= RANK_CLEAR;
	case CONTROL_RELAY:
		return is_role(message->relay.from_role) && is_role(message->relay.to_role) &&
		       message->relay.system <= 1;
	case CONTROL_PLACED:
		return message->status ||
		       (message->placed.key < MAX_KEYS && message->placed.stripe_count >= 1 &&
			message->placed.stripe_count <= MAX_STRIPES);
	case CONTROL_SUSPECT:
		return is_node_role(message->suspect.role);
	case CONTROL_JOB:
		kvi_text_sanitize(message->job.host, sizeof(message->job.host));
		return message->job.workers <= MAX_WORKERS && message->job.servers <= MAX_WORKERS;
	case CONTROL_NODE:
		kvi_text_sanitize(message->node.identity.host, HOST_NAME_TEXT);
		return is_role(message->node.role);
	case CONTROL_REPORT_LINK:
	case CONTROL_REPORT_WAIT:
	case CONTROL_REPORT_END:
		return report_valid(message->type, &message->report);
	case CONTROL_FAIL:
		return message->status;
	default:
		return true;
	}
}

int kvi_control_decode(const char *data, size_t bytes, struct control_message *message)
{
	struct control_header header;

	if (bytes < sizeof(header))
		return 0;
	memcpy(&header, data, sizeof(header));
	if (!header.type || header.type >= CONTROL_TYPE_COUNT ||
	    header.bytes < body_bytes[header.type] ||
	    header.bytes - body_bytes[header.type] >
		    (header.type == CONTROL_RELAY ? RELAY_BYTES : REASON_MAX - 1))
		return kvi_fail(-EPROTO, "a message has type %u and %u bytes", header.type,
				header.bytes);
	if (bytes - sizeof(header) < header.bytes)
		return 0;

	size_t body = body_bytes[header.type];

	memset(message, 0, sizeof(*message));
	message->type = header.type;
	message->status = header.status ? wire_status(header.status) : 0;
	memcpy((char *)message + BODY, data + sizeof(header), body);
	memcpy(header.type == CONTROL_RELAY ? message->relay.data : message->text,
	       data + sizeof(header) + body, header.bytes - body);
	if (header.type == CONTROL_RELAY)
		message->relay.bytes = header.bytes - (uint32_t)body;
	kvi_text_sanitize(message->text, sizeof(message->text));
	if (!body_valid(message))
		return kvi_fail(-EPROTO, "a message of type %u has impossible fields", header.type);
	return (int)(sizeof(header) + header.bytes);
}

int kvi_control_check_join(struct control_join *join)
{
	kvi_text_sanitize(join->identity.host, sizeof(join->identity.host));
	if (!(join->role == KVL_ROLE_SCHEDULER ? join->hosts_scheduler
					       : is_node_role(join->role)) ||
	    join->also_server > (join->role == KVL_ROLE_WORKER) || join->rank < -1 ||
	    join->rank_wish < -1 || join->peer_timeout > LONGEST_TIMEOUT)
		return kvi_fail(-EPROTO, "its request to join has impossible fields");
	return 0;
}
