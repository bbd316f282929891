/* What comes under each of the page's headings, and the style sheets. */
#pragma once

#include "chart.h"
#include "document.h"
#include "markup.h"

void draw_headlines(FILE *out, json_t *runs);
void draw_peers(FILE *out, json_t *runs);
void draw_sizes(FILE *out, json_t *runs);
void draw_own_job(FILE *out, json_t *runs);
void draw_workers(FILE *out, json_t *runs);
void draw_lanes(FILE *out, json_t *runs);
void draw_kernels(FILE *out, json_t *runs);
void draw_hosts(FILE *out, json_t *runs);

/* "name value, name value", from an object of strings. */
void draw_pairs(FILE *out, json_t *object, const char *between, const char *separator);

/* The colours, in a light and a dark theme, and the look of the charts. */
extern const char chart_style[];
/* What the page needs besides. */
extern const char page_style[];
