/*
 * The ops that are on the node and not on a key, and batches that have some. Each kind is a row of
 * `kinds`: how to check it and copy its arguments, and the blocking code that carries it out.
 */
#include "base/sized.h"
#include "node.h"

struct node_op {
	struct work work;
	kvl_node *node;
	struct kvl_op args;
	struct node_op *next_send; /* of its batch */
	struct checkpoint_folder *folder;
	union {
		struct spec spec;
		char name[KEY_NAME_MAX + 1];
		struct kvl_envelope envelope;
	};
};

static struct node_op *op_of(struct work *work)
{
	return container_of(work, struct node_op, work);
}

int kvi_check_roles(uint64_t roles, const char *call)
{
	if (roles <= ALL_ROLES && roles_valid((uint32_t)roles))
		return 0;
	return kvi_fail(-EINVAL,
			"%s: roles is %#" PRIx64
			", but must be made of KVL_WORKERS, KVL_SERVERS and KVL_SCHEDULER",
			call, roles);
}

static int prepare_barrier(struct node_op *op, const char *call)
{
	const kvl_node *node = op->node;
	uint64_t roles = op->args.flags = op->args.flags ? op->args.flags : KVL_WORKERS;
	int status = kvi_check_roles(roles, call);

	if (!status && !(roles & KVL_WORKERS && node->worker) &&
	    !(roles & KVL_SERVERS && node->server) && !(roles & KVL_SCHEDULER && node->scheduler))
		return kvi_fail(-EPERM, "%s: %s plays none of the barrier's roles", call,
				node->logger.name);
	return status;
}

static int run_barrier(struct work *work)
{
	kvl_node *node = op_of(work)->node;
	uint32_t roles = (uint32_t)op_of(work)->args.flags;
	struct control_message message = {.type = CONTROL_BARRIER, .barrier.roles = roles};

	if (node->worker)
		return kvi_worker_barrier(node->worker, roles);
	return kvi_control_call(&node->control, &message, CONTROL_BARRIER, "in a barrier");
}

static int prepare_save(struct node_op *op, const char *call)
{
	if (op->args.bytes && !op->args.src)
		return check_given(NULL, "blob", call);
	if (op->args.bytes > GiB)
		return kvi_fail(-EINVAL, "%s: the blob has %" PRIu64 " bytes, and can have 1 GiB",
				call, op->args.bytes);
	return 0;
}

static int run_save(struct work *work)
{
	const struct node_op *op = op_of(work);

	return kvi_worker_save(op->node->worker, op->folder,
			       (struct kvl_part){op->args.src, op->args.bytes},
			       op->args.flags & KVL_OP_CHANGES);
}

static int prepare_read_blob(struct node_op *op, const char *call)
{
	if (!op->args.length)
		return check_given(NULL, "bytes", call);
	return *op->args.length ? check_given(op->args.dst, "blob", call) : 0;
}

static int run_read_blob(struct work *work)
{
	const struct node_op *op = op_of(work);

	return kvi_worker_read_blob(op->node->worker, op->folder, op->args.dst, op->args.length);
}

static int copy_key_name(struct node_op *op, const char *name, const char *call)
{
	if (!kvi_text_is_name(name, sizeof(op->name)))
		return kvi_fail(-EINVAL, "%s: a key's name has 1 to %d bytes of printable UTF-8",
				call, KEY_NAME_MAX);
	kvi_text_copy(op->name, sizeof(op->name), name);
	return 0;
}

static int prepare_restore(struct node_op *op, const char *call)
{
	int status = op->args.src ? copy_key_name(op, op->args.src, call) : 0;

	return !status && (op->args.dst || op->args.length) ? prepare_read_blob(op, call) : status;
}

static int run_restore(struct work *work)
{
	const struct node_op *op = op_of(work);

	node_seal_updaters(op->node);
	return kvi_worker_restore(op->node->worker, op->folder, op->args.src ? op->name : "",
				  op->args.dst, op->args.length);
}

