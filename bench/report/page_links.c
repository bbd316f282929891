/* All that shows the links: against size, against workers and lanes, and the main plot. */
#include "page.h"
#include "sections.h"
#include "series.h"

/* A round of keys that are smaller than this is judged by its time. */
#define LEAST_BULK (64.0 * KiB)

enum { MAX_WORKS = 8 };

static const struct selection main_selection = {"sizes", "size", .op = "pushpull"};

static void draw_legend(FILE *out, const json_t *all)
{
	const json_t *series;

	fputs("<div class=\"legend\">", out);
	for_each_item(series, all) {
		fputs("<span>", out);
		draw_series_name(out, series);
		put_text(out, " %s", text_at(series, "path"));
		fputs("</span>", out);
	}
	fputs("</div>\n", out);
}

static void draw_sweep(FILE *out, json_t *runs, const char *part, const char *op, bool heading)
{
	json_t *all = series_select(runs, &(struct selection){part, "size", .op = op});

	if (json_array_size(all)) {
		if (heading)
			put_element(out, "h3", "%s", op);
		draw_legend(out, all);
		fputs("<div class=\"charts\">", out);
		draw_line_chart(out, all, "size", BANDWIDTH, op);
		draw_line_chart(out, all, "size", LATENCY, op);
		fputs("</div>\n", out);
		draw_series_table(out, all, "size");
	}
	json_decref(all);
}

void draw_sizes(FILE *out, json_t *runs)
{
	fputs("<p>Two workers and one server, each a process of its own, with one synchronous f32 "
	      "key in memory from kvl_alloc. Latency is the time of a round, on the slower worker. "
	      "Bandwidth counts both workers' bytes, and for pushpull both directions, over all "
	      "the rounds. Every element of the result is checked.</p>\n",
	      out);
	draw_sweep(out, runs, "sizes", "pushpull", true);
	draw_sweep(out, runs, "sizes", "push", true);
	draw_sweep(out, runs, "sizes", "pull", true);
}

void draw_own_job(FILE *out, json_t *runs)
{
	fputs("<p>All the workers and servers of the job that the report ran in, on the links that "
	      "they chose. Bandwidth counts every worker's bytes, in both directions.</p>\n",
	      out);
	draw_sweep(out, runs, "job", "pushpull", false);
}

/* ---- Scaling -------------------------------------------------------------------------------- */

/* One row for each size and number of keys. */
static json_t *list_works(const json_t *runs, const char *part)
{
	json_t *works = json_object(), *row;
	const json_t *run;

	for_each_item(run, runs) {
		for_each_item(row, json_object_get(run, part)) {
			const struct phrase name =
				phrase_of("%g × %s", number_at(row, "keys"),
					  show_size(number_at(row, "size")).text);

			if (json_object_size(works) < MAX_WORKS)
				json_object_set(works, name.text, row);
		}
	}
	return works;
}

static void draw_scaling(FILE *out, json_t *runs, const char *part)
{
	json_t *works = list_works(runs, part), *like;
	json_t *every = series_select(runs, &(struct selection){part, .x = part});
	const char *name;

	draw_legend(out, every);
	json_decref(every);
	fputs("<div class=\"charts\">", out);
	for_each_pair(name, like, works) {
		json_t *all = series_select(runs, &(struct selection){part, part, .like = like});

		draw_line_chart(out, all, part,
				number_at(like, "size") < LEAST_BULK ? LATENCY : BANDWIDTH, name);
		json_decref(all);
	}
	fputs("</div>\n", out);
	for_each_pair(name, like, works) {
		json_t *all = series_select(runs, &(struct selection){part, part, .like = like});

		put_element(out, "h4", "%s", name);
		draw_series_table(out, all, part);
		json_decref(all);
	}
	json_decref(works);
}

void draw_workers(FILE *out, json_t *runs)
{
	fputs("<p>Rounds of pushpull against one server. Bandwidth is that of all the workers "
	      "together. Where a host has more workers and lanes than <a href=\"#hosts\">CPUs</a>, "
	      "they take turns on them.</p>\n",
	      out);
	draw_scaling(out, runs, "workers");
}

void draw_lanes(FILE *out, json_t *runs)
{
	fputs("<p>Rounds of pushpull by two workers. A lane is one of the server's threads, with "
	      "its own links and share of the keys; another helps only if it has a CPU to "
	      "itself.</p>\n",
	      out);
	draw_scaling(out, runs, "lanes");
}

/* ---- Summaries ------------------------------------------------------------------------------ */

