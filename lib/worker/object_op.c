#include "worker/object_op.h"

#include <stdarg.h>
#include <stdio.h>

#include "worker/object_list.h"

/* Puts the op's kind and name before this thread's error. */
static int blame(const struct object_op *op, int status)
{
	const char *kind = kvi_op_name(op->args.kind);

	if (op->args.kind >= KVL_OP_LIST)
		return kvi_fail(status, "%s of objects: %s", kind, kvl_error());
	if (!op->name[0])
		return kvi_fail(status, "%s of an object: %s", kind, kvl_error());
	return kvi_fail(status, "%s %s object \"%s\": %s", kind,
			op->args.kind == KVL_OP_AWAIT_VERSION ? "for" : "of", op->name,
			kvl_error());
}

void kvi_object_op_fail(struct object_op *op, int status, const char *format, ...)
{
	char cause[ERROR_MAX];
	va_list args;

	if (op->outcome.status)
		return;
	va_start(args, format);
	vsnprintf(cause, sizeof(cause), format, args);
	va_end(args);
	kvi_error_set("%s", cause);
	blame(op, status);
	outcome_record(&op->outcome, status, kvl_error());
}

/* ---- Parts ---------------------------------------------------------------------------------- */

static bool fills_parts(const struct object_op *op)
{
	return op->args.kind != KVL_OP_PUT;
}

/* Empty ones are left out. */
static int add_part(struct object_pool *pool, struct object_op *op, const void *start, size_t bytes)
{
	struct object_part *part = &op->parts[op->part_count];

	if (!bytes)
		return 0;
	if (!start)
		return kvi_fail(-EINVAL, "a buffer of %zu bytes is NULL", bytes);
	if (!range_fits(op->bytes, bytes, MAX_VALUE_BYTES))
		return kvi_fail(-EINVAL, "its buffers have more than the %s that an object can",
				kvi_bytes_text(MAX_VALUE_BYTES).text);
	*part = (struct object_part){.start = (char *)start, .bytes = bytes};
	op->part_count++;
	op->bytes += bytes;
	return buffers_hold(pool->buffers, start, bytes, &part->buffer);
}

static void let_go_of_parts(struct object_op *op)
{
	for (size_t i = 0; i < op->part_count; i++)
		buffer_let_go(op->parts[i].buffer);
	if (op->parts != &op->one_part)
		free(op->parts);
}

/* One request then does what would take three round trips. */
static void gather(struct object_op *op)
{
	char *end = op->gathered = malloc(op->bytes);

	if (!end)
		return;
	for (size_t i = 0; i < op->part_count; i++)
		end = mempcpy(end, op->parts[i].start, op->parts[i].bytes);
	let_go_of_parts(op);
	op->one_part = (struct object_part){.start = op->gathered, .bytes = op->bytes};
	op->parts = &op->one_part;
	op->part_count = 1;
}

static int take_parts(struct object_pool *pool, struct object_op *op)
{
	const struct kvl_op *args = &op->args;
	const struct kvl_part *parts = args->src;
	const struct kvl_room *rooms = args->dst;
	const void *given = fills_parts(op) ? args->dst : args->src;
	int status = 0;

	if (!args->part_count)
		return add_part(pool, op, given, args->bytes);
	if (!given || args->bytes)
		return kvi_fail(-EINVAL, "with a part_count, %s must be an array, and bytes 0",
				fills_parts(op) ? "dst" : "src");
	if (args->part_count > 1 && !(op->parts = calloc(args->part_count, sizeof(*op->parts))))
		return kvi_fail_memory("an op");
	for (size_t i = 0; !status && i < args->part_count; i++)
		status = fills_parts(op) ? add_part(pool, op, rooms[i].data, rooms[i].bytes)
					 : add_part(pool, op, parts[i].data, parts[i].bytes);
	if (!status && !fills_parts(op) && !args->on_device && op->part_count > 1 &&
	    op->bytes <= MAX_INLINE_BYTES)
		gather(op);
	return status;
}

static bool needs_slots(const struct object_pool *pool, const struct object_op *op)
{
	const struct routes *routes = pool->routes.routes;

	for (size_t lane = 0; lane < routes->count; lane++) {
		const struct route *route = &routes->to[lane];

		if (route->link->mr_index < 0)
			continue;
		for (size_t i = 0; i < op->part_count; i++)
			if (op->parts[i].bytes > route->link->inline_max &&
			    !route_can_read_into(route, buffer_region(op->parts[i].buffer)))
				return true;
		break;
	}
	return false;
}

int kvi_object_op_stage(struct object_pool *pool, struct object_op *op, bool *unlocked)
{
	struct block staging;

	if (!pool->tried_staging && fills_parts(op) && needs_slots(pool, op)) {
		pool->tried_staging = *unlocked = true;
		/* Without them, the lanes send the data. */
		if (!kvi_staging_alloc(pool->buffers, (size_t)READ_SLOTS * READ_SLOT_BYTES,
				       &staging))
			pool->routes.staging = staging;
	}
	if (!(op->args.on_device & (fills_parts(op) ? KVL_DST_ON_DEVICE : KVL_SRC_ON_DEVICE)))
		return 0;
	*unlocked = true;

	int status = kvi_object_pump_open(&pool->routes, pool->buffers->stager, &op->args,
					  op->parts, op->part_count, &op->pump);

	return status ? blame(op, status) : 0;
}

