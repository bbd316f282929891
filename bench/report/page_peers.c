/* The comparisons: a table, in which one column is a chart of the ratios. */
#include <math.h>

#include "sections.h"

enum { WIDTH = 250, HEIGHT = 38, MIDDLE = HEIGHT / 2, EDGE = 16, MAX_LABELS = 7 };

/* A ratio beyond this, either way, is drawn at the edge. */
#define WIDEST 1024.0

static bool was_run(const json_t *row)
{
	return !*text_at(row, "skipped");
}

static bool is_lost(const json_t *row)
{
	return was_run(row) && number_at(row, "ratio") < 1;
}

static bool has_range(const json_t *row)
{
	return number_at(row, "ratio_low") &&
	       number_at(row, "ratio_high") > number_at(row, "ratio_low");
}

static struct axis ratio_axis(const json_t *runs)
{
	static const char *const fields[] = {"ratio", "ratio_low", "ratio_high", "target"};
	double least = 0.5, most = 2;
	const json_t *run, *row;

	for_each_item(run, runs) {
		for_each_item(row, json_object_get(run, "comparisons")) {
			for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
				double ratio = number_at(row, fields[i]);

				least = ratio ? fmin(least, ratio) : least;
				most = fmax(most, ratio);
			}
		}
	}
	return (struct axis){exp2(floor(log2(fmax(least, 1 / WIDEST)))),
			     exp2(ceil(log2(fmin(most, WIDEST)))), 0, EDGE, WIDTH - EDGE};
}

/* The head has the ticks' labels, and each row their lines. */
static void draw_ticks(FILE *out, const struct axis *axis, bool labels)
{
	int low = (int)lround(log2(axis->low)), high = (int)lround(log2(axis->high));
	int stride = 1 + (high - low) / MAX_LABELS;

	for (int power = low / stride * stride; power <= high; power += stride) {
		double x = axis_place(axis, exp2(power));

		if (labels)
			fprintf(out, "<text class=\"middle\" x=\"%.1f\" y=\"13\">%s%g%s</text>", x,
				power < 0 ? "1/" : "", exp2(abs(power)), power < 0 ? "" : "×");
		else
			fprintf(out, "<path class=\"%s\" d=\"M%.1f 0v%d\"/>",
				power ? "grid" : "axis", x, HEIGHT);
	}
}

static void draw_ratio(FILE *out, const json_t *row, const struct axis *axis)
{
	double even = axis_place(axis, 1), x = axis_place(axis, number_at(row, "ratio"));
	double low = number_at(row, "ratio_low"), high = number_at(row, "ratio_high");

	fprintf(out, "<td class=\"plot\"><svg width=\"%d\" height=\"%d\">", WIDTH, HEIGHT);
	draw_ticks(out, axis, false);
	fprintf(out,
		"<g class=\"%s%s\"><rect class=\"bar\" x=\"%.1f\" y=\"%d\" width=\"%.1f\" "
		"height=\"14\"/></g>",
		is_lost(row) ? "c5" : "c0", flag_at(row, "emulated") ? " emulated" : "",
		fmin(x, even), MIDDLE - 7, fabs(x - even));
	if (has_range(row))
		fprintf(out, "<path class=\"range\" d=\"M%.1f %dv8m0-4H%.1fm0-4v8\"/>",
			axis_place(axis, low), MIDDLE - 4, axis_place(axis, high));
	if (number_at(row, "target"))
		fprintf(out, "<path class=\"aim\" d=\"M%.1f %dl4 7h-8z\"/>",
			axis_place(axis, number_at(row, "target")), MIDDLE + 8);
	fputs("</svg></td>", out);
}

static void draw_figure(FILE *out, const json_t *row, const char *field)
{
	const char *unit = text_at(row, "unit");
	double value = number_at(row, field);
	struct phrase cell = show_count(value);

	if (strcmp(unit, "count") != 0)
		cell = strcmp(unit, "us") ? format_rate(value) : show_time(value);
	put_element(out, flag_at(row, "emulated") ? "td class=\"emulated\"" : "td", "%s",
		    cell.text);
}

static bool meets_target(const json_t *row)
{
	return json_is_boolean(json_object_get(row, "met"))
		       ? flag_at(row, "met")
		       : number_at(row, "ratio") >= number_at(row, "target");
}

