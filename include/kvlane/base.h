/* SPDX-License-Identifier: Apache-2.0 */
/* Handles, errors and the version. */
#ifndef KVLANE_BASE_H
#define KVLANE_BASE_H

#include <stddef.h>
#include <stdint.h>

#define KVL_VERSION_MAJOR 0
#define KVL_VERSION_MINOR 2
#define KVL_VERSION_PATCH 0

#ifdef __cplusplus
#define KVL_API extern "C" __attribute__((visibility("default")))
#else
#define KVL_API __attribute__((visibility("default")))
#endif

typedef struct kvl_node kvl_node;
typedef struct kvl_key kvl_key;
typedef struct kvl_group kvl_group;
typedef struct kvl_object kvl_object;
typedef struct kvl_queue kvl_queue;
typedef struct kvl_kept kvl_kept;
typedef uint64_t kvl_request; /* never 0; a stale one is an error, not a crash */

/* The message of this thread's last failed call; valid until its next call. Never NULL. */
KVL_API const char *kvl_error(void);

/* The version of the library that is running, such as "0.2.0". */
KVL_API const char *kvl_version(void);

#endif
