/*
 * kvl_save and kvl_restore. Each worker finishes its ops and starts no more, and all meet in a
 * barrier: that is the consistent cut. The lowest rank then directs the servers, and each later
 * barrier carries any worker's failure to all the others.
 */
#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "base/array.h"
#include "wire/message.h"
#include "worker/barrier.h"

enum { FIRST_PATIENCE_MS = 20 };

struct session {
	struct worker *worker;
	struct control_barrier barrier;
	bool leads;
	bool is_over; /* an observer gets only the result */
	bool any_busy, bars_declarations;
	const char *folder;
	const char *only; /* the one key to restore, or "" */
};

/* Every worker brings its status, with this thread's error, and all leave with the first. */
static int meet(struct session *session, int status)
{
	struct control_client *control = session->worker->control;
	struct control_message message = {
		.type = CONTROL_BARRIER, .status = status, .barrier = session->barrier};

	if (status)
		kvi_text_copy(message.text, sizeof(message.text), kvl_error());
	status = kvi_worker_meet(session->worker, &message,
				 session->barrier.purpose == BARRIER_SAVE ? "in kvl_save"
									  : "in kvl_restore");
	session->is_over = message.barrier.flags & BARRIER_LAST;
	session->any_busy = message.barrier.flags & BARRIER_BUSY;
	session->leads = !status && message.barrier.leader == control->assign.worker;
	return status;
}

static int meet_last(struct session *session, int status)
{
	session->barrier.flags = BARRIER_LAST;
	return meet(session, status);
}

/* The servers' working directories may be anywhere. */
static int make_absolute(const char *folder, char path[PATH_BYTES])
{
	char here[PATH_BYTES] = "";

	if (*folder != '/' && !getcwd(here, sizeof(here)))
		return kvi_fail_errno("can't tell where folder \"%s\" is", folder);
	if (!*folder ||
	    snprintf(path, PATH_BYTES, "%s%s%s", here, *here ? "/" : "", folder) >= PATH_BYTES - 64)
		return kvi_fail(-EINVAL, "a checkpoint's folder needs a path of 1 to %d bytes",
				PATH_BYTES - 65);
	return 0;
}

static uint64_t digest_of(const char *text)
{
	uint8_t digest[crypto_generichash_BYTES_MIN];
	uint64_t word;

	crypto_generichash(digest, sizeof(digest), (const uint8_t *)text, strlen(text), NULL, 0);
	memcpy(&word, digest, sizeof(word));
	return word;
}

void kvi_folder_resolve(const char *name, struct checkpoint_folder *folder)
{
	int status = make_absolute(name, folder->path);

	folder->failure.status = 0;
	kvi_failure_set(&folder->failure, status, "%s", kvl_error());
	folder->digest = digest_of(name);
}

static bool has_no_op_under_way(const void *worker)
{
	list_for_each(struct op, op, &((const struct worker *)worker)->dispatcher.pending, age_node)
		if (op->passes_pause && op->args.key->active)
			return false;
	return true;
}

static void open_to_handlers(struct worker *worker)
{
	worker_lock(worker);
	kvi_worker_thaw(worker);
	worker_unlock(worker);
	kvi_messenger_resume(worker->messenger);
}

/* True if the handler's ops end in time. Unless `go_on`, it can start no more. */
static bool await_handler_ops(struct worker *worker, bool go_on, int timeout_ms)
{
	worker_lock(worker);
	worker->dispatcher.frozen = !go_on;

	bool ended = kvi_worker_await(worker, has_no_op_under_way, worker, timeout_ms);

	worker_leave(worker);
	return ended;
}

/* Stops all that went on while the workers gathered. False if something hasn't ended in time. */
static bool settle(struct session *session, int patience_ms)
{
	struct worker *worker = session->worker;
	uint64_t patience = (uint64_t)patience_ms * MILLISECOND;
	/* These need the message thread, which a handler would keep while its op is held back. */
	bool needs_thread = session->leads || session->barrier.purpose == BARRIER_RESTORE ||
			    worker->control->assign.server >= 0;

	session->bars_declarations =
		(!needs_thread || kvi_messenger_pause(worker->messenger, patience)) &&
		await_handler_ops(worker, false, patience_ms) &&
		kvi_mutex_lock_within(&worker->declare_lock, patience);
	return session->bars_declarations;
}

static void allow_declarations(struct session *session)
{
	if (session->bars_declarations)
		pthread_mutex_unlock(&session->worker->declare_lock);
	session->bars_declarations = false;
}

