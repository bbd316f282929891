/* Where a reduction's result goes, and how it is made: what a store tells the engine. */
#pragma once

#include "sum/sum.h"

struct region;

struct sink {
	char *memory;
	const struct region *region; /* that holds it; NULL if no link can reach it */

	/* A copy is a sum of one input of KVL_U8, which keeps even a NaN's bits. */
	uint32_t dtype;
	uint32_t compression; /* of the inputs; 0 if they are plain */
	float threshold;
	bool mean;

	/*
	 * Optional: the result updates the memory from `offset` on, and doesn't just replace it.
	 * Gets the last pass with its inputs. The engine adds outputs, and runs it if it has any.
	 */
	void (*aim)(const struct sink *sink, uint64_t offset, struct update *scratch,
		    struct sum_pass *pass);
	/* Optional: called once those bytes of the memory are written. */
	void (*written)(const struct sink *sink, uint64_t offset, size_t bytes);
	void *owner;
	uint64_t step; /* the owner's */
};
