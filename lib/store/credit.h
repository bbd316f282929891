/*
 * Room for new rows, promised to workers in advance. Lanes never talk to each other, so a write can
 * be refused whole only before any of them has it. A worker therefore sends one only when it has
 * credit on every stripe, and asks for that if it must.
 *
 * While the server has plenty of memory, a write gets back the credit that it spent, and so nobody
 * has to ask again. When it has little, each write asks, and gets just what its new ids need.
 */
#pragma once

#include "store/rows.h"

struct credit {
	uint32_t *by_rank;         /* in rows, also those that requests under way have claimed */
	_Atomic uint64_t promised; /* their sum, for which the rows have room */
};

/* Free it whatever this returns. */
int kvi_credit_init(struct credit *credit, unsigned workers);
void kvi_credit_free(struct credit *credit);

/* At most so much. It frees no memory. */
void kvi_credit_take_back(struct credit *credit, unsigned rank, uint64_t count);
/* From `least` to `most` rows, if the server can spare them. Returns how many, or else 0. */
uint64_t kvi_credit_offer(struct credit *credit, struct rows *rows, unsigned rank, uint64_t least,
			  uint64_t most);
/* Whether or not it can spare them. -ENOMEM if they don't fit. */
int kvi_credit_grant(struct credit *credit, struct rows *rows, unsigned rank, uint64_t count);