static int prepare_declare(struct node_op *op, const char *call)
{
	if (!op->args.dst)
		return check_given(NULL, "key", call);
	*(kvl_key **)op->args.dst = NULL;
	return op->args.src ? kvi_key_make_spec(op->args.src, &op->spec)
			    : check_given(NULL, "spec", call);
}

static int run_declare(struct work *work)
{
	const struct node_op *op = op_of(work);

	return kvi_key_declare(op->node->worker, &op->spec, op->args.dst);
}

static int prepare_undeclare(struct node_op *op, const char *call)
{
	if (op->args.key && kvi_key_node(op->args.key) != op->node)
		return kvi_fail(-EINVAL, "%s: the key is another node's", call);
	return check_given(op->args.key, "the key", call);
}

static int run_undeclare(struct work *work)
{
	return kvi_key_undeclare(op_of(work)->args.key);
}

static int prepare_drop(struct node_op *op, const char *call)
{
	return op->args.name ? copy_key_name(op, op->args.name, call)
			     : check_given(NULL, "name", call);
}

static int run_drop(struct work *work)
{
	return kvi_key_drop(op_of(work)->node->worker, op_of(work)->name);
}

int kvi_node_read_envelope(kvl_node *node, const struct kvl_envelope *given,
			   struct kvl_envelope *own)
{
	int status = given ? sized_copy(kvl_envelope, own, given)
			   : check_given(NULL, "envelope", "kvl_send");

	if (!status)
		status = check_in_job(node, "kvl_send");
	if (!status && node->worker && (own->roles & KVL_SERVERS || own->on_reply || own->on_done))
		kvi_worker_listen(node->worker);
	return status;
}

static int prepare_send(struct node_op *op, const char *call)
{
	int status = kvi_node_read_envelope(op->node, op->args.src, &op->envelope);

	if (!status && op->envelope.on_done)
		return kvi_fail(-EINVAL, "%s: with on_done, request must be NULL, and it is no op",
				call);
	return status ? status : kvi_messenger_check(op->node->messenger, &op->envelope);
}

static int run_send(struct work *work)
{
	return kvi_messenger_send(op_of(work)->node->messenger, &op_of(work)->envelope, false);
}

static void pass_on_reply(void *context, const struct kvl_message *reply)
{
	const struct node_op *op = context;

	op->envelope.on_reply(op->envelope.context, reply);
}

static void end_send(void *context, int status)
{
	struct node_op *op = context;
	kvl_node *node = op->node;

	kvi_lock(&node->lock);
	kvi_work_end(&node->strands, &op->work, status);
	lock_release(&node->lock);
}

/* Without the lock, which the messenger takes to hand segments to the links. */
static void start_sends(struct node_op *op)
{
	for (struct node_op *next; op; op = next) {
		struct kvl_envelope envelope = op->envelope;

		next = op->next_send;
		envelope.on_reply = envelope.on_reply ? pass_on_reply : NULL;
		envelope.on_done = end_send;
		envelope.context = op;

		int status = kvi_messenger_send(op->node->messenger, &envelope, false);

		if (status)
			end_send(op, status);
	}
}

static int prepare_serve(struct node_op *op, const char *call)
{
	return check_serves(op->node, call);
}

static int run_serve(struct work *work)
{
	return kvi_node_await_end(op_of(work)->node);
}

enum { FOR_WORKERS = 1, HAS_FOLDER = 2, NEEDS_MESSENGER = 4 };
enum { ON_DISK = FOR_WORKERS | HAS_FOLDER | NEEDS_MESSENGER };

