#include "chart.h"

#include <math.h>

#include "document.h"
#include "markup.h"
#include "series.h"

enum { COLOURS = 7, MAX_TICKS = 8, FEW_DECADES = 4, LABEL_ROOM = 42 };

/* Beyond this spread, a linear axis would flatten the slowest series. */
#define WIDEST_LINEAR 30

struct axis linear_axis(double most)
{
	double decade = pow(10, floor(log10(most / 5))), step = decade;

	if (most / step > 6)
		step = 2 * decade;
	if (most / step > 6)
		step = 5 * decade;
	if (most / step > 6)
		step = 10 * decade;
	return (struct axis){0, ceil(most / step) * step, step, PLOT_BOTTOM, PLOT_TOP};
}

static struct axis log_axis(double least, double most)
{
	double low = floor(log10(least)), high = fmax(ceil(log10(most)), low + 1);

	return (struct axis){pow(10, low), pow(10, high), 0, PLOT_BOTTOM, PLOT_TOP};
}

double axis_place(const struct axis *axis, double value)
{
	double share = 0.5;

	if (axis->step)
		share = value / axis->high;
	else if (axis->high > axis->low)
		share = log(value / axis->low) / log(axis->high / axis->low);
	return axis->from + fmin(fmax(share, 0), 1) * (axis->to - axis->from);
}

static void draw_gridline(FILE *out, const char *class, double y)
{
	fprintf(out, "<path class=\"%s\" d=\"M%d %.1fH%d\"/>", class, PLOT_LEFT, y, PLOT_RIGHT);
}

void chart_begin(FILE *out, const char *title, const struct axis *y, struct phrase (*show)(double))
{
	int ticks = (int)lround(y->step ? y->high / y->step : log10(y->high / y->low));

	fprintf(out, "<svg class=\"chart\" role=\"img\" viewBox=\"0 0 %d %d\" aria-label=\"",
		CHART_WIDTH, CHART_HEIGHT);
	put_text(out, "%s", title);
	fputs("\">", out);
	put_element(out, "text class=\"title\" x=\"4\" y=\"18\"", "%s", title);
	for (int tick = 0; tick <= ticks; tick += 1 + (ticks - 1) / MAX_TICKS) {
		double value = y->step ? tick * y->step : y->low * pow(10, tick);

		draw_gridline(out, tick ? "grid" : "axis", axis_place(y, value));
		fprintf(out, "<text class=\"end\" x=\"%d\" y=\"%.1f\">%s</text>\n", PLOT_LEFT - 8,
			axis_place(y, value) + 4, value ? without_zeros(show(value)).text : "0");
		for (int times = 2; !y->step && tick < ticks && ticks <= FEW_DECADES && times < 10;
		     times++)
			draw_gridline(out, "grid minor", axis_place(y, value * times));
	}
}

void chart_label_x(FILE *out, double x, const char *label)
{
	fprintf(out, "<path class=\"axis\" d=\"M%.1f %dv4\"/>", x, PLOT_BOTTOM);
	fprintf(out, "<text class=\"middle\" x=\"%.1f\" y=\"%d\">", x, PLOT_BOTTOM + 18);
	put_text(out, "%s", label);
	fputs("</text>\n", out);
}

void chart_end(FILE *out, const char *x_name)
{
	fprintf(out, "<text class=\"middle\" x=\"%d\" y=\"%d\">%s</text></svg>\n",
		(PLOT_LEFT + PLOT_RIGHT) / 2, CHART_HEIGHT - 5, x_name);
}

void chart_cross(FILE *out, double x, double y)
{
	fprintf(out, "<text class=\"wrong middle\" x=\"%.1f\" y=\"%.1f\">✗</text>", x, y - 6);
}

/* ---- Lines ---------------------------------------------------------------------------------- */

static void open_series(FILE *out, const json_t *series)
{
	fprintf(out, "<g class=\"c%d%s\">", (int)number_at(series, "look") % COLOURS,
		flag_at(series, "emulated") ? " emulated" : "");
}

/* Leaves the element open, for a <title>. */
static void open_mark(FILE *out, const json_t *series, double x, double y)
{
	static const char *const shapes[] = {
		"m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0z",
		"m-3-3h6v6h-6z",
		"m0-4l4 7h-8z",
		"m0-4.5l4 4.5-4 4.5-4-4.5z",
		"m0 4l4-7h-8z",
		"m4 0l-7 4v-8z",
	};

	fprintf(out, "<path class=\"mark\" d=\"M%.1f %.1f%s\">", x, y,
		shapes[(size_t)number_at(series, "look") % ARRAY_SIZE(shapes)]);
}

void draw_series_key(FILE *out, const json_t *series)
{
	open_series(out, series);
	fputs("<path class=\"line\" d=\"M0 0h28\"/>", out);
	open_mark(out, series, 14, 0);
	fputs("</path></g>", out);
}