static int meet_busy(struct session *session, bool is_busy)
{
	session->barrier.flags = is_busy ? BARRIER_BUSY : 0;

	int status = meet(session, 0);

	session->barrier.flags = 0;
	return status;
}

/*
 * Returns the patience for the next try. An op may have taken `wasted_ms` only because another
 * worker had stopped, so what counts for it is how long it takes now.
 */
static int let_handler_go_on(struct worker *worker, int wasted_ms)
{
	uint64_t start = clock_now();

	worker_lock(worker);

	bool was_slow_itself = has_no_op_under_way(worker);

	worker_unlock(worker);
	open_to_handlers(worker);
	await_handler_ops(worker, true, -1);

	uint64_t needed_ms =
		was_slow_itself ? (uint64_t)wasted_ms : (clock_now() - start) / MILLISECOND;

	return (int)min_u64(FIRST_PATIENCE_MS + 2 * needed_ms, INT_MAX);
}

/*
 * A handler may wait for an op or a declaration, and another worker for that handler. So those go
 * on while the workers gather, and all meet again once they have ended. One that doesn't end may
 * need another worker's handler, or the scheduler: then all let them go on, and try again.
 */
static int gather(struct session *session, const struct checkpoint_folder *folder)
{
	struct worker *worker = session->worker;

	worker_lock(worker);
	kvi_worker_drain(worker);
	worker_leave(worker);

	int status = meet(session, kvi_failure_raise(&folder->failure));

	for (int patience_ms = FIRST_PATIENCE_MS; !status && !session->is_over;) {
		bool is_settled = settle(session, patience_ms);

		status = meet_busy(session, !is_settled);
		if (status || !session->any_busy)
			break;
		allow_declarations(session);
		patience_ms = let_handler_go_on(worker, is_settled ? 0 : patience_ms);
		status = meet_busy(session, true);
	}
	return status;
}

/* Call end whatever this returns. */
static int begin(struct session *session, struct worker *worker, enum barrier_purpose purpose,
		 const struct checkpoint_folder *folder, const char *only)
{
	uint64_t terms = folder->digest + 2 * digest_of(only);

	*session = (struct session){
		.worker = worker,
		.barrier = {.roles = KVL_WORKERS, .purpose = purpose, .terms = terms},
		.folder = folder->path,
		.only = only};
	return gather(session, folder);
}

static int end(struct session *session, int status)
{
	struct worker *worker = session->worker;

	worker_lock(worker);
	worker->dispatcher.checkpoints_ended++;
	kvi_worker_thaw(worker);
	worker_unlock(worker);
	allow_declarations(session);
	kvi_messenger_resume(worker->messenger);
	return status;
}

/* The parts of all replies, one after another, with a NUL after the last. */
struct replies {
	char *data;
	size_t bytes, capacity;
	bool incomplete;
};

static void keep_reply(void *context, const struct kvl_message *reply)
{
	struct replies *replies = context;

	for (uint32_t i = 0; i < reply->part_count && !replies->incomplete; i++) {
		replies->incomplete = !array_reserve(replies->data, replies->capacity,
						     replies->bytes + reply->parts[i].bytes + 1);
		if (!replies->incomplete)
			memcpy(replies->data + replies->bytes, reply->parts[i].data,
			       reply->parts[i].bytes);
		replies->bytes += reply->parts[i].bytes;
	}
}

static int ask(const struct session *session, int server, enum system_tag tag,
	       const struct kvl_part *parts, uint32_t count, struct replies *replies)
{
	const struct kvl_envelope envelope = {.roles = KVL_SERVERS,
					      .rank = server,
					      .part_count = count,
					      .parts = parts,
					      .tag = tag,
					      .on_reply = replies ? keep_reply : NULL,
					      .context = replies};
	int status = kvi_messenger_send(session->worker->messenger, &envelope, true);

	if (!status && replies && (replies->incomplete || !replies->data))
		return kvi_fail_memory("a server's part in a checkpoint");
	return status;
}

static int ask_about(const struct session *session, int server, enum system_tag tag,
		     const char *path, struct replies *replies)
{
	const struct kvl_part parts[] = {{path, strlen(path) + 1},
					 {session->only, strlen(session->only) + 1}};

	return ask(session, server, tag, parts, ARRAY_SIZE(parts), replies);
}

