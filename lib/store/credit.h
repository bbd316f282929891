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

struct account {
	uint64_t rows;     /* also those that requests under way have claimed */
	uint64_t expected; /* bytes of a write that it has announced */
};

struct credit {
	struct budget *budget;
	struct account *by_rank;
	unsigned workers;
	_Atomic uint64_t promised; /* all of their rows, for which the table has room */
};

/* Free it whatever this returns. */
int kvi_credit_init(struct credit *credit, const struct store_context *context);
void kvi_credit_free(struct credit *credit);

/* The lane will have to hold a write of so many bytes, until it has come or been withdrawn. */
int kvi_credit_expect(struct credit *credit, unsigned rank, uint64_t bytes);
void kvi_credit_expect_nothing(struct credit *credit, unsigned rank);

/* At most so much. It frees no memory. */
void kvi_credit_take_back(struct credit *credit, unsigned rank, uint64_t count);
/* From `least` to `most` rows, if the server can spare them. Returns how many, or else 0. */
uint64_t kvi_credit_offer(struct credit *credit, struct rows *rows, unsigned rank, uint64_t least,
			  uint64_t most);
/* Whether or not it can spare them. -ENOMEM if they don't fit. */
int kvi_credit_grant(struct credit *credit, struct rows *rows, unsigned rank, uint64_t count);