void draw_series_name(FILE *out, const json_t *series)
{
	fputs("<svg class=\"key\" width=\"28\" height=\"12\" viewBox=\"0 -6 28 12\">", out);
	draw_series_key(out, series);
	fputs("</svg>", out);
	put_element(out, "b", "%s", text_at(series, "name"));
	put_emulated_tag(out, series);
}

struct plot {
	FILE *out;
	const char *x_field, *field, *upper_field; /* a band lies between the last two */
	struct phrase (*show)(double);
	struct axis x, y;
};

static void trace(const struct plot *plot, const json_t *rows, const char *field, bool backwards)
{
	size_t count = json_array_size(rows);

	for (size_t i = 0; i < count; i++) {
		const json_t *row = json_array_get(rows, backwards ? count - 1 - i : i);

		fprintf(plot->out, "%.1f,%.1f ",
			axis_place(&plot->x, number_at(row, plot->x_field)),
			axis_place(&plot->y, number_at(row, field)));
	}
}

static void draw_series(const struct plot *plot, const json_t *series)
{
	const json_t *rows = json_object_get(series, "rows"), *row;
	FILE *out = plot->out;

	open_series(out, series);
	if (plot->upper_field != plot->field) {
		fputs("<polygon class=\"band\" points=\"", out);
		trace(plot, rows, plot->field, false);
		trace(plot, rows, plot->upper_field, true);
		fputs("\"/><polyline class=\"line upper\" points=\"", out);
		trace(plot, rows, plot->upper_field, false);
		fputs("\"/>", out);
	}
	fputs("<polyline class=\"line\" points=\"", out);
	trace(plot, rows, plot->field, false);
	fputs("\"/>\n", out);
	for_each_item(row, rows) {
		double at = number_at(row, plot->x_field), value = number_at(row, plot->field);
		double x = axis_place(&plot->x, at), y = axis_place(&plot->y, value);

		open_mark(out, series, x, y);
		put_element(out, "title", "%s at %s: %s%s", text_at(series, "name"),
			    show_x(plot->x_field, at).text, plot->show(value).text,
			    flag_at(row, "emulated") ? " (emulated)" : "");
		fputs("</path>\n", out);
		if (!flag_at(row, "verified"))
			chart_cross(out, x, y);
	}
	fputs("</g>", out);
}

static void choose_axes(struct plot *plot, const json_t *all, enum metric metric)
{
	double least = INFINITY, most = 0;
	const json_t *series, *row;

	plot->x = (struct axis){INFINITY, 0, 0, PLOT_LEFT + 12, PLOT_RIGHT - 6};
	for_each_item(series, all) {
		for_each_item(row, json_object_get(series, "rows")) {
			plot->x.low = fmin(plot->x.low, number_at(row, plot->x_field));
			plot->x.high = fmax(plot->x.high, number_at(row, plot->x_field));
			least = fmin(least, number_at(row, plot->field));
			most = fmax(most, fmax(number_at(row, plot->field),
					       number_at(row, plot->upper_field)));
		}
	}
	plot->y = metric == LATENCY || most / least > WIDEST_LINEAR ? log_axis(least, most)
								    : linear_axis(most);
}

/* At the sweep's sizes or at powers of two, as many as have room, and at the end. */
static void label_x_axis(const struct plot *plot)
{
	bool by_size = !strcmp(plot->x_field, "size");
	double last = -INFINITY, end = axis_place(&plot->x, plot->x.high);

	for (size_t i = 0; by_size ? sweep_size(i) : i < 16; i++) {
		double value = by_size ? (double)sweep_size(i) : ldexp(1, (int)i);
		double x = axis_place(&plot->x, value);

		if (value < plot->x.low || x - last < LABEL_ROOM || end - x < LABEL_ROOM)
			continue;
		chart_label_x(plot->out, x, show_x(plot->x_field, value).text);
		last = x;
	}
	chart_label_x(plot->out, end, show_x(plot->x_field, plot->x.high).text);
}

void draw_line_chart(FILE *out, const json_t *all, const char *x, enum metric metric,
		     const char *subject)
{
	struct plot plot = {out, x, "median_us", "p99_us", .show = show_time};
	const json_t *series;

	if (metric == BANDWIDTH) {
		plot.field = plot.upper_field = "bytes_per_second";
		plot.show = format_rate;
	}

	const struct phrase title = phrase_of(
		"%s: %s", subject,
		metric == BANDWIDTH ? "bandwidth" : "latency, p50 (thick) and p99 (thin)");

	choose_axes(&plot, all, metric);
	chart_begin(out, title.text, &plot.y, plot.show);
	label_x_axis(&plot);
	for_each_item(series, all)
		draw_series(&plot, series);
	chart_end(out, x);
}
