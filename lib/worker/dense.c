/* Ops on a range of a dense value. Lanes use the caller's own buffers, unless it is compressed. */
#include "worker/layout.h"

/* The range of the value that an op is about. */
static inline struct span op_range(const struct kvl_op *args)
{
	if (!op_is_on_state(args->kind))
		return (struct span){args->offset, args->bytes};

	uint64_t size = dtype_size(args->key->spec.dtype), wide = op_buffer_bytes(args, size);

	return (struct span){args->offset / wide * size, args->bytes / wide * size};
}

COLD static int check_state_range(const struct kvl_op *args)
{
	const struct spec *spec = &args->key->spec;
	uint64_t size = op_buffer_bytes(args, dtype_size(spec->dtype));

	if ((args->offset | args->bytes) % size || !spec_has_range(spec, op_range(args)))
		return kvi_fail(-EINVAL,
				"%" PRIu64 " bytes at offset %" PRIu64 " are not one or more whole "
				"elements of the state (%" PRIu64 " x f%d)",
				args->bytes, args->offset, spec->count, 8 * (int)size);
	return 0;
}

static int check_range(const struct kvl_op *args, bool whole)
{
	const struct spec *spec = &args->key->spec;

	if (args->ids)
		return kvi_fail(-EINVAL, "it has ids, but the key is no table");
	whole |= args->kind == KVL_OP_SET_ONCE;

	if (whole && args->bytes != spec_bytes(spec))
		return kvi_fail(-EINVAL,
				"the length is %" PRIu64 " bytes, but the value (%" PRIu64
				" x %s) has %" PRIu64,
				args->bytes, spec->count, dtype_name(spec->dtype),
				spec_bytes(spec));
	if (op_is_on_state(args->kind))
		return check_state_range(args);
	if (!spec_has_range(spec, (struct span){args->offset, args->bytes}))
		return kvi_fail(-EINVAL,
				"%" PRIu64 " bytes at offset %" PRIu64 " are not one or more whole "
				"elements of the value (%" PRIu64 " x %s, %" PRIu64 " bytes)",
				args->bytes, args->offset, spec->count, dtype_name(spec->dtype),
				spec_bytes(spec));
	return 0;
}

static bool make_residuals(struct kvl_key *key)
{
	bool has_rounds = key->spec.mode == KVL_MODE_SYNC;

	if (!key->residual)
		key->residual = calloc(key->spec.count, sizeof(float));
	if (!key->next_residual && has_rounds)
		key->next_residual = malloc(key->spec.count * sizeof(float));
	return key->residual && (key->next_residual || !has_rounds);
}

/* The piece that is one stripe's part of the range. False when memory runs out. */
static bool add_part(struct op_pool *pool, struct op *op, unsigned stripe, struct span range)
{
	const struct kvl_op *args = &op->args;
	struct span part = span_clip(range, args->key->stripes[stripe].span);
	struct piece *piece = op_add_piece(pool, op, stripe, range, part.bytes);
	size_t skipped = 0;

	if (!piece)
		return false;
	if (part.offset > range.offset && part.bytes)
		skipped = op_buffer_bytes(args, part.offset - range.offset);
	if (args->src)
		piece->src = (struct piece_buffer){(char *)args->src + skipped,
						   buffer_region(op->src_buffer)};
	if (args->dst)
		piece->dst = (struct piece_buffer){(char *)args->dst + skipped,
						   buffer_region(op->dst_buffer)};
	return true;
}

static int plan_range(struct op_pool *pool, struct op *op)
{
	const struct kvl_op *args = &op->args;
	struct kvl_key *key = args->key;
	const struct span range = op_range(args);
	unsigned first = 0, end = key->stripe_count;

	if (end > 1 && !op_writes(args->kind)) {
		first = key_find_stripe(key, range.offset, 0);
		end = key_find_stripe(key, range.offset + range.bytes - 1, first) + 1;
	}
	while (end > first)
		if (!add_part(pool, op, --end, range))
			return kvi_fail_memory("an op");
	if (key->spec.compression == KVL_COMPRESS_NONE || !op_is_push(args->kind) || !args->src)
		return 0;
	if (key->spec.compression == KVL_COMPRESS_2BIT && !make_residuals(key))
		return kvi_fail_memory("the residual of a compressed key");
	return kvi_op_stage(pool, op, false);
}

static void compress(const struct op *op, const struct sum_kernels *kernels)
{
	const struct kvl_key *key = op->args.key;
	float *next_residual = key->next_residual ? key->next_residual : key->residual;

	op_for_each_piece(piece, op) {
		struct span part = span_clip(piece->range, piece->stripe->span);
		size_t first = part.offset / sizeof(float), count = part.bytes / sizeof(float);

		if (!count)
			continue;

		const char *values = (const char *)op->args.src + (part.offset - op->args.offset);

		if (key->spec.compression == KVL_COMPRESS_BF16)
			kvi_sum_convert(kernels, piece->src.start, KVL_BF16, values, KVL_F32,
					count);
		else
			kvi_sum_pack_2bit(kernels, (uint8_t *)piece->src.start, values,
					  key->residual + first, next_residual + first,
					  key->spec.threshold, count);
	}
}

static void keep_residual(struct op *op)
{
	struct kvl_key *key = op->args.key;
	float *before = key->residual;

	if (!key->next_residual)
		return;
	if (op->args.bytes < spec_bytes(&key->spec)) {
		memcpy((char *)before + op->args.offset,
		       (char *)key->next_residual + op->args.offset, op->args.bytes);
		return;
	}
	key->residual = key->next_residual;
	key->next_residual = before;
}

const struct layout kvi_dense_layout = {
	.check = check_range,
	.plan = plan_range,
	.compress = compress,
	.finish = keep_residual,
};
