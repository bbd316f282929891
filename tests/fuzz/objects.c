/*
 * A lane's side of the protocol for objects, with stand-ins for its links and its engine. The input
 * gives two workers' requests, and chooses when transfers end, memory comes and workers are lost.
 * It also has pages of lists, as a worker would get them.
 */
#include "server/objects.h"
#include "fuzz.h"
#include "link/driver.h"
#include "worker/object_list.h"

enum { WORKERS = 2, RECENT = 4, MOST_TASKS = 256, MAX_FRAME = 1024, INLINE_MAX = 512 };
enum event { REQUEST, RAW_REQUEST = 8, END_TASK, SUPPLY, CREDIT, LOSE, TIMERS, PAGE, EVENT_COUNT };

static struct {
	struct budget budget;
	struct control_client control;
	struct lane_objects objects;
	struct peers peers;
	struct peer workers[WORKERS];
	struct link links[WORKERS];
	uint64_t leases[RECENT], lease_count, passes;
	struct task *tasks[MOST_TASKS];
	size_t task_count;
} rig;

/* ---- Stand-ins ------------------------------------------------------------------------------ */

static void check_page(struct bytes page, const char *prefix, const char *after, bool has_more,
		       bool is_sound)
{
	struct kvl_object_entry entries[3];
	struct listing *listing = kvi_listing_new(prefix, after, entries, ARRAY_SIZE(entries));
	bool is_refused = fails(kvi_listing_add_page(listing, page.data, page.size, has_more));

	require(!is_refused || !is_sound);
	if (!is_refused)
		kvi_listing_end_round(listing);
	for (size_t i = 0; i < kvi_listing_count(listing); i++)
		require(is_clean_text(entries[i].name, sizeof(entries[i].name)) &&
			strcmp(entries[i].name, i ? entries[i - 1].name : after) > 0);
	kvi_listing_free(listing);
}

bool kvi_link_send(struct link *link, const void *head, size_t head_bytes, const void *payload,
		   size_t bytes)
{
	const struct object_call *call = container_of(head, struct object_call, reply);
	char record[MAX_FRAME];

	require(link && head_bytes + bytes <= link_max_record(link));
	if (link->starved)
		return false;
	if (bytes)
		memcpy(record, payload, bytes);
	require(!call->reply.status || !call->reply.flags);
	if (call->request.step == OBJECT_LIST && call->request.bytes && !call->reply.status)
		check_page((struct bytes){record, bytes}, call->name, call->after,
			   call->reply.flags, true);
	if (call->reply.lease)
		rig.leases[rig.lease_count++ % RECENT] = call->reply.lease;
	return true;
}

void kvi_link_fail(struct link *link, int status, const char *format, ...)
{
	(void)format;
	link->failure.status = status;
}

char *kvi_link_map_afresh(struct link *link, struct remote_buffer remote, uint64_t offset,
			  size_t bytes)
{
	(void)link, (void)remote, (void)offset, (void)bytes;
	return NULL;
}

bool kvi_link_expose(struct link *link, const struct region *region, const void *buffer, bool write,
		     struct remote_buffer *remote)
{
	(void)link;
	require(!write && (size_t)((const char *)buffer - region->base) < region->size);
	*remote = (struct remote_buffer){(uintptr_t)buffer, 1};
	return true;
}

/* ASan can't see the ends of a block. */
static void check_task(const struct task *task)
{
	const struct blob *blob = container_of(task, struct object_call, task.task)->blob;

	require(task->bytes && blob->block.pins &&
		range_fits((size_t)(task->sink.memory - blob->block.start), task->bytes,
			   blob->bytes));
}

bool kvi_engine_start(struct engine *engine, struct task *task)
{
	(void)engine;
	require(rig.task_count < MOST_TASKS);
	check_task(task);
	rig.tasks[rig.task_count++] = task;
	return false;
}

void kvi_peer_end_request(struct peer *peer)
{
	require(peer->requests--);
}

void kvi_control_post(struct control_client *control, const struct control_message *message)
{
	(void)control;
	require(message->type == CONTROL_ORPHAN && message->stripes_id);
}

/* ---- Events --------------------------------------------------------------------------------- */

static void lose(struct peer *peer)
{
	peer->endpoint = (struct endpoint){.lost = true};
	kvi_lane_objects_forget(&rig.objects, peer->rank);
}

/* Worker 0's link has a device. */
static void connect_worker(unsigned rank)
{
	rig.links[rank] = (struct link){
		.max_frame = MAX_FRAME, .inline_max = INLINE_MAX, .mr_index = rank ? -1 : 0};
	rig.workers[rank] =
		(struct peer){.endpoint.link = &rig.links[rank], .peers = &rig.peers, .rank = rank};
}

