/* The job's secret, and the caller's side of the handshake. net/acceptor.h is the listener's. */
#pragma once

#include "base/log.h"
#include "net/socket.h"
#include "wire/handshake.h"

struct secret {
	uint8_t key[32];
	bool guards; /* false with no token: the key is then one that everybody knows */
};

int kvi_token_path(const struct options *options, char path[PATH_BYTES]);
/* Fills options->token from the token file, if it is empty and there is such a file. */
int kvi_token_load(struct options *options, const struct logger *logger);
/* Makes a token up. */
void kvi_token_invent(char token[TOKEN_MAX]);

void kvi_secret_from_token(const struct options *options, struct secret *secret);
/* For one job's lanes, so that nodes of another job with the same token can't reach them. */
void kvi_secret_for_job(const struct secret *secret, const uint8_t job_id[ID_BYTES],
			struct secret *derived);

/* -EACCES, with the remedy, if listening there would let anybody in unasked. */
int kvi_auth_check_listener(const struct options *options, const struct secret *secret,
			    const struct address *address);
/* The same for a launcher's job on several hosts, so that every rank fails at once. */
int kvi_auth_check_hosts(const struct options *options);

enum prover { PROVER_CALLER, PROVER_LISTENER };

void kvi_auth_proof(const struct secret *secret, enum prover prover,
		    const struct challenge *challenge, const struct response *response,
		    uint8_t proof[PROOF_BYTES]);

/*
 * Connects, proves the secret, checks the listener's proof and sends the greeting. Returns the
 * socket; -EACCES if the secrets differ, and -EPROTO if something else listens there.
 */
int kvi_auth_dial_from(const struct address *source, const struct address *address,
		       const struct secret *secret, const void *greeting, size_t greeting_bytes,
		       uint64_t deadline);

static inline int kvi_auth_dial(const struct address *address, const struct secret *secret,
				const void *greeting, size_t greeting_bytes, uint64_t deadline)
{
	return kvi_auth_dial_from(NULL, address, secret, greeting, greeting_bytes, deadline);
}
