/*
 * How every connection begins. Each side proves that it has the secret by a keyed hash of both
 * sides' fresh nonces, so the secret never travels and a recording is of no use.
 */
#pragma once

#include "wire/wire.h"

enum { NONCE_BYTES = 32, PROOF_BYTES = 32 };

/* The same in every version, so that two versions can name each other. */
struct preamble {
	uint32_t magic, version;
};

/* From the listener, first. */
struct challenge {
	struct preamble preamble;
	uint8_t nonce[NONCE_BYTES];
};
WIRE_SIZE(struct challenge, 40);

struct response {
	struct preamble preamble;
	uint8_t nonce[NONCE_BYTES];
	uint8_t proof[PROOF_BYTES];
};
WIRE_SIZE(struct response, 72);

/* From the listener; if it accepts, the caller's greeting follows. */
struct verdict {
	uint32_t accepted;
	uint8_t proof[PROOF_BYTES];
};
WIRE_SIZE(struct verdict, 36);
