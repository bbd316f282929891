/* Chooses the records for a link: its groups in turn, and in each the most urgent first. */
#pragma once

#include "collective/state.h"

/* Sends until the link is full, or the other links and the incoming records should have a turn. */
void kvi_neighbor_send_some(struct collectives *collectives, struct neighbor *neighbor);
