/*
 * A message between two nodes is one or more segments. The first has the header, a length for each
 * part, and the parts that travel with it; each part that doesn't is a segment of its own.
 */
#pragma once

#include "wire/wire.h"

enum message_type { MESSAGE_REQUEST = 1, MESSAGE_REPLY, MESSAGE_CREDIT };

enum { MAX_PARTS = 1024, PART_ALIGNMENT = 16 };
#define PART_APART (UINT64_C(1) << 63) /* in a part's length */

struct message_header {
	uint32_t type;
	int32_t status; /* of a reply; if not 0, its one part says why */
	uint64_t id;    /* the requester's */
	uint64_t tag;
	uint32_t part_count;
	uint32_t reserved;
	uint64_t request_credit, reply_credit; /* MESSAGE_CREDIT: bytes that have been dealt with */
};
WIRE_SIZE(struct message_header, 48);

/* Returns the first segment, to be freed, or NULL. Parts of `apart_from` bytes or more are left
 * out. */
char *kvi_message_encode(const struct message_header *header, const struct kvl_part *parts,
			 size_t apart_from, size_t *bytes);

/* Checks a first segment, and copies its header out. */
int kvi_message_decode(const char *head, size_t bytes, struct message_header *header);
/* Of a checked one. Parts that are apart get NULL for their data. */
void kvi_message_parts(const char *head, uint32_t count, struct kvl_part *parts);

/*
 * The tags of the library's own requests, from a worker to a server: their parts, and the reply's.
 * A folder or a generation is followed by the name of the one key to restore, or "".
 */
enum system_tag {
	SYSTEM_FIND_UPDATER = 1, /* an updater */
	SYSTEM_BEGIN_SAVE,       /* a folder: a draft */
	SYSTEM_WRITE,            /* a draft, and all servers' striped versions: a report */
	SYSTEM_WRITE_CHANGES,    /* likewise */
	SYSTEM_COMMIT,           /* a draft, the reports in a row, and the blob: as SYSTEM_PRUNE */
	SYSTEM_DISCARD,          /* a draft */
	SYSTEM_OPEN,             /* a folder: a generation, and its keys' names one after another */
	SYSTEM_CHECK,     /* a generation: a byte for each key, 1 if the server has a stripe */
	SYSTEM_READ_BLOB, /* a folder: the blob of the generation that is open */
	SYSTEM_LOAD,      /* a folder; loads the generation that is open */
	SYSTEM_LINK_INFO, /* a lane's u32 index: a struct link_info of its link to the sender */
	SYSTEM_VERIFY,    /* a generation; checks this server's share of its files */
	SYSTEM_PRUNE,     /* an i32, the status of that: the next generation to verify, or "" */
	SYSTEM_PEEK_BLOB, /* a folder: the blob of its newest generation */
	SYSTEM_CLOSE,     /* a folder; gives up the generation that is open */

	/* See server/object_save.h and server/object_restore.h. */
	SYSTEM_HOLD,     /* nothing; comes before the next */
	SYSTEM_SNAPSHOT, /* a draft, and the lanes: striped versions; comes before SYSTEM_WRITE */
	SYSTEM_RELEASE,  /* nothing; comes after that, or after a failure */
	SYSTEM_STAGE,    /* a random u64, and the lanes; comes after SYSTEM_CHECK */
	SYSTEM_PLACE,    /* nothing; comes before SYSTEM_LOAD */
};

/* Only workers know the job's lanes, so the leader of a checkpoint lists them in order. */
struct listed_lane {
	uint32_t server, weight;
};
WIRE_SIZE(struct listed_lane, 8);

/* A version that is being saved, and has stripes away from its home lane. */
struct striped_version {
	uint64_t id, bytes, home;
};
WIRE_SIZE(struct striped_version, 24);