static void receive(struct peer *peer, const void *data, size_t size)
{
	struct record record;

	if (peer->endpoint.lost && !peer->requests)
		connect_worker(peer->rank);
	if (peer->endpoint.lost || rig.task_count == MOST_TASKS ||
	    fails(kvi_record_decode(data, size, &record)) || record.type != RECORD_OBJECT_REQUEST)
		return;
	if (fails(kvi_lane_objects_receive(&rig.objects, peer, &record)) ||
	    peer->endpoint.link->failure.status)
		lose(peer);
}

/* Small numbers, or those around a power of two. */
static uint64_t take_number(struct bytes *input)
{
	uint8_t byte = take_byte(input);

	return byte < 64 ? byte : (UINT64_C(1) << byte % 64) + byte / 64 - 2;
}

/* A short form, most of whose values are worth trying. */
static void take_request(struct bytes *input, struct peer *peer)
{
	static char record[sizeof(struct object_request) + 1 + INLINE_MAX];
	struct object_request request = {RECORD_OBJECT_REQUEST, .step = take_byte(input) % 16};
	uint8_t choice = take_byte(input);
	bool moves = step_has_source(request.step) || step_has_destination(request.step);

	request.flags = take_byte(input) % 32;
	request.name_bytes = step_has_name(request.step);
	request.handle = choice & 4 ? choice % 4 : rig.leases[choice % RECENT];
	request.offset = take_number(input);
	request.bytes = take_number(input);
	request.stripe_bytes = request.step == OBJECT_PUT ? request.bytes : take_number(input);
	request.timeout_ms = choice / 8 % 3 - 1;
	if (moves && request.bytes)
		request.access = request.bytes <= INLINE_MAX ? ACCESS_INLINE : ACCESS_DIRECT;
	*(char *)mempcpy(record, &request, sizeof(request)) = (char)('a' + choice / 32);
	receive(peer, record,
		sizeof(request) + request.name_bytes +
			(step_has_source(request.step) && request.access == ACCESS_INLINE
				 ? request.bytes
				 : 0));
}

/* A read comes back twice if its writes have yet to be acknowledged. */
static void end_task(uint8_t choice)
{
	size_t index = choice / 2 % rig.task_count;
	struct lane_task *task = container_of(rig.tasks[index], struct lane_task, task);
	bool awaits_acks = choice % 2 && !task->answered && task->task.participants->dst.reach;

	check_task(&task->task);
	task->task.state = awaits_acks ? TASK_AWAITS_ACKS : TASK_DONE;
	if (!awaits_acks)
		rig.tasks[index] = rig.tasks[--rig.task_count];
	kvi_lane_objects_end_task(&rig.objects, task);
}

static void supply(bool registers)
{
	struct space *space = &rig.objects.store.space;
	const struct object_call *call =
		rig.task_count < MOST_TASKS / 4 ? kvi_lane_objects_feed(&rig.objects) : NULL;
	struct space_zone *zone;

	if (!call)
		return;
	if (!fails(kvi_space_map_zone(&rig.budget, space->size, call->request.stripe_bytes,
				      &zone))) {
		zone->region.mrs[0].mr = registers ? zone : NULL;
		kvi_space_add_zone(space, zone);
	} else if (!kvi_space_retire_spares(space) && !kvi_space_compact(space, ++rig.passes)) {
		kvi_lane_objects_refuse_starved(&rig.objects);
	}
}

static void take_event(struct bytes *input)
{
	uint8_t byte = take_byte(input), choice = byte / EVENT_COUNT;
	enum event event = byte % EVENT_COUNT;
	struct peer *peer = &rig.workers[choice % WORKERS];
	struct bytes raw =
		take_bytes(input, event == RAW_REQUEST || event == PAGE ? take_byte(input) : 0);

	if (event < RAW_REQUEST) {
		take_request(input, peer);
	} else if (event == RAW_REQUEST) {
		receive(peer, raw.data, raw.size);
	} else if (event == END_TASK && rig.task_count) {
		end_task(choice);
	} else if (event == SUPPLY) {
		supply(choice % 4);
	} else if (event == CREDIT && !peer->endpoint.lost) {
		peer->endpoint.link->starved ^= true;
		kvi_object_peer_send_replies(&rig.objects.peers, peer->rank);
	} else if (event == LOSE) {
		lose(peer);
	} else if (event == TIMERS) {
		kvi_lane_objects_run_timers(&rig.objects, NEVER / 2 + ++rig.passes * SECOND);
	} else if (event == PAGE) {
		check_page(raw, choice & 1 ? "a" : "", choice & 2 ? "ab" : "", choice & 4, false);
	}
	for (unsigned rank = 0; rank < WORKERS; rank++)
		if (rig.links[rank].failure.status)
			lose(&rig.workers[rank]);
}