static void draw_headline(FILE *out, const json_t *row, const char *figure, const char *what)
{
	fputs("<span>", out);
	put_element(out, "big", "%s%s", figure, flag_at(row, "verified") ? "" : " ✗");
	put_element(out, "small", "%s at %s", what, show_size(number_at(row, "size")).text);
	fputs("</span>", out);
}

void draw_headlines(FILE *out, json_t *runs)
{
	json_t *all = series_select(runs, &main_selection);
	const json_t *series;

	fputs("<div class=\"tiles\">", out);
	for_each_item(series, all) {
		const json_t *rows = json_object_get(series, "rows");
		const json_t *first = json_array_get(rows, 0);
		const json_t *last = json_array_get(rows, json_array_size(rows) - 1);

		fputs("<div class=\"tile\">", out);
		draw_series_name(out, series);
		fputs("<div>", out);
		draw_headline(out, first, show_time(number_at(first, "median_us")).text,
			      "pushpull p50");
		draw_headline(out, last, format_rate(number_at(last, "bytes_per_second")).text,
			      "pushpull");
		fputs("</div></div>\n", out);
	}
	fputs("</div>\n", out);
	json_decref(all);
}

bool has_main_plot(json_t *runs)
{
	json_t *all = series_select(runs, &main_selection);
	bool has = json_array_size(all);

	json_decref(all);
	return has;
}

static void draw_plot_legend(FILE *out, const json_t *runs, const json_t *series, int y)
{
	const json_t *hosts =
		json_object_get(json_array_get(runs, (size_t)number_at(series, "run")), "hosts");
	const json_t *host = json_array_get(hosts, 0), *row;
	const json_t *rows = json_object_get(series, "rows"), *first = json_array_get(rows, 0);
	const json_t *last = json_array_get(rows, json_array_size(rows) - 1);
	bool verified = true;

	for_each_item(row, rows)
		verified &= flag_at(row, "verified");
	fprintf(out, "<g transform=\"translate(%d %d)\">", PLOT_LEFT + 12, y);
	draw_series_key(out, series);
	fputs("<text x=\"36\" y=\"4\">", out);
	put_element(out, "tspan class=\"name\"", "%s%s: %s at %s, %s at %s",
		    text_at(series, "link"), flag_at(series, "emulated") ? " (emulated)" : "",
		    show_time(number_at(first, "median_us")).text,
		    show_size(number_at(first, "size")).text,
		    format_rate(number_at(last, "bytes_per_second")).text,
		    show_size(number_at(last, "size")).text);
	put_element(out, "tspan dx=\"12\"", "%s · %s, %g CPUs%s%s",
		    json_array_size(hosts) > 1 ? text_at(series, "path") : "one host",
		    text_at(host, "cpu"), number_at(host, "cpus"),
		    flag_at(series, "emulated") ? " · predicts no real hardware" : "",
		    verified ? "" : " · ✗ wrong data");
	fputs("</text></g>\n", out);
}

/* It has its own background, since the theme around an image need not be the one it is told of. */
void draw_main_plot(FILE *out, json_t *runs)
{
	enum { MARGIN = 12, LINE = 20, WIDTH = 2 * (CHART_WIDTH + MARGIN) };
	json_t *all = series_select(runs, &main_selection);
	int top = MARGIN + CHART_HEIGHT + LINE;
	int height = top + LINE * ((int)json_array_size(all) + 1);
	const json_t *series;

	fprintf(out,
		"<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
		"viewBox=\"0 0 %d %d\">\n<title>kvlane: pushpull against size</title>\n"
		"<style>\n%s</style>\n"
		"<rect class=\"card\" x=\".5\" y=\".5\" width=\"%d\" height=\"%d\" rx=\"8\"/>\n",
		WIDTH, height, WIDTH, height, chart_style, WIDTH - 1, height - 1);
	for (enum metric metric = BANDWIDTH; metric <= LATENCY; metric++) {
		fprintf(out, "<svg x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\">",
			MARGIN + (int)metric * CHART_WIDTH, MARGIN, CHART_WIDTH, CHART_HEIGHT);
		draw_line_chart(out, all, "size", metric, "pushpull");
		fputs("</svg>\n", out);
	}
	for_each_item(series, all)
		draw_plot_legend(out, runs, series, top + LINE * (int)series_index);
	fprintf(out,
		"<text x=\"%d\" y=\"%d\">Two workers and one server. Bandwidth counts both "
		"workers' bytes, in both directions.</text></svg>\n",
		PLOT_LEFT + 12, height - LINE + 4);
	json_decref(all);
}
