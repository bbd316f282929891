/* Draws runs that have passed the checks of document.h. */
#pragma once

#include "support/json.h"

void draw_page(FILE *out, json_t *runs);

/* Pushpull against size, as an SVG file of its own. */
bool has_main_plot(json_t *runs);
void draw_main_plot(FILE *out, json_t *runs);
