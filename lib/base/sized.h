/* A caller's struct that begins with its size, and may be from another release's header. */
#pragma once

#include "base/util.h"
#include "kvlane.h"

/* The last field that each had in the release that brought it. */
#define FIRST_END_kvl_key_spec seed
#define FIRST_END_kvl_op ids
#define FIRST_END_kvl_updater epsilon
#define FIRST_END_kvl_envelope on_done
#define FIRST_END_kvl_link_counters waited_ns
#define FIRST_END_kvl_host address
#define FIRST_END_kvl_link_end counters
#define FIRST_END_kvl_export_info step

#define first_size(type)                                                                           \
	(offsetof(struct type, FIRST_END_##type) + sizeof((struct type){0}.FIRST_END_##type))

/* Fields that the caller's struct lacks become zero. Those that ours lacks must be zero. */
#define sized_copy(type, to, from)                                                                 \
	kvi_sized_copy(to, sizeof(struct type), first_size(type), from, #type)
int kvi_sized_copy(void *to, size_t size, size_t least, const void *from, const char *type);

#define sized_check(type, given) kvi_sized_check(given, first_size(type), #type)
int kvi_sized_check(uint32_t given, size_t least, const char *type);
