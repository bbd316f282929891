/* A key has at most one stripe on a lane, so its id is all that a request needs to name one. */
#include <sodium.h>

#include "base/array.h"
#include "cluster/job.h"

struct placed_stripe {
	uint32_t lane;
	uint64_t bytes; /* a table's count for next to nothing */
};

struct key_entry {
	struct key_entry *next; /* in its bucket */
	struct spec spec;
	uint32_t id;
	int declarer;     /* the first */
	uint64_t holders; /* declarations not yet undone */
	uint32_t round;   /* for a worker that undeclares and declares again */

	unsigned uncreated;  /* stripes */
	struct list waiters; /* clients */
	struct failure *refusal;

	struct list leaving_node;
	struct rank_set *users; /* once it is dropped: workers that have yet to let go of it */
	unsigned user_count;

	unsigned stripe_count;
	struct placed_stripe stripes[];
};

static struct key_entry **bucket_of(const struct directory *directory, const char *name)
{
	uint64_t hash;

	crypto_shorthash((uint8_t *)&hash, (const uint8_t *)name, strlen(name),
			 directory->hash_key);
	return &directory->buckets[hash % directory->bucket_count];
}

/* The link that points to the name's entry, or else the NULL at the end of its bucket. */
static struct key_entry **find(const struct directory *directory, const char *name)
{
	struct key_entry **link = bucket_of(directory, name);

	while (*link && strcmp((*link)->spec.name, name) != 0)
		link = &(*link)->next;
	return link;
}

static bool make_room(struct directory *directory)
{
	size_t count = max_u64(2 * directory->bucket_count, 64);

	if (!array_reserve(directory->by_id, directory->id_capacity, directory->key_count + 1))
		return false;
	if (directory->key_count < directory->bucket_count)
		return true;

	struct key_entry **buckets = calloc(count, sizeof(struct key_entry *));

	if (!buckets)
		return false;
	free(directory->buckets);
	directory->buckets = buckets;
	directory->bucket_count = count;
	for (size_t id = 0; id < directory->id_capacity; id++) {
		struct key_entry *entry = directory->by_id[id];

		if (entry && list_empty(&entry->leaving_node)) {
			struct key_entry **bucket = bucket_of(directory, entry->spec.name);

			entry->next = *bucket;
			*bucket = entry;
		}
	}
	return true;
}

static void create_stripes(struct scheduler *job, struct key_entry *entry)
{
	const struct spec *spec = &entry->spec;
	struct control_message message = {.type = CONTROL_CREATE,
					  .create = {.key = entry->id, .spec = *spec}};
	struct control_create *create = &message.create;
	uint32_t lanes[MAX_STRIPES], weights[MAX_STRIPES];
	struct span spans[MAX_STRIPES];

	kvi_shares_choose(job->lanes, job->lane_count, spec, lanes, weights);
	kvi_stripes_cut(spec, weights, entry->stripe_count, spans);
	for (unsigned i = 0; i < entry->stripe_count; i++) {
		struct lane_entry *lane = &job->lanes[lanes[i]];

		create->lane = lane->index;
		create->stripe = spans[i];
		if (spec_is_table(spec)) {
			create->stripe = (struct span){i, entry->stripe_count};
			create->hashes = spans[i];
		}
		entry->stripes[i] = (struct placed_stripe){lanes[i], create->stripe.bytes};
		lane->load += create->stripe.bytes;
		kvi_client_send(job, lane->server, &message);
	}
}

static struct key_entry *add_entry(struct scheduler *job, const struct spec *spec)
{
	struct directory *directory = &job->directory;
	unsigned count = kvi_shares_count_stripes(spec, job->lane_count);
	struct key_entry *entry = calloc(1, sizeof(*entry) + count * sizeof(entry->stripes[0]));

	if (!entry)
		return NULL;
	entry->spec = *spec;
	entry->stripe_count = entry->uncreated = count;
	list_init(&entry->waiters);
	list_init(&entry->leaving_node);
	directory->creating++;
	while (directory->by_id[directory->lowest_free_id])
		directory->lowest_free_id++;
	entry->id = directory->lowest_free_id;
	directory->by_id[entry->id] = *find(directory, spec->name) = entry;
	directory->key_count++;
	create_stripes(job, entry);
	return entry;
}

static void free_entry(struct key_entry *entry)
{
	if (!entry)
		return;
	free(entry->users);
	free(entry->refusal);
	free(entry);
}

/* With this thread's error, if the status is one. */
static void answer_drop(struct scheduler *job, struct client *client, const char *name, int status)
{
	struct control_message answer = {.type = CONTROL_DROP_KEY, .status = status};

	kvi_text_copy(answer.name, sizeof(answer.name), name);
	kvi_text_copy(answer.text, sizeof(answer.text), status ? kvl_error() : "");
	kvi_client_send(job, client, &answer);
}

