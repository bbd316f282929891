#include "series.h"

#include <math.h>

#include "chart.h"
#include "document.h"
#include "markup.h"

static const char *const links[] = {"shm",      "tcp",      "rdma",        "shm+tcp",
				    "rdma+shm", "rdma+tcp", "rdma+shm+tcp"};

enum { PLAIN_LINKS = 3, COLUMN_WIDTH = 90 };

static bool fits(const json_t *row, const struct selection *selection, const char *link)
{
	const json_t *like = selection->like;

	return !strcmp(text_at(row, "transport"), link) &&
	       (!selection->op || !strcmp(text_at(row, "op"), selection->op)) &&
	       (!like || (number_at(row, "size") == number_at(like, "size") &&
			  number_at(row, "keys") == number_at(like, "keys")));
}

static json_t *select_rows(const json_t *run, const struct selection *selection, const char *link)
{
	json_t *rows = json_array(), *row;

	for_each_item(row, json_object_get(run, selection->part)) {
		size_t place = json_array_size(rows);

		if (!fits(row, selection, link))
			continue;
		while (place && number_at(json_array_get(rows, place - 1), selection->x) >
					number_at(row, selection->x))
			place--;
		json_array_insert(rows, place, row);
	}
	return rows;
}

static bool has_link(const json_t *run, const char *link)
{
	static const char *const parts[] = {"sizes", "workers", "lanes"};
	const json_t *row;

	for (size_t part = 0; part < ARRAY_SIZE(parts); part++)
		for_each_item(row, json_object_get(run, parts[part]))
			if (!strcmp(text_at(row, "transport"), link))
				return true;
	return false;
}

/* A link has its own look in the first run that has it, and any series one look on all the page. */
static int look_of(const json_t *runs, size_t run, size_t link)
{
	bool seen[PLAIN_LINKS] = {0};
	int spare = PLAIN_LINKS;

	for (size_t r = 0; r <= run; r++) {
		for (size_t l = 0; l < PLAIN_LINKS; l++) {
			if (r == run && l == link)
				return seen[l] ? spare : (int)l;
			if (has_link(json_array_get(runs, r), links[l])) {
				spare += seen[l];
				seen[l] = true;
			}
		}
	}
	return spare;
}

static json_t *series_new(const json_t *runs, size_t run, const char *link, int look, json_t *rows)
{
	const json_t *row, *last = json_array_get(rows, json_array_size(rows) - 1);
	double workers = number_at(last, "workers"), servers = number_at(last, "servers");
	bool emulated = false;

	for_each_item(row, rows)
		emulated |= flag_at(row, "emulated");
	return json_pack("{ss si so so si sb sO}", "link", link, "run", (int)run, "name",
			 json_sprintf("%s%s", link, run_suffix(runs, run).text), "path",
			 *text_at(last, "path") ? json_string(text_at(last, "path"))
						: json_sprintf("%g worker%s, %g server%s", workers,
							       plural((uint64_t)workers), servers,
							       plural((uint64_t)servers)),
			 "look", look, "emulated", emulated, "rows", rows);
}

json_t *series_select(json_t *runs, const struct selection *selection)
{
	bool own_job = !strcmp(selection->part, "job");
	json_t *all = json_array(), *run;

	for_each_item(run, runs) {
		for (size_t link = 0; link < ARRAY_SIZE(links); link++) {
			json_t *rows = select_rows(run, selection, links[link]);

			if (json_array_size(rows)) {
				int look = own_job ? PLAIN_LINKS + (int)json_array_size(all)
						   : look_of(runs, run_index, link);

				json_array_append_new(
					all, series_new(runs, run_index, links[link], look, rows));
			}
			json_decref(rows);
		}
	}
	return all;
}

struct phrase show_x(const char *x, double value)
{
	return strcmp(x, "size") ? show_count(value) : show_size(value);
}

/* ---- The table ------------------------------------------------------------------------------ */

static void draw_head(FILE *out, const json_t *all, const char *x)
{
	const json_t *series;

	fputs("<thead><tr>", out);
	put_element(out, "th rowspan=\"2\"", "%s", x);
	for_each_item(series, all) {
		fputs("<th colspan=\"3\" class=\"first\">", out);
		draw_series_name(out, series);
		fputs("</th>", out);
	}
	fputs("</tr><tr>", out);
	for_each_item(series, all)
		fputs("<th class=\"first\">p50</th><th>p99</th><th>bandwidth</th>", out);
	fputs("</tr></thead>\n", out);
}

static const json_t *row_at(const json_t *series, size_t place)
{
	return json_array_get(json_object_get(series, "rows"), place);
}

/* The least x that any series has still to show. */
static double next_x(const json_t *all, const size_t *places, const char *x)
{
	const json_t *series, *row;
	double least = INFINITY;

	for_each_item(series, all)
		if ((row = row_at(series, places[series_index])))
			least = fmin(least, number_at(row, x));
	return least;
}

void draw_series_table(FILE *out, const json_t *all, const char *x)
{
	size_t places[MAX_RUNS * ARRAY_SIZE(links)] = {0};
	const json_t *series;
	double value;

	fprintf(out, "<div class=\"scroll\"><table class=\"even\" style=\"min-width:%zupx\">",
		COLUMN_WIDTH * (1 + 3 * json_array_size(all)));
	draw_head(out, all, x);
	while (isfinite(value = next_x(all, places, x))) {
		fputs("<tr>", out);
		put_element(out, "th", "%s", show_x(x, value).text);
		for_each_item(series, all) {
			const json_t *row = row_at(series, places[series_index]);

			if (!row || number_at(row, x) != value) {
				fputs("<td class=\"first\">–</td><td>–</td><td>–</td>", out);
				continue;
			}
			places[series_index]++;
			put_figure(out, row, "first", show_time(number_at(row, "median_us")).text);
			put_figure(out, row, "", show_time(number_at(row, "p99_us")).text);
			put_figure(out, row, "",
				   format_rate(number_at(row, "bytes_per_second")).text);
		}
		fputs("</tr>\n", out);
	}
	fputs("</table></div>\n", out);
}
