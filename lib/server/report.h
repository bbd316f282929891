/* What a lane says of itself: to the log when a key stalls, and to an inspector that asks. */
#pragma once

#include "server/peer.h"
#include "server/stripe.h"

/* Reports a stall if one is due, and returns when to look again. */
uint64_t kvi_report_stalls(struct control_client *control, struct ordering *ordering);

struct report_link kvi_report_link(const struct peer *peer, unsigned lane);
void kvi_report_lane(const struct peers *peers, struct ordering *ordering,
		     struct kvl_object_usage usage, unsigned lane, uint32_t query);
