/*
 * A table's digest is the sum of a hash of each row, so it depends on neither their order nor the
 * sharding, and follows from the digest before a change and the rows that changed.
 */
#pragma once

#include <sodium.h>
#include <stdint.h>
#include <string.h>

static inline uint64_t row_digest(uint64_t id, const void *row, size_t bytes)
{
	unsigned char key[crypto_shorthash_siphash24_KEYBYTES] = {0};
	uint64_t hash;

	memcpy(key, &id, sizeof(id));
	crypto_shorthash_siphash24((unsigned char *)&hash, row, bytes, key);
	return hash;
}
