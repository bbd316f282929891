/* When a stripe's ops may start: first values, staleness, tickets, fences and turns. */
#pragma once

#include "server/stripe.h"

/*
 * The next op that may start, or NULL. Start it, and end it too if it needs no time, before the
 * next call: what follows it may depend on that. It may also add to `answered`.
 */
struct op *kvi_turn_next(struct ordering *ordering);
/* Frees an op that has run. `whole` is false if a lost worker's input to it was cut short. */
void kvi_turn_end(struct ordering *ordering, struct op *op, bool whole);
/* From before a sync op ends, while a link may still read its result: no write starts. */
void kvi_turn_lend(struct stripe *stripe);
void kvi_turn_take_back(struct ordering *ordering, struct stripe *stripe);
/* Lets go the pulls that have lingered for long enough. Returns when to call it again. */
uint64_t kvi_turn_expire_lingering(struct ordering *ordering);

/* Makes an op of these requests, for kvi_turn_next to look at. */
void kvi_turn_request(struct ordering *ordering, struct stripe *stripe, struct list *requests,
		      bool is_round);
/* What held ops wait for may have changed. */
void kvi_turn_retry(struct ordering *ordering, struct stripe *stripe);
/* Frees a held op, whose requests have been taken from it. */
void kvi_turn_withdraw(struct ordering *ordering, struct op *op);

/* The member with the fewest pushes to a stripe of bounded staleness; `member` among equals. */
unsigned kvi_turn_slowest_member(const struct ordering *ordering, const struct stripe *stripe,
				 unsigned member);
void kvi_turn_level_with_slowest(const struct ordering *ordering, struct stripe *stripe,
				 unsigned rank);
