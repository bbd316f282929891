/* Part of the wire target: what a peer may put into a link. */
#pragma once

#include "fuzz.h"

/*
 * An input says which end receives, then gives a number, and then the frames. The number is where
 * in the ring they start, or the size of the pieces in which the stream arrives.
 */
void fuzz_ring(struct bytes input);
void fuzz_stream(struct bytes input);

/* Valid until the next call. */
struct bytes frames_seed(bool at_lane);
