/*
 * The ordering of a lane's requests: it gathers rounds, and says when each op may start. It knows
 * nothing of links or slots, and calls nobody back. After any of these calls, send the replies in
 * `answered` and start what kvi_turn_next gives, until there is no more.
 */
#pragma once

#include "server/turn.h"

/* With no members yet. Close it whatever this returns; that frees the stripes and their stores. */
int kvi_ordering_open(struct ordering *ordering, unsigned workers, uint64_t stall_warning);
void kvi_ordering_close(struct ordering *ordering);

/* Takes over the store, unless it fails. */
int kvi_ordering_add_stripe(struct ordering *ordering, uint32_t key, struct store *store);
/* Gives the store back, if there is one. False if the stripe still has requests. */
bool kvi_ordering_remove_stripe(struct ordering *ordering, uint32_t key, struct store **store);
/* Refuses the key's requests that wait for others, and all that come later. */
void kvi_ordering_revoke(struct ordering *ordering, uint32_t key, unsigned dropper);

/* For the last of several requests in a round, returns when the one before it came; else 0. */
uint64_t kvi_ordering_admit(struct ordering *ordering, struct request *request);

/* While another thread loads the stores from a checkpoint, no op starts. */
void kvi_ordering_set_loading(struct ordering *ordering, bool loading);

/* The members number their rounds from 0 again, as a latecomer is admitted. */
void kvi_ordering_restart_rounds(struct ordering *ordering);
void kvi_ordering_add_member(struct ordering *ordering, unsigned rank);
/* In rounds, and under staleness bounds until its next push. */
void kvi_ordering_stop_waiting_for(struct ordering *ordering, unsigned rank);
/*
 * Answers a lost worker's requests that wait for others. If it may have tickets, which would then
 * never arrive, a new epoch begins.
 */
void kvi_ordering_evict(struct ordering *ordering, unsigned rank, bool may_have_tickets);