/* With its workers gone, a lane holds only what has a name, or a home elsewhere. */
static void check_nothing_is_left(void)
{
	struct object_store *store = &rig.objects.store;

	for (unsigned rank = 0; rank < WORKERS; rank++)
		lose(&rig.workers[rank]);
	while (rig.task_count)
		end_task(0);
	require(!rig.objects.peers.calls.used && !rig.objects.peers.leases.used);
	require(!rig.workers[0].requests && !rig.workers[1].requests);
	while (store->stripes.root)
		kvi_object_drop_stripe(store, store->stripes.root->key);
	for (struct catalog_entry *entry; (entry = kvi_catalog_next(&store->catalog, "", ""));) {
		require(entry->newest->holders == 1 && !entry->newest->block.pins);
		kvi_blob_let_go(store, kvi_object_delete(store, entry->name, entry->hash));
	}
	require(!store->held_bytes && !store->newest_bytes && !store->space.used);
	kvi_lane_objects_close(&rig.objects);
	list_drain(struct space_zone, zone, &store->space.retired, node)
		kvi_space_unmap_zone(zone);
	require(!rig.budget.held);
}

void fuzz_one(struct bytes input)
{
	memset(&rig, 0, sizeof(rig));
	rig.control.assign.max_workers = WORKERS;
	rig.peers = (struct peers){.control = &rig.control, .started = true};
	kvi_budget_init(&rig.budget, (struct memory_limit){MiB, "its limit", MEMORY_RESIDENT}, 0);
	require(!kvi_lane_objects_open(&rig.objects, &rig.control, NULL, &rig.budget, 0));
	for (unsigned rank = 0; rank < WORKERS; rank++)
		connect_worker(rank);
	while (input.size)
		take_event(&input);
	check_nothing_is_left();
}

void fuzz_write_seeds(void)
{
	enum { BULK = 128 + 12, TWICE_BULK, FEED = SUPPLY + EVENT_COUNT };
	/* The event, the step, the lease or name, flags, offset, bytes and the stripe's bytes. */
	/* clang-format off */
	static const uint8_t whole[] = {
		REQUEST, OBJECT_PUT, 0, 0, 0, BULK, FEED, FEED, END_TASK,
		REQUEST, OBJECT_GET, 0, OBJECT_CAN_FETCH, 0, BULK, 0,
		REQUEST, OBJECT_AWAIT, 0, 0, 0, 0, 0,
		REQUEST, OBJECT_PUT, 0, 0, 0, 8,
		REQUEST, OBJECT_RELEASE, 0, OBJECT_ONE_WAY, 0, 0, 0,
		REQUEST, OBJECT_LIST, 0, 0, 0, 9, 0,
	}, striped[] = {
		REQUEST, OBJECT_BEGIN, 0, 0, 0, TWICE_BULK, BULK, FEED, FEED,
		REQUEST, OBJECT_WRITE, 0, OBJECT_AT_HOME, 0, BULK, BULK, END_TASK,
		REQUEST, OBJECT_WRITE, 5, 0, 0, 8, 8,
		REQUEST, OBJECT_COMMIT, 0, 0, 0, 0, 0,
		REQUEST, OBJECT_OPEN, 0, 0, 0, 0, 0,
		REQUEST, OBJECT_DELETE, 0, 0, 0, 0, 0,
		REQUEST, OBJECT_READ, 1, OBJECT_AT_HOME, 0, BULK, 0,
		REQUEST, OBJECT_RELEASE, 1, 0, 0, 0, 0,
		REQUEST, OBJECT_DROP, 5, 0, 0, 0, 0,
	};
	/* clang-format on */
	const struct object_request usage = {RECORD_OBJECT_REQUEST, .step = OBJECT_USAGE};
	const char page[] = {PAGE, sizeof(struct object_entry) + 1, [18] = 1, 'a'};
	char raw[2 + sizeof(usage)] = {RAW_REQUEST, sizeof(usage)};

	memcpy(raw + 2, &usage, sizeof(usage));
	add_seed(whole, sizeof(whole));
	add_seed(striped, sizeof(striped));
	add_seed(raw, sizeof(raw));
	add_seed(page, sizeof(page));
}