void kvi_object_op_fence(const struct object_pool *pool, const struct object_op *op)
{
	for (const struct object_part *at = op->parts; at < op->parts + op->part_count; at++)
		kvi_buffers_fence(pool->buffers, buffer_region(at->buffer),
				  fills_parts(op) ? at->start : NULL, at->bytes);
}

/* ---- Arguments ------------------------------------------------------------------------------ */

static void set_name(struct object_op *op, const char *name)
{
	op->name_bytes = (uint8_t)strlen(name);
	memcpy(op->name, name, op->name_bytes + 1U);
}

static int take_name(const struct object_pool *pool, struct object_op *op)
{
	if (!op->args.name || !kvi_text_is_name(op->args.name, sizeof(op->name)))
		return kvi_fail(-EINVAL, "its name must have 1 to %d bytes of printable UTF-8",
				KVL_OBJECT_NAME_MAX);
	set_name(op, op->args.name);
	op->hash = kvi_object_hash(pool->routes.routes->control->assign.job_id, op->name,
				   op->name_bytes);
	op->version.home = kvi_object_home(&pool->map, op->hash);
	return 0;
}

static int take_handle(const struct object_pool *pool, struct object_op *op, kvl_object *object)
{
	if (!object || object->worker != pool->worker)
		return kvi_fail(-EINVAL, "the handle is %s", object ? "another node's" : "NULL");
	if (object->state != HANDLE_OPEN)
		return kvi_fail(-EINVAL, "the handle was closed");
	set_name(op, object->name);
	op->version = object->version;
	if (op->args.kind == KVL_OP_OBJECT_READ)
		object->reads++;
	else if (object->reads)
		return kvi_fail(-EBUSY, "it has reads pending; wait for them first");
	else
		object->state = HANDLE_CLOSING;
	op->args.object = object;
	return 0;
}

static int make_handle(struct object_pool *pool, struct object_op *op)
{
	if (!op->args.dst)
		return kvi_fail(-EINVAL, "the handle's address is NULL");
	*(kvl_object **)op->args.dst = NULL;
	if (pool->handles.used == MAX_OPEN_OBJECTS)
		return kvi_fail(-ENOSPC, "this worker has %d objects open; close some",
				MAX_OPEN_OBJECTS);
	op->args.object = slab_take(&pool->handles);
	if (!op->args.object)
		return kvi_fail_memory("a handle");
	*op->args.object = (kvl_object){.worker = pool->worker, .state = HANDLE_OPENING};
	return 0;
}

static int check_read(struct object_pool *pool, struct object_op *op)
{
	int status = take_parts(pool, op);

	if (!status && !range_fits(op->args.offset, op->bytes, op->version.bytes))
		return kvi_fail(-ERANGE,
				"%" PRIu64 " bytes at offset %" PRIu64 " are beyond its %" PRIu64,
				op->bytes, op->args.offset, op->version.bytes);
	return status;
}

static int check_wait(const struct object_pool *pool, const struct object_op *op)
{
	if (op->args.timeout_ms < -1)
		return kvi_fail(-EINVAL, "timeout_ms is %d, but must be -1 or more",
				op->args.timeout_ms);
	if (pool->waits > MAX_OBJECT_WAITS)
		return kvi_fail(-ENOSPC, "this worker has %d waits pending; let some end",
				MAX_OBJECT_WAITS);
	return 0;
}

static int check_list(struct object_op *op)
{
	const char *prefix = op->args.name ? op->args.name : "";
	const char *after = op->args.src ? op->args.src : "";

	if (strnlen(prefix, sizeof(op->name)) > KVL_OBJECT_NAME_MAX ||
	    strnlen(after, sizeof(op->name)) > KVL_OBJECT_NAME_MAX)
		return kvi_fail(-EINVAL, "the prefix and `after` can have at most %d bytes",
				KVL_OBJECT_NAME_MAX);
	if (!op->args.length || (*op->args.length && !op->args.dst))
		return kvi_fail(-EINVAL, "it needs a count, and room for that many entries");
	set_name(op, prefix);
	op->listing = kvi_listing_new(op->name, after, op->args.dst, *op->args.length);
	return op->listing ? 0 : kvi_fail_memory("a list");
}

