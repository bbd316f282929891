/*
 * `kvlane doctor --agent`: what a doctor with -H runs on each host. It answers each line of JSON on
 * its input with one on its output, and ends with its input. Both ends are of one version.
 *
 *   {"examine": {timeout, token, variables}}  ->  {findings, address, devices, roce, fingerprint,
 *                                                  ready}
 *   {"route": [the other hosts' roce, ...]}   ->  {findings}
 *   {"knock": {address, port}}                ->  {error, message}
 *   {"serve": [{link, device, toward}, ...]}  ->  {"outcomes": [...]}
 *   {"work": [{link, address, port}, ...]}    ->  {"outcomes": [...]}
 *
 * An outcome is {error, stage, message, address, port}. Servers last until the next "serve". Every
 * step has its own time limit, so an agent need only show that it lives: by a space each second.
 */
#pragma once

#include "support/base.h"

#define AGENT_FLAG "--agent"

enum { MAX_TRIALS = 8 }; /* in one request */

/* Returns the exit status. */
int answer_requests(void);
