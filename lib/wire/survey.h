/* What one end of a link knows of the network under it, for `kvlane-bench links`. */
#pragma once

#include "wire/wire.h"

enum { SURVEY_NAME_TEXT = 64, COUNTER_NAME_TEXT = 40, MAX_SURVEY_COUNTERS = 24 };

struct survey_counter {
	char name[COUNTER_NAME_TEXT]; /* the kernel's */
	uint64_t value;
	uint32_t is_retry; /* this end sent something again; the others are signs of why */
	uint32_t reserved;
};

/* Whatever is unknown, or has no meaning on shm, is zero. */
struct survey {
	char host[SURVEY_NAME_TEXT];
	char address[ADDRESS_TEXT];
	char device[SURVEY_NAME_TEXT]; /* "eth0", or "mlx5_0:1" with the port */
	uint32_t megabits, mtu;
	uint32_t emulated; /* the device is Soft-RoCE */
	uint32_t counter_count;
	struct survey_counter counters[MAX_SURVEY_COUNTERS];
};
WIRE_SIZE(struct survey, 1552);

/* Makes one that came from a peer safe to use. */
void kvi_survey_sanitize(struct survey *survey);
