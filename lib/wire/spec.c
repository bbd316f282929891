#include "wire/spec.h"

#include <math.h>
#include <stdio.h>

#include "base/error.h"

static int bad_field(const struct spec *spec, const char *field, uint32_t value, const char *wanted)
{
	return kvi_fail(-EINVAL, "key \"%s\": %s is %#x, but must be %s", spec->name, field, value,
			wanted);
}

/* Settings that make sense only together with others. Returns what is wrong, or NULL. */
static const char *conflict(const struct spec *spec)
{
	bool table = spec_is_table(spec);
	bool two_bit = spec->compression == KVL_COMPRESS_2BIT;

	if (spec->flags & KVL_KEY_MASTER_COPY && dtype_size(spec->dtype) != 2)
		return "only f16 and bf16 keys can have a master copy";
	if (spec->staleness && spec->mode != KVL_MODE_ASYNC)
		return "staleness is for async keys";
	if (spec->compression != KVL_COMPRESS_NONE && (spec->dtype != KVL_F32 || table))
		return "compression is for f32 keys that are no tables";
	if (two_bit ? !(spec->threshold > 0 && isfinite(spec->threshold)) : spec->threshold != 0)
		return "threshold is for KVL_COMPRESS_2BIT, and must be above 0";
	if (table && spec->flags & KVL_KEY_NEEDS_INIT)
		return "a table's rows have initial values, so KVL_KEY_NEEDS_INIT doesn't apply";
	if (table && spec_bytes(spec) > MAX_ROW_BYTES)
		return "count is a row's width, and a row can have at most 256 KiB";
	if ((spec->init_range != 0 || spec->seed) && !(table && dtype_is_float(spec->dtype)))
		return "init_range and seed are for floating-point tables";
	if (!(spec->init_range >= 0 && isfinite(spec->init_range)))
		return "init_range must be 0 or more";
	if ((spec->expire_after || spec->admit_after) && !table)
		return "expire_after and admit_after are for tables";
	if (spec->expire_after > MAX_EXPIRE_AFTER)
		return "expire_after can be at most 2^30 steps";
	return spec->admit_after == 1 ? "admit_after is 1, which travels as 0" : NULL;
}

int kvi_spec_check(const struct spec *spec)
{
	size_t length = strnlen(spec->name, sizeof(spec->name));

	if (!length || length > KEY_NAME_MAX)
		return kvi_fail(-EINVAL, "a key's name must have 1 to %d bytes", KEY_NAME_MAX);
	for (size_t i = 0; i < length; i++)
		if ((unsigned char)spec->name[i] < ' ' || spec->name[i] == 0x7f)
			return kvi_fail(-EINVAL,
					"a key's name has a control character after \"%.*s\"",
					(int)i, spec->name);
	if (!kvi_text_is_name(spec->name, sizeof(spec->name)))
		return kvi_fail(-EINVAL, "the name of key \"%s\" is not UTF-8", spec->name);
	if (!dtype_valid(spec->dtype))
		return bad_field(spec, "dtype", spec->dtype, "one of enum kvl_dtype");
	if (spec->mode != KVL_MODE_SYNC && spec->mode != KVL_MODE_ASYNC)
		return bad_field(spec, "mode", spec->mode, "one of enum kvl_mode");
	if (spec->reduce != KVL_REDUCE_SUM && spec->reduce != KVL_REDUCE_MEAN)
		return bad_field(
			spec, "reduce", spec->reduce,
			"KVL_REDUCE_SUM or KVL_REDUCE_MEAN; the others are for collectives");
	if (spec->update != KVL_UPDATE_ASSIGN && spec->update != KVL_UPDATE_ADD)
		return bad_field(
			spec, "update", spec->update,
			"KVL_UPDATE_ASSIGN or KVL_UPDATE_ADD; kvl_set_updater sets the others");
	if (spec->compression < KVL_COMPRESS_NONE || spec->compression > KVL_COMPRESS_BF16)
		return bad_field(spec, "compression", spec->compression,
				 "one of enum kvl_compression");
	if (spec->flags &
	    ~(KVL_KEY_NEEDS_INIT | KVL_KEY_MASTER_COPY | KVL_KEY_TABLE | KVL_KEY_UNEVEN))
		return bad_field(spec, "flags", spec->flags, "made of the KVL_KEY_ flags");
	if (!spec->count || spec->count > MAX_VALUE_BYTES / dtype_size(spec->dtype))
		return kvi_fail(-EINVAL,
				"key \"%s\": count is %" PRIu64
				", but a value must have from one element to %s",
				spec->name, spec->count, kvi_bytes_text(MAX_VALUE_BYTES).text);
	if (!kvi_shape_holds(spec->shape, spec->count))
		return kvi_fail(
			-EINVAL,
			"key \"%s\": the sizes of its shape don't multiply to its count, %" PRIu64,
			spec->name, spec->count);
	return conflict(spec) ? kvi_fail(-EINVAL, "key \"%s\": %s", spec->name, conflict(spec)) : 0;
}

bool kvi_spec_equal(const struct spec *a, const struct spec *b)
{
	return memcmp(a, b, offsetof(struct spec, name)) == 0 && strcmp(a->name, b->name) == 0 &&
	       kvi_shapes_agree(a->shape, b->shape);
}

struct phrase kvi_spec_text(const struct spec *spec)
{
	struct phrase phrase;

	snprintf(phrase.text, sizeof(phrase.text), "%" PRIu64 " x %s, %s, %s, %s%s", spec->count,
		 dtype_name(spec->dtype), spec->mode == KVL_MODE_SYNC ? "sync" : "async",
		 spec->reduce == KVL_REDUCE_SUM ? "sum" : "mean",
		 spec->update == KVL_UPDATE_ASSIGN ? "assign" : "add",
		 spec->flags & KVL_KEY_NEEDS_INIT ? ", needs init" : "");

	char *text = phrase.text;

	if (strchr(spec->shape, ',') || strcmp(spec->shape, "[]") == 0)
		kvi_text_append(text, sizeof(phrase.text), ", shape %s", spec->shape);
	if (spec->flags & KVL_KEY_UNEVEN)
		kvi_text_append(text, sizeof(phrase.text), ", uneven");
	if (spec->flags & KVL_KEY_MASTER_COPY)
		kvi_text_append(text, sizeof(phrase.text), ", master copy");
	if (spec->staleness)
		kvi_text_append(text, sizeof(phrase.text), ", staleness %u", spec->staleness);
	if (spec->compression == KVL_COMPRESS_2BIT)
		kvi_text_append(text, sizeof(phrase.text), ", 2-bit at %g", spec->threshold);
	if (spec->compression == KVL_COMPRESS_BF16)
		kvi_text_append(text, sizeof(phrase.text), ", sent as bf16");
	if (spec_is_table(spec))
		kvi_text_append(text, sizeof(phrase.text),
				", table (init_range %g, seed %" PRIu64 ")", spec->init_range,
				spec->seed);
	if (spec->expire_after)
		kvi_text_append(text, sizeof(phrase.text), ", expire_after %u", spec->expire_after);
	if (spec->admit_after)
		kvi_text_append(text, sizeof(phrase.text), ", admit_after %u", spec->admit_after);
	return phrase;
}
