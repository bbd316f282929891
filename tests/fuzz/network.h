/*
 * Workers in one process, with the real lib/collective over a stand-in for its mesh. A record stays
 * on its way until the caller delivers it, and can be tampered with meanwhile.
 */
#pragma once

#include "collective/collective.h"
#include "fuzz.h"

enum { WORKERS = 4 };

/* Workers r and r + 1 are on different hosts if bit r of `borders` is set. */
void network_open(unsigned borders, size_t ring_bytes);
/* Ends the ops that are pending. */
void network_close(void);
struct collectives *network_worker(unsigned rank);

/* Each of these is false if there was nothing to do. */
bool network_advance(unsigned rank);
/* Makes the link, if an end wants it, or else delivers one record. */
bool network_deliver(unsigned from, unsigned to);

void network_kill(unsigned rank);
/* Changes, cuts, repeats or drops the next record, as the input says. */
void network_tamper(unsigned from, unsigned to, struct bytes *input);
bool network_was_tampered_with(void);
