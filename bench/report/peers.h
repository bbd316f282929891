/* The program that runs kvlane in turns with its peers: bench/peers/compare. */
#pragma once

#include "support/json.h"
#include "support/words.h"

/* `self` is this executable. An error says where it should have been. */
int peers_check(const char *self);
void peers_add_command(struct words *command, const char *self, bool quick);

/* If the line that it printed is the one with the peers' versions, copies them to the run. */
bool peers_take_versions(json_t *run, json_t *line);
