#include "wire/spec.h"

#include <stdio.h>

#include "base/error.h"

static int bad_field(const struct spec *spec, const char *field, uint32_t value, const char *wanted)
{
	return kvi_fail(-EINVAL, "key \"%s\": %s is %#x, but must be %s", spec->name, field, value,
			wanted);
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
	if (!dtype_valid(spec->dtype))
		return bad_field(spec, "dtype", spec->dtype, "one of enum kvl_dtype");
	if (spec->mode != KVL_MODE_SYNC && spec->mode != KVL_MODE_ASYNC)
		return bad_field(spec, "mode", spec->mode, "one of enum kvl_mode");
	if (spec->reduce != KVL_REDUCE_SUM && spec->reduce != KVL_REDUCE_MEAN)
		return bad_field(spec, "reduce", spec->reduce, "one of enum kvl_reduce");
	if (spec->update != KVL_UPDATE_ASSIGN && spec->update != KVL_UPDATE_ADD)
		return bad_field(spec, "update", spec->update, "one of enum kvl_update");
	if (spec->flags & ~KVL_KEY_NEEDS_INIT)
		return bad_field(spec, "flags", spec->flags, "0 or KVL_KEY_NEEDS_INIT");
	if (!spec->count || spec->count > MAX_VALUE_BYTES / dtype_size(spec->dtype))
		return kvi_fail(-EINVAL,
				"key \"%s\": count is %" PRIu64
				", but a value must have from one element to %s",
				spec->name, spec->count, kvi_bytes_text(MAX_VALUE_BYTES).text);
	return 0;
}

bool kvi_spec_equal(const struct spec *a, const struct spec *b)
{
	return memcmp(a, b, offsetof(struct spec, name)) == 0 && strcmp(a->name, b->name) == 0;
}

struct phrase kvi_spec_text(const struct spec *spec)
{
	struct phrase phrase;

	snprintf(phrase.text, sizeof(phrase.text), "%" PRIu64 " x %s, %s, %s, %s%s", spec->count,
		 dtype_name(spec->dtype), spec->mode == KVL_MODE_SYNC ? "sync" : "async",
		 spec->reduce == KVL_REDUCE_SUM ? "sum" : "mean",
		 spec->update == KVL_UPDATE_ASSIGN ? "assign" : "add",
		 spec->flags & KVL_KEY_NEEDS_INIT ? ", needs init" : "");
	return phrase;
}
