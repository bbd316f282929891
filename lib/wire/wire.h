/*
 * What all the formats share; docs/internals/protocol.md describes them. Everything on the wire is
 * a little-endian struct with no padding, and is copied out before it is checked.
 */
#pragma once

#include "base/util.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "kvlane needs a 64-bit little-endian machine"
#endif

#define WIRE_MAGIC UINT32_C(0x6e6c766b) /* "kvln" */
enum { WIRE_VERSION = 2 };

enum { ID_BYTES = 16, ADDRESS_TEXT = 64, REASON_MAX = 640 };

#define WIRE_SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), #type " changed on the wire")

/* A peer's failure status, made fit to return to a caller. */
static inline int wire_status(int32_t status)
{
	return status < 0 && status > -4096 && status != -EAGAIN ? status : -EPROTO;
}
