/* Checks what a worker sends. Nothing later need doubt a request. Both give -EPROTO. */
#pragma once

#include "server/peer.h"
#include "server/stripe.h"

/* Fills in a request from a worker's record: its stripe, its sizes and its inline charge. */
int kvi_intake_check(const struct ordering *ordering, struct peer *peer,
		     const struct record *record, struct request *request);
/* Once a buffered request is whole. */
int kvi_intake_check_input(struct request *request);