static int tell_all(const struct session *session, enum system_tag tag)
{
	return ask(session, KVL_EVERY_RANK, tag, NULL, 0, NULL);
}

/* With the job's lanes for a second part. */
static int ask_with_lanes(const struct session *session, enum system_tag tag, struct kvl_part first,
			  struct replies *replies)
{
	const struct control_client *control = session->worker->control;
	struct listed_lane *lanes = calloc(control->lane_count, sizeof(*lanes));
	const struct kvl_part parts[] = {first, {lanes, control->lane_count * sizeof(*lanes)}};

	if (!lanes)
		return kvi_fail_memory("the list of lanes");
	for (size_t i = 0; i < control->lane_count; i++)
		lanes[i] = (struct listed_lane){control->lanes[i].server, control->lanes[i].weight};

	int status = ask(session, KVL_EVERY_RANK, tag, parts, ARRAY_SIZE(parts), replies);

	free(lanes);
	return status;
}

/* For a request that ends a hold on objects. If that is lost, puts would wait for ever. */
static void abort_unless_sent(const struct session *session, int status)
{
	if (!status)
		return;
	kvi_error_set("couldn't end a checkpoint: %s", kvl_error());
	kvi_control_abort(session->worker->control, status, kvl_error());
}

static int direct_writing(const struct session *session, struct kvl_part draft, bool only_changes,
			  struct replies *reports)
{
	struct replies striped = {0};
	struct failure failure = {0};
	int status = tell_all(session, SYSTEM_HOLD);

	if (!status)
		status = ask_with_lanes(session, SYSTEM_SNAPSHOT, draft, &striped);
	if (!status)
		status = ask(session, KVL_EVERY_RANK,
			     only_changes ? SYSTEM_WRITE_CHANGES : SYSTEM_WRITE,
			     (struct kvl_part[]){draft, {striped.data, striped.bytes}}, 2, reports);
	free(striped.data);
	kvi_failure_set(&failure, status, "%s", kvl_error());
	abort_unless_sent(session, tell_all(session, SYSTEM_RELEASE));
	return kvi_failure_raise(&failure);
}

/* `next` names the first generation to verify. The save has succeeded, whatever happens here. */
static void direct_pruning(const struct session *session, struct replies *next)
{
	for (int status = 0; !status && next->bytes > 1;) {
		int32_t verdict =
			ask_about(session, KVL_EVERY_RANK, SYSTEM_VERIFY, next->data, NULL);

		if (verdict)
			kvi_log(session->worker->control->logger, LOG_WARN,
				"saved, but an earlier checkpoint doesn't load: %s", kvl_error());
		next->bytes = 0;
		status = ask(session, 0, SYSTEM_PRUNE,
			     &(struct kvl_part){&verdict, sizeof(verdict)}, 1, next);
	}
}

static int direct_save(const struct session *session, struct kvl_part blob, bool only_changes)
{
	struct replies draft = {0}, reports = {0}, older = {0};
	struct failure failure = {0};
	int status = ask_about(session, 0, SYSTEM_BEGIN_SAVE, session->folder, &draft);
	struct kvl_part parts[] = {{draft.data, draft.bytes}, {0}, blob};

	if (status) {
		free(draft.data);
		return status;
	}
	status = direct_writing(session, parts[0], only_changes, &reports);
	parts[1] = (struct kvl_part){reports.data, reports.bytes};
	if (!status)
		status = ask(session, 0, SYSTEM_COMMIT, parts, ARRAY_SIZE(parts), &older);
	kvi_failure_set(&failure, status, "nothing was saved: %s", kvl_error());
	if (status)
		ask(session, 0, SYSTEM_DISCARD, parts, 1, NULL);
	else
		direct_pruning(session, &older);
	free(older.data);
	free(draft.data);
	free(reports.data);
	return kvi_failure_raise(&failure);
}

int kvi_worker_save(struct worker *worker, const struct checkpoint_folder *folder,
		    struct kvl_part blob, bool only_changes)
{
	struct session session;
	int status = begin(&session, worker, BARRIER_SAVE, folder, "");

	if (!status && !session.is_over)
		status = meet_last(&session,
				   session.leads ? direct_save(&session, blob, only_changes) : 0);
	return end(&session, status);
}

/*
 * `opened` has the generation's path and its keys' names; `marks` a byte of each server for each.
 */
