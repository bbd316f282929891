/* Compares the pairs that `kvlane-bench links` has measured, and prints them. */
#pragma once

#include "links_pair.h"

int pairs_print(const struct pair *pairs, size_t count, bool json);
