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

void kvi_op_free(struct op_pool *pool, struct op *op)
{
	if (op->stage)
		kvi_stage_close(op->stage);
	for (struct piece *piece = op->pieces, *next; piece; piece = next) {
		next = piece->next;
		piece_free(piece);
	}
	if (op->staging.region)
		kvi_staging_free(pool->buffers, &op->staging);
	if (op->row_map)
		kvi_buffer_cache_give(&pool->row_maps, op->row_map, op->row_map->size);
	buffer_let_go(op->src_buffer);
	buffer_let_go(op->dst_buffer);
	op->args.key->users--;
	outcome_clear(&op->outcome);
	slab_give(&pool->ops, op);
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
	op->needs_finish = true;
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
