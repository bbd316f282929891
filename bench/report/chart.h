/* Charts in SVG. Their colours come from the style sheet, so that they follow the theme. */
#pragma once

#include "stats.h"
#include "support/json.h"

enum { CHART_WIDTH = 540, CHART_HEIGHT = 320 };
/* Where the data goes. */
enum { PLOT_LEFT = 70, PLOT_RIGHT = CHART_WIDTH - 24, PLOT_TOP = 36, PLOT_BOTTOM = 278 };

struct axis {
	double low, high;
	double step;     /* between ticks; 0 if it is logarithmic */
	double from, to; /* in pixels */
};

/* Upright axes with round ends. */
struct axis linear_axis(double most);
double axis_place(const struct axis *axis, double value);

/* Opens the <svg>, and draws the title and the upright axis. */
void chart_begin(FILE *out, const char *title, const struct axis *y, struct phrase (*show)(double));
void chart_label_x(FILE *out, double x, const char *label);
void chart_end(FILE *out, const char *x_name);
/* For a point or a bar whose data was wrong. */
void chart_cross(FILE *out, double x, double y);

enum metric { BANDWIDTH, LATENCY };

/* `all` is from series_select, and not empty. */
void draw_line_chart(FILE *out, const json_t *all, const char *x, enum metric metric,
		     const char *subject);

/* A piece of the series' line, 28 wide, around y = 0; for use within an <svg>. */
void draw_series_key(FILE *out, const json_t *series);
/* In HTML: the key, the name, and whether it is emulated. */
void draw_series_name(FILE *out, const json_t *series);