static int check_common(const struct kvl_op *args)
{
	bool is_get = args->kind == KVL_OP_GET;

	if (args->flags & ~(uint64_t)(is_get ? KVL_OP_RANGE : 0))
		return kvi_fail(-EINVAL, "flags is %#" PRIx64 ", but must be 0%s", args->flags,
				is_get ? " or KVL_OP_RANGE" : "");
	if (args->offset && !args->flags && args->kind != KVL_OP_OBJECT_READ)
		return kvi_fail(-EINVAL, "offset must be 0%s",
				is_get ? " without KVL_OP_RANGE" : "");
	if (args->on_device && args->kind > KVL_OP_GET && args->kind != KVL_OP_OBJECT_READ)
		return kvi_fail(-EINVAL, "on_device must be 0, as it moves no data");
	return kvi_check_on_device(args, false);
}

static int check_kind(struct object_pool *pool, struct object_op *op)
{
	switch (op->args.kind) {
	case KVL_OP_PUT:
	case KVL_OP_GET:
		return take_parts(pool, op);
	case KVL_OP_AWAIT_VERSION:
		return check_wait(pool, op);
	case KVL_OP_OBJECT_OPEN:
		return make_handle(pool, op);
	case KVL_OP_OBJECT_READ:
		return check_read(pool, op);
	case KVL_OP_LIST:
		return check_list(op);
	case KVL_OP_OBJECT_USAGE:
		return op->args.dst ? 0 : kvi_fail(-EINVAL, "the result's address is NULL");
	default:
		return 0;
	}
}

/* ---- Ops ------------------------------------------------------------------------------------ */

static void free_handle(struct object_pool *pool, kvl_object *object)
{
	object->state = HANDLE_CLOSED;
	slab_give(&pool->handles, object);
}

static void free_op(struct object_pool *pool, struct object_op *op)
{
	kvl_object *object = op->args.object;

	if (object && op->args.kind == KVL_OP_OBJECT_READ)
		object->reads--;
	else if (object && object->state == HANDLE_OPENING)
		free_handle(pool, object);
	else if (object)
		object->state = HANDLE_OPEN;
	if (op->piece)
		kvi_object_piece_free(&pool->routes, op->piece);
	pool->waits -= op->args.kind == KVL_OP_AWAIT_VERSION;
	kvi_object_pump_close(op->pump);
	let_go_of_parts(op);
	free(op->gathered);
	kvi_listing_free(op->listing);
	outcome_clear(&op->outcome);
	slab_give(&pool->ops, op);
}

int kvi_object_op_new(struct object_pool *pool, const struct kvl_op *args, struct waitable *target,
		      struct object_op **made)
{
	struct object_op *op = *made = slab_take(&pool->ops);
	int status = 0;

	if (!op)
		return kvi_fail_memory("an op");
	memset(op, 0, offsetof(struct object_op, args));
	op->parts = &op->one_part;
	op->args = *args;
	op->args.object = NULL;
	op->name[op->name_bytes = 0] = '\0';
	pool->waits += args->kind == KVL_OP_AWAIT_VERSION;
	if (object_op_has_name(op))
		status = take_name(pool, op);
	else if (args->kind < KVL_OP_LIST)
		status = take_handle(pool, op, args->object);
	if (!status)
		status = check_common(args);
	if (!status)
		status = check_kind(pool, op);
	if (!status && !(op->piece = kvi_object_piece_new(&pool->routes, op)))
		status = kvi_fail_memory("an op");
	if (!status)
		status = kvi_completion_add(&op->completion, target, args->user);
	if (status) {
		blame(op, status);
		free_op(pool, op);
	}
	return status;
}

void kvi_object_op_discard(struct object_pool *pool, struct object_op *op)
{
	kvi_completion_cancel(&op->completion);
	free_op(pool, op);
}

static void give_results(struct object_op *op)
{
	const struct kvl_op *args = &op->args;

	if (args->kind == KVL_OP_GET && args->length) {
		*args->length = op->bytes;
	} else if (args->kind == KVL_OP_LIST) {
		*args->length = kvi_listing_count(op->listing);
	} else if (args->kind == KVL_OP_OBJECT_USAGE) {
		memcpy(args->dst, &op->usage, sizeof(op->usage));
	} else if (args->kind == KVL_OP_OBJECT_OPEN) {
		args->object->state = HANDLE_OPEN;
		args->object->version = op->version;
		memcpy(args->object->name, op->name, sizeof(op->name));
		*(kvl_object **)args->dst = args->object;
	}
}

void kvi_object_op_complete(struct object_pool *pool, struct object_op *op)
{
	struct kvl_op *args = &op->args;
	int status = op->outcome.status;

	kvi_object_pump_close(op->pump);
	op->pump = NULL;
	if (args->info && object_op_has_name(op) && (!status || status == -ERANGE))
		*args->info = op->info;
	if (!status)
		give_results(op);
	else if (status == -ERANGE && args->kind == KVL_OP_GET && args->length)
		*args->length = args->flags ? 0 : op->info.bytes;
	if (args->kind == KVL_OP_OBJECT_CLOSE) {
		free_handle(pool, args->object);
		args->object = NULL;
	}
	kvi_completion_finish(&op->completion, status, outcome_message(&op->outcome), 0);
	free_op(pool, op);
}