static void remove_entry(struct scheduler *job, struct key_entry *entry)
{
	struct directory *directory = &job->directory;
	const struct control_message drop = {.type = CONTROL_DROP, .item.id = entry->id};

	for (unsigned i = 0; i < entry->stripe_count; i++) {
		struct lane_entry *lane = &job->lanes[entry->stripes[i].lane];

		lane->load -= entry->stripes[i].bytes;
		if (!entry->refusal)
			lane->held -= entry->stripes[i].bytes;
		kvi_client_send(job, lane->server, &drop);
	}
	list_drain(struct client, dropper, &entry->waiters, declare_node)
		answer_drop(job, dropper, entry->spec.name, 0);
	list_remove(&entry->leaving_node);
	directory->by_id[entry->id] = NULL;
	directory->lowest_free_id = min_u64(directory->lowest_free_id, entry->id);
	directory->key_count--;
	free_entry(entry);
}

static void take_name(struct directory *directory, struct key_entry *entry)
{
	*find(directory, entry->spec.name) = entry->next;
	list_append(&directory->leaving, &entry->leaving_node);
}

/* A checkpoint needs the same keys on every server from its first step to its last. */
static void remove_if_unused(struct scheduler *job, struct key_entry *entry)
{
	if (!entry->user_count && !job->frozen)
		remove_entry(job, entry);
}

static void refuse(struct scheduler *job, struct client *client, int status, const char *reason)
{
	struct control_message answer = {.type = CONTROL_PLACED, .status = status};

	kvi_text_copy(answer.text, sizeof(answer.text), reason);
	kvi_client_send(job, client, &answer);
}

static void grant(struct scheduler *job, struct client *client, struct key_entry *entry)
{
	struct control_message answer = {
		.type = CONTROL_PLACED,
		.placed = {entry->id, entry->round, .stripe_count = entry->stripe_count},
	};

	for (unsigned i = 0; i < entry->stripe_count; i++) {
		answer.placed.lanes[i] = entry->stripes[i].lane;
		answer.placed.weights[i] = job->lanes[entry->stripes[i].lane].weight;
	}
	entry->holders++;
	kvi_client_send(job, client, &answer);
}

static int find_or_add(struct scheduler *job, const struct client *client, const struct spec *spec,
		       struct key_entry **found)
{
	if (!make_room(&job->directory))
		return kvi_fail_memory("the scheduler's directory");
	*found = *find(&job->directory, spec->name);
	if (*found && !kvi_spec_equal(&(*found)->spec, spec))
		return kvi_fail(
			-EINVAL,
			"key \"%s\": worker %d declares it as %s, but worker %d declared it as %s",
			spec->name, client->worker, kvi_spec_text(spec).text, (*found)->declarer,
			kvi_spec_text(&(*found)->spec).text);
	if (*found &&
	    !(*found)->spec.shape[0]) /* so that later declarations must agree with this */
		memcpy((*found)->spec.shape, spec->shape, sizeof(spec->shape));
	if (*found)
		return 0;
	if (job->directory.key_count == MAX_KEYS)
		return kvi_fail(-ENOSPC, "key \"%s\": a job can have at most %d keys", spec->name,
				MAX_KEYS);
	*found = add_entry(job, spec);
	if (!*found)
		return kvi_fail_memory("the scheduler's directory");
	(*found)->declarer = client->worker;
	return 0;
}

static void declare(struct scheduler *job, struct client *client, const struct spec *spec)
{
	struct key_entry *entry;
	int status = find_or_add(job, client, spec, &entry);

	if (status)
		refuse(job, client, status, kvl_error());
	else if (entry->uncreated)
		list_append(&entry->waiters, &client->declare_node);
	else
		grant(job, client, entry);
}

static struct key_entry *entry_by_name(const struct directory *directory, const char *name)
{
	return directory->bucket_count ? *find(directory, name) : NULL;
}

/* A worker that was lost counts as a user until the lanes have dropped its requests. */
static void drop(struct scheduler *job, struct client *dropper, const char *name)
{
	struct key_entry *entry = entry_by_name(&job->directory, name);

	if (!entry || entry->uncreated) {
		answer_drop(job, dropper, name,
			    kvi_fail(-ENOENT, "there is no key \"%s\" to drop", name));
		return;
	}
	entry->users = calloc(1, sizeof(*entry->users));
	if (!entry->users) {
		answer_drop(job, dropper, name, kvi_fail_memory("the scheduler's directory"));
		return;
	}

	const struct control_message order = {.type = CONTROL_REVOKE,
					      .revoke = {entry->id, (uint32_t)dropper->worker}};

	take_name(&job->directory, entry);
	list_append(&entry->waiters, &dropper->declare_node);
	list_for_each(struct client, client, &job->clients, node) {
		if (client->worker >= 0 && (!client->left || client->answers_due)) {
			rank_set_add(entry->users, (unsigned)client->worker);
			entry->user_count++;
		}
		if (client_is_present(client) && (client->worker >= 0 || client->server >= 0))
			kvi_client_send(job, client, &order);
	}
}

