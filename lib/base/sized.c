#include "base/sized.h"

#include "base/error.h"

/* More than this is garbage, and not to be read. */
enum { MAX_STRUCT_BYTES = 4096 };

int kvi_sized_check(uint32_t given, size_t least, const char *type)
{
	if (given >= least && given <= MAX_STRUCT_BYTES)
		return 0;
	return kvi_fail(-EINVAL, "the size field of a %s is %u: set it to sizeof(struct %s)", type,
			given, type);
}

int kvi_sized_copy(void *to, size_t size, size_t least, const void *from, const char *type)
{
	uint32_t given;

	memcpy(&given, from, sizeof(given));

	int status = kvi_sized_check(given, least, type);

	if (status)
		return status;
	for (size_t at = size; at < given; at++)
		if (((const char *)from)[at])
			return kvi_fail(-EINVAL,
					"a %s sets fields that kvlane %d.%d.%d doesn't have", type,
					KVL_VERSION_MAJOR, KVL_VERSION_MINOR, KVL_VERSION_PATCH);
	memset(to, 0, size);
	/* Structs grow by whole words, so a word that is cut short is missing. */
	memcpy(to, from, min_u64(size, given - given % 8));
	return 0;
}