static void draw_outcome(FILE *out, const json_t *row, const struct axis *axis)
{
	double ratio = number_at(row, "ratio"), target = number_at(row, "target");

	draw_figure(out, row, "ours");
	draw_figure(out, row, "theirs");
	fputs(flag_at(row, "emulated") ? "<td class=\"emulated\">" : "<td>", out);
	/* Rounding must not make a loss look like a draw. */
	put_element(out, is_lost(row) ? "b class=\"bad\"" : "b", "%s%.*f×",
		    is_lost(row) ? "▼ lost " : "", ratio < 0.1 ? 3 : 1 + (ratio < 10),
		    is_lost(row) ? fmin(ratio, 0.99) : ratio);
	if (has_range(row))
		put_element(out, "small", "%.2f–%.2f", number_at(row, "ratio_low"),
			    number_at(row, "ratio_high"));
	fputs("</td>", out);
	draw_ratio(out, row, axis);
	if (target)
		put_element(out, meets_target(row) ? "td" : "td class=\"bad\"", "%.3g× %s", target,
			    meets_target(row) ? "✓ met" : "✗ missed");
	else
		fputs("<td></td>", out);
}

static void draw_row(FILE *out, const json_t *row, const char *suffix, const struct axis *axis)
{
	const char *class = was_run(row) ? "" : "idle";

	if (is_lost(row) && !(number_at(row, "target") && meets_target(row)))
		class = "lost";
	fprintf(out, "<tr class=\"%s\"><td class=\"words\">", class);
	put_element(out, "b class=\"whole\"", "%s%s", text_at(row, "link"), suffix);
	put_emulated_tag(out, row);
	fputs("</td>", out);
	put_element(out, "td class=\"words\"", "%s", text_at(row, "work"));
	fputs("<td class=\"words\">", out);
	put_text(out, "%s", text_at(row, "peer"));
	put_element(out, "small", "%s", text_at(row, "peer_settings"));
	fputs("</td>", out);
	if (was_run(row))
		draw_outcome(out, row, axis);
	else
		put_element(out,
			    flag_at(row, "failed") ? "td class=\"words bad\" colspan=\"5\""
						   : "td class=\"words\" colspan=\"5\"",
			    "%s%s",
			    flag_at(row, "failed") ? "✗ " : "not run: ", text_at(row, "skipped"));
	fputs("</tr>\n", out);
}

static void draw_summary(FILE *out, const json_t *runs)
{
	int compared = 0, lost = 0, targets = 0, met = 0;
	const json_t *run, *row;

	for_each_item(run, runs) {
		for_each_item(row, json_object_get(run, "comparisons")) {
			bool has_target = was_run(row) && number_at(row, "target");

			compared += was_run(row);
			lost += is_lost(row);
			targets += has_target;
			met += has_target && meets_target(row);
		}
	}
	fprintf(out, "<p><b>kvlane loses %d of %d comparisons", lost, compared);
	if (targets)
		fprintf(out, ", and meets %d of %d targets", met, targets);
	fputs(".</b> The ratio is its speed over the peer's, so more is better. Whiskers show how "
	      "it varied between passes, and ▲ is the target. Some peers are bare limits of the "
	      "machine, or kvlane itself on easier work; a loss is shaded unless its target allows "
	      "for it.</p>\n",
	      out);
}

static void draw_rows(FILE *out, const json_t *runs, const struct axis *axis, bool measured)
{
	const json_t *run, *row;
	int comparing = 0;

	for_each_item(run, runs)
		comparing += json_array_size(json_object_get(run, "comparisons")) > 0;

	for_each_item(run, runs)
		for_each_item(row, json_object_get(run, "comparisons"))
			if (was_run(row) == measured)
				draw_row(out, row,
					 comparing > 1 ? run_suffix(runs, run_index).text : "",
					 axis);
}

void draw_peers(FILE *out, json_t *runs)
{
	struct axis axis = ratio_axis(runs);
	const json_t *run;

	draw_summary(out, runs);
	fprintf(out,
		"<div class=\"scroll\"><table><thead><tr><th class=\"words\">link</th>"
		"<th class=\"words\">work</th><th class=\"words\">peer</th><th>kvlane</th>"
		"<th>peer</th><th>ratio</th><th><svg class=\"ratio\" width=\"%d\" height=\"16\">",
		WIDTH);
	draw_ticks(out, &axis, true);
	fputs("</svg></th><th>target</th></tr></thead>\n", out);
	draw_rows(out, runs, &axis, true);
	draw_rows(out, runs, &axis, false);
	fputs("</table></div>\n", out);
	for_each_item(run, runs) {
		json_t *versions = json_object_get(run, "peer_versions");

		if (!json_object_size(versions))
			continue;
		fprintf(out, "<small>Versions%s: ", run_suffix(runs, run_index).text);
		draw_pairs(out, versions, " ", " · ");
		fputs("</small>\n", out);
	}
}
