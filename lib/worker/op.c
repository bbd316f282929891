/* SPDX-License-Identifier: Apache-2.0 */
#include "worker/op.h"

void kvi_op_pool_init(struct op_pool *pool, struct buffers *buffers)
{
	*pool = (struct op_pool){.buffers = buffers};
	kvi_slab_init(&pool->ops, sizeof(struct op));
	list_init(&pool->answered);
}

void kvi_op_pool_destroy(struct op_pool *pool)
{
	kvi_slab_destroy(&pool->ops);
	kvi_buffer_cache_destroy(&pool->row_maps);
}

/* Field by field, since clearing all of it would be a good part of a small op's cost. */
struct op *kvi_op_new(struct op_pool *pool, const struct kvl_op *args)
{
	struct op *op = slab_take(&pool->ops);

	if (!op)
		return NULL;
	memset(op, 0, offsetof(struct op, contributors));
	memset(&op->contributors, 0,
	       offsetof(struct op, staging) - offsetof(struct op, contributors));
	op->staging.region = NULL;
	op->args = *args;
	args->key->users++;
	return op;
}

void kvi_op_free(struct op_pool *pool, struct op *op)
{
	for (struct piece *piece = op->pieces, *next; piece; piece = next) {
		next = piece->next;
		piece_free(piece);
	}
	if (op->staging.region)
		kvi_staging_free(pool->buffers, &op->staging);
	if (op->row_map)
		kvi_buffer_cache_give(&pool->row_maps, op->row_map, op->row_map->size);
	if (op->src_buffer)
		op->src_buffer->users--;
	if (op->dst_buffer)
		op->dst_buffer->users--;
	op->args.key->users--;
	outcome_clear(&op->outcome);
	slab_give(&pool->ops, op);
}

int kvi_op_hold_buffers(struct op_pool *pool, struct op *op)
{
	const struct kvl_op *args = &op->args;
	int status = 0;

	if (args->src)
		status = kvi_buffers_find(pool->buffers, args->src, args->bytes, &op->src_buffer);
	if (args->dst == args->src)
		op->dst_buffer = op->src_buffer;
	else if (args->dst && !status)
		status = kvi_buffers_find(pool->buffers, args->dst, args->bytes, &op->dst_buffer);
	if (op->src_buffer)
		op->src_buffer->users++;
	if (op->dst_buffer)
		op->dst_buffer->users++;
	return status;
}

static size_t staged_bytes(const struct piece *piece, bool with_result)
{
	return round_up(with_result ? piece->sizes.held : piece->sizes.src, CACHE_LINE);
}

int kvi_op_stage(struct op_pool *pool, struct op *op, bool with_result)
{
	size_t total = CACHE_LINE;

	op_for_each_piece(piece, op)
		total += staged_bytes(piece, with_result);
	op->state = OP_AWAITS_STAGING;

	int status = kvi_staging_alloc(pool->buffers, total, &op->staging);

	op->state = OP_NEW;
	if (status)
		return status;

	char *next = op->staging.start;

	op_for_each_piece(piece, op) {
		piece->src = (struct piece_buffer){next, op->staging.region};
		next += staged_bytes(piece, with_result);
	}
	return 0;
}

void kvi_op_fence(const struct op_pool *pool, const struct op *op)
{
	kvi_buffers_fence(pool->buffers, buffer_region(op->src_buffer), NULL, 0);
	kvi_buffers_fence(pool->buffers, op->staging.region, NULL, 0);
	kvi_buffers_fence(pool->buffers, buffer_region(op->dst_buffer), op->args.dst,
			  op->args.bytes);
}