static int check_declared(const struct replies *opened, const struct replies *marks,
			  unsigned servers, const char *only)
{
	size_t count = marks->bytes / servers;
	size_t at = strlen(opened->data) + 1;

	for (size_t key = 0; at < opened->bytes; key++, at += strlen(opened->data + at) + 1) {
		bool declared = *only && strcmp(opened->data + at, only) != 0;

		for (unsigned server = 0; key < count && server < servers; server++)
			declared |= marks->data[server * count + key];
		if (!declared)
			return kvi_fail(-EINVAL,
					"%s has key \"%s\", which no worker has declared: declare "
					"%s first",
					opened->data, opened->data + at,
					*only ? "it" : "every key");
	}
	return 0;
}

static int direct_check(const struct session *session)
{
	struct replies opened = {0}, marks = {0};
	uint64_t id_seed;
	int status = ask_about(session, 0, SYSTEM_OPEN, session->folder, &opened);

	if (!status)
		status = ask_about(session, KVL_EVERY_RANK, SYSTEM_CHECK, opened.data, &marks);
	if (!status)
		status = check_declared(&opened, &marks, session->worker->control->assign.servers,
					session->only);
	randombytes_buf(&id_seed, sizeof(id_seed));
	if (!status)
		status = ask_with_lanes(session, SYSTEM_STAGE,
					(struct kvl_part){&id_seed, sizeof(id_seed)}, NULL);
	free(opened.data);
	free(marks.data);
	return status;
}

static int fetch_blob(const struct session *session, enum system_tag tag, struct replies *blob,
		      size_t *room)
{
	int status = ask_about(session, 0, tag, session->folder, blob);

	if (status || blob->bytes <= *room)
		return status;
	status = kvi_fail(-ERANGE,
			  "the checkpoint's blob has %zu bytes, and worker %d has room for %zu",
			  blob->bytes, session->worker->control->assign.worker, *room);
	*room = blob->bytes;
	return status;
}

/* While the servers have a generation open, no save removes it. Keeps this thread's error. */
static void direct_close(const struct session *session, int status)
{
	struct failure failure = {0};

	kvi_failure_set(&failure, status, "%s", kvl_error());
	abort_unless_sent(session,
			  ask_about(session, KVL_EVERY_RANK, SYSTEM_CLOSE, session->folder, NULL));
	kvi_failure_raise(&failure);
}

/* Frees what was fetched. */
static int give_blob(int status, struct replies *saved, void *blob, size_t *bytes)
{
	if (!status && bytes)
		*bytes = saved->bytes;
	if (!status && saved->bytes)
		memcpy(blob, saved->data, saved->bytes);
	free(saved->data);
	return status;
}

int kvi_worker_read_blob(struct worker *worker, const struct checkpoint_folder *folder, void *blob,
			 size_t *bytes)
{
	struct session session = {.worker = worker, .folder = folder->path, .only = ""};
	struct replies saved = {0};
	int status = kvi_failure_raise(&folder->failure);

	if (!status)
		status = fetch_blob(&session, SYSTEM_PEEK_BLOB, &saved, bytes);
	return give_blob(status, &saved, blob, bytes);
}

static int direct_load(const struct session *session)
{
	int status = tell_all(session, SYSTEM_PLACE);

	return status ? status
		      : ask_about(session, KVL_EVERY_RANK, SYSTEM_LOAD, session->folder, NULL);
}

static int restore(struct session *session, struct replies *saved, size_t *bytes)
{
	bool opens = session->leads;
	int status = meet(session, session->leads ? direct_check(session) : 0);

	if (!status)
		status = meet(session,
			      bytes ? fetch_blob(session, SYSTEM_READ_BLOB, saved, bytes) : 0);
	if (!status)
		status = meet_last(session, session->leads ? direct_load(session) : 0);
	if (status && opens)
		direct_close(session, status);
	return status;
}

int kvi_worker_restore(struct worker *worker, const struct checkpoint_folder *folder,
		       const char *only, void *blob, size_t *bytes)
{
	struct session session;
	struct replies saved = {0};
	int status = begin(&session, worker, BARRIER_RESTORE, folder, only);

	if (!status && !session.is_over)
		status = restore(&session, &saved, bytes);
	else if (!status && bytes)
		status = fetch_blob(&session, SYSTEM_PEEK_BLOB, &saved, bytes);
	if (!status) {
		worker_lock(worker);
		kvi_keys_note_restore(&worker->keys, only);
		worker_unlock(worker);
	}
	return end(&session, give_blob(status, &saved, blob, bytes));
}