bool kvi_directory_call(struct scheduler *job, struct client *client,
			const struct control_message *message)
{
	bool drops = message->type == CONTROL_DROP_KEY;

	if (!list_empty(&client->declare_node) || client->deferred)
		return false;
	if (job->frozen && (drops || !entry_by_name(&job->directory, message->declare.name))) {
		client->deferred = malloc(sizeof(*message));
		if (client->deferred)
			*client->deferred = *message;
		else
			kvi_job_blame(job, NULL, -ENOMEM, "the scheduler is out of memory");
	} else if (drops) {
		drop(job, client, message->name);
	} else {
		declare(job, client, &message->declare);
	}
	return true;
}

void kvi_directory_thaw(struct scheduler *job)
{
	list_for_each(struct key_entry, entry, &job->directory.leaving, leaving_node)
		remove_if_unused(job, entry);
	list_for_each(struct client, client, &job->clients, node) {
		struct control_message *message = client->deferred;

		client->deferred = NULL;
		if (message && !client->left)
			kvi_directory_call(job, client, message);
		free(message);
	}
}

static struct key_entry *entry_by_id(const struct directory *directory, uint32_t id)
{
	return id < directory->id_capacity ? directory->by_id[id] : NULL;
}

/* Each server has checked its own memory, but can't know what the others on its host hold. */
static int check_host(const struct scheduler *job, const struct key_entry *entry,
		      const struct identity *host, uint64_t memory)
{
	uint64_t bytes = 0;

	for (uint32_t id = 0; id < job->lane_count; id++)
		if (same_host(&job->lanes[id].server->join.identity, host))
			bytes += job->lanes[id].held;
	for (unsigned i = 0; i < entry->stripe_count; i++)
		if (same_host(&job->lanes[entry->stripes[i].lane].server->join.identity, host))
			bytes += entry->stripes[i].bytes;
	if (bytes <= memory)
		return 0;
	return kvi_fail(-ENOMEM,
			"the servers on its host would have %s of values, and its memory is %s; "
			"add servers on other hosts",
			kvi_bytes_text(bytes).text, kvi_bytes_text(memory).text);
}

bool kvi_directory_created(struct scheduler *job, const struct client *client,
			   const struct control_message *message)
{
	struct key_entry *entry = entry_by_id(&job->directory, message->created.key);

	if (!entry || !entry->uncreated)
		return false;

	int status = message->status ? kvi_fail(message->status, "%s", message->text)
				     : check_host(job, entry, &client->join.identity,
						  message->created.host_mib * MiB);

	if (status && !entry->refusal) {
		entry->refusal = calloc(1, sizeof(*entry->refusal));
		if (!entry->refusal) {
			kvi_job_blame(job, NULL, -ENOMEM, "the scheduler is out of memory");
			return true;
		}
		kvi_failure_set(entry->refusal, status, "key \"%s\": %s can't hold it: %s",
				entry->spec.name, kvi_client_name(client).text, kvl_error());
	}
	if (--entry->uncreated)
		return true;
	for (unsigned i = 0; !entry->refusal && i < entry->stripe_count; i++)
		job->lanes[entry->stripes[i].lane].held += entry->stripes[i].bytes;
	list_drain(struct client, waiter, &entry->waiters, declare_node) {
		if (entry->refusal)
			refuse(job, waiter, entry->refusal->status, entry->refusal->message);
		else
			grant(job, waiter, entry);
	}
	if (entry->refusal) { /* no checkpoint has begun: it waits for keys being made */
		take_name(&job->directory, entry);
		remove_entry(job, entry);
	}
	if (!--job->directory.creating && job->frozen)
		kvi_barriers_recount(job);
	return true;
}

bool kvi_directory_undeclare(struct scheduler *job, const struct client *client,
			     const struct control_item *item)
{
	struct key_entry *entry = entry_by_id(&job->directory, item->id);

	if (!entry || !entry->holders)
		return false;
	/* No round can start without this worker, so its count stays right until it is back. */
	if (client->standing == STANDING_MEMBER && (int32_t)(item->round - entry->round) > 0)
		entry->round = item->round;
	if (!--entry->holders && !entry->users) {
		take_name(&job->directory, entry);
		remove_if_unused(job, entry);
	}
	return true;
}

static bool let_go(struct scheduler *job, struct key_entry *entry, unsigned rank)
{
	if (!entry || !entry->users || !rank_set_has(entry->users, rank))
		return false;
	rank_set_remove(entry->users, rank);
	entry->user_count--;
	remove_if_unused(job, entry);
	return true;
}

bool kvi_directory_let_go(struct scheduler *job, const struct client *client, uint32_t key)
{
	return let_go(job, entry_by_id(&job->directory, key), (unsigned)client->worker);
}

void kvi_directory_forget(struct scheduler *job, const struct client *client)
{
	list_for_each(struct key_entry, entry, &job->directory.leaving, leaving_node)
		let_go(job, entry, (unsigned)client->worker);
}

void kvi_directory_restart_rounds(struct directory *directory)
{
	for (size_t id = 0; id < directory->id_capacity; id++)
		if (directory->by_id[id])
			directory->by_id[id]->round = 0;
}

void kvi_directory_destroy(struct directory *directory)
{
	for (size_t id = 0; id < directory->id_capacity; id++)
		free_entry(directory->by_id[id]);
	free(directory->by_id);
	free(directory->buckets);
}