/* In the order of enum kvl_op_kind. */
static const struct kind {
	const char *call;
	int (*prepare)(struct node_op *op, const char *call);
	int (*run)(struct work *work);
	enum strand_id strand;
	unsigned traits;
} kinds[] = {
	{"kvl_barrier_among", prepare_barrier, run_barrier, STRAND_BARRIERS, 0},
	{"kvl_save", prepare_save, run_save, STRAND_BARRIERS, ON_DISK},
	{"kvl_restore", prepare_restore, run_restore, STRAND_BARRIERS, ON_DISK},
	{"kvl_read_blob", prepare_read_blob, run_read_blob, STRAND_QUERIES, ON_DISK},
	{"kvl_declare", prepare_declare, run_declare, STRAND_DECLARATIONS, FOR_WORKERS},
	{"kvl_undeclare", prepare_undeclare, run_undeclare, STRAND_DECLARATIONS, FOR_WORKERS},
	{"kvl_drop", prepare_drop, run_drop, STRAND_DECLARATIONS, FOR_WORKERS},
	{"kvl_send", prepare_send, run_send, STRAND_SENDS, NEEDS_MESSENGER},
	{"kvl_serve", prepare_serve, run_serve, STRAND_QUERIES, NEEDS_MESSENGER},
};

_Static_assert(ARRAY_SIZE(kinds) == KVL_OP_SERVE - KVL_OP_BARRIER + 1, "a row for each kind");

static const struct kind *kind_of(const struct kvl_op *args)
{
	return &kinds[args->kind - KVL_OP_BARRIER];
}

/* `folder` is room for one, if the kind has that. */
static int prepare(struct node_op *op, kvl_node *node, const struct kvl_op *args,
		   struct checkpoint_folder *folder)
{
	const struct kind *kind = kind_of(args);
	uint64_t allowed_flags = args->kind == KVL_OP_SAVE ? KVL_OP_CHANGES : 0;
	int status = kind->traits & FOR_WORKERS ? check_worker(node, kind->call) : 0;

	*op = (struct node_op){.work = {.run = kind->run,
					.strand = kind->strand,
					.is_checkpoint = op_is_checkpoint(args->kind),
					.needs_messenger = kind->traits & NEEDS_MESSENGER},
			       .node = node,
			       .args = *args,
			       .folder = folder};
	if (!status && args->kind <= KVL_OP_SERVE)
		status = check_in_job(node, kind->call);
	if (!status && args->flags & ~allowed_flags && args->kind != KVL_OP_BARRIER)
		status = kvi_fail(-EINVAL, "%s: flags is %#" PRIx64 ", but must be 0%s", kind->call,
				  args->flags, allowed_flags ? " or KVL_OP_CHANGES" : "");
	if (!status && args->on_device)
		status = kvi_fail(-EINVAL, "%s: " NOT_ON_DEVICE, kind->call);
	if (!status && kind->traits & HAS_FOLDER) {
		status = check_given(args->name, "folder", kind->call);
		if (!status)
			kvi_folder_resolve(args->name, folder);
	}
	return status ? status : kind->prepare(op, kind->call);
}

/* The ops of one call, all of our size. */
struct batch {
	const struct kvl_op *ops;
	size_t count;
	struct list items; /* for those that are on the node */
	struct node_op *sends;
};

static void discard(struct batch *batch)
{
	list_drain(struct work, work, &batch->items, node) {
		if (work->completion.target)
			kvi_completion_cancel(&work->completion);
		if (work->is_allocated)
			free(work);
	}
}

/* Under the lock. Starts all of the ops but the sends, or none. */
static int issue(kvl_node *node, struct batch *batch, struct waitable *target)
{
	struct node_op **last_send = &batch->sends;

	list_for_each(struct work, work, &batch->items, node) {
		struct node_op *op = op_of(work);
		int status = kvi_strands_reserve(&node->strands, work->strand);

		if (!status)
			status = kvi_completion_add(&work->completion, target, op->args.user);
		if (status)
			return status;
		if (work->strand == STRAND_SENDS) {
			*last_send = op;
			last_send = &op->next_send;
		}
	}
	if (node->worker)
		return kvi_worker_issue(node->worker, batch->ops, batch->count, &batch->items,
					target);
	kvi_strands_post(&node->strands, &batch->items);
	return 0;
}

/* To a queue, or else as a request. With neither it waits. */
static int submit(kvl_node *node, struct batch *batch, kvl_queue *queue, kvl_request *handle)
{
	struct user_request *request = NULL;
	kvl_request started = 0;
	int status = 0;

	kvi_lock(&node->lock);
	if (queue)
		status = queue_check_open(queue);
	else if (!handle)
		status = kvi_strands_check_blocking(&node->strands, &batch->items);
	if (!status && !queue && !(request = kvi_request_new(&node->completions)))
		status = kvi_fail_memory("a request");
	if (!status)
		status = issue(node, batch, request ? &request->waitable : &queue->waitable);
	discard(batch);
	if (request && status)
		kvi_request_take_result(request);
	else if (request)
		started = request_handle(request);
	lock_release(&node->lock);
	if (status)
		return status;
	start_sends(batch->sends);
	if (handle)
		*handle = started;
	return queue || handle ? 0 : kvl_wait(node, started, -1);
}

int kvi_node_call(kvl_node *node, struct kvl_op args)
{
	struct batch batch = {.ops = &args, .count = 1};
	struct checkpoint_folder folder;
	struct node_op op;
	int status = node_check(node, kind_of(&args)->call);

	if (status)
		return status;
	status = prepare(&op, node, &args, &folder);
	if (status)
		return node_returns(node, status);
	kvi_lock(&node->lock);

	bool has_turn = kvi_work_has_turn(&node->strands, &op.work);

	list_init(&batch.items);
	if (has_turn && node->worker) /* it only takes its place among the ops on keys */
		status = kvi_worker_issue(node->worker, &args, 1, &batch.items, NULL);
	if (has_turn && !status)
		status = kvi_work_run_here(&node->strands, &op.work);
	lock_release(&node->lock);
	if (has_turn)
		return node_returns(node, status);
	list_append(&batch.items, &op.work.node);
	return submit(node, &batch, NULL, NULL);
}

static int add_work(kvl_node *node, struct batch *batch, const struct kvl_op *args)
{
	bool has_folder = kind_of(args)->traits & HAS_FOLDER;
	struct node_op *op = malloc(sizeof(*op) + has_folder * sizeof(*op->folder));

	if (!op)
		return kvi_fail_memory("an op");

	int status = prepare(op, node, args, has_folder ? (void *)(op + 1) : NULL);

	op->work.is_allocated = true;
	list_append(&batch->items, &op->work.node);
	return status;
}

static int read_op(kvl_node *node, struct batch *batch, const void *given, struct kvl_op *own)
{
	struct kvl_updater updater;
	int status = sized_copy(kvl_op, own, given);

	if (status || op_is_on_node(own->kind))
		return status ? status : add_work(node, batch, own);
	if (own->kind == KVL_OP_SET_UPDATER && own->src &&
	    !sized_copy(kvl_updater, &updater, own->src) && updater.kind == KVL_UPDATE_CUSTOM)
		node_seal_updaters(node);
	if (op_is_on_object(own->kind))
		return check_worker(node, "kvl_submit of an op on an object");
	return check_worker(node, op_is_on_group(own->kind) ? "kvl_submit of an op on a group"
							    : "kvl_submit of an op on a key");
}

int kvi_node_submit(kvl_node *node, const struct kvl_op *ops, size_t count, kvl_queue *queue,
		    kvl_request *request)
{
	struct kvl_op one, *own = count == 1 ? &one : calloc(count, sizeof(*own));
	struct batch batch = {.ops = own, .count = count};
	int status = own ? 0 : kvi_fail_memory("a batch");

	if (count == 1 && !queue && !request && !sized_copy(kvl_op, own, ops) &&
	    op_is_on_node(one.kind))
		return kvi_node_call(node, one);
	list_init(&batch.items);
	/* The stride is the caller's idea of the struct. */
	for (size_t i = 0; !status && i < count; i++) {
		const void *given = (const char *)ops + i * ops->size;

		status = memcmp(given, &ops->size, sizeof(ops->size)) == 0
				 ? read_op(node, &batch, given, &own[i])
				 : kvi_fail(-EINVAL, "its size field is not that of op 0");
		if (status)
			blame_op(status, i, count);
	}
	if (status)
		discard(&batch);
	else
		status = submit(node, &batch, queue, request);
	if (own != &one)
		free(own);
	return node_returns(node, status);
}
