/* The kernels: for each run and size, bars by type and instruction set, and their table. */
#include <math.h>

#include "sections.h"

enum { MAX_SIZES = 16 };

/* The rows of one size. */
struct grid {
	const json_t *rows[DTYPE_COUNT][ISA_COUNT];
	enum isa isas[ISA_COUNT];
	int isa_count;
	double inputs, most;
	bool emulated;
};

static const int colours[ISA_COUNT] = {
	[ISA_PORTABLE] = 6, [ISA_AVX2] = 4, [ISA_AVX512] = 0, [ISA_NEON] = 0};

static void fill_grid(struct grid *grid, const json_t *rows, double size)
{
	*grid = (struct grid){0};
	for (enum isa isa = ISA_PORTABLE; isa < ISA_COUNT; isa++) {
		const json_t *row;
		bool present = false;

		for_each_item(row, rows) {
			if (number_at(row, "size") != size ||
			    strcmp(text_at(row, "isa"), kvi_isa_name(isa)) != 0)
				continue;
			for (int type = 0; type < DTYPE_COUNT; type++)
				if (!strcmp(text_at(row, "dtype"), dtype_name(KVL_F32 + type)))
					grid->rows[type][grid->isa_count] = row;
			grid->inputs = number_at(row, "inputs");
			grid->emulated |= flag_at(row, "emulated");
			grid->most =
				fmax(grid->most, fmax(number_at(row, "bytes_per_second"),
						      number_at(row, "read_bytes_per_second")));
			present = true;
		}
		if (present)
			grid->isas[grid->isa_count++] = isa;
	}
}

static void draw_bar(FILE *out, const json_t *row, const struct axis *axis, double x, double width)
{
	double rate = number_at(row, "bytes_per_second"), y = axis_place(axis, rate);

	fprintf(out, "<rect class=\"bar\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\">", x,
		y, width - 1, PLOT_BOTTOM - y);
	put_element(out, "title", "%s, %s: %s%s", text_at(row, "dtype"), text_at(row, "isa"),
		    format_rate(rate).text, flag_at(row, "emulated") ? " (emulated)" : "");
	fprintf(out, "</rect><path class=\"limit\" d=\"M%.1f %.1fh%.1f\"/>", x,
		axis_place(axis, number_at(row, "read_bytes_per_second")), width - 1);
	if (!flag_at(row, "verified"))
		chart_cross(out, x + width / 2, y);
}

static void draw_bars(FILE *out, const struct grid *grid, const char *title)
{
	struct axis axis = linear_axis(grid->most);
	double group = (double)(PLOT_RIGHT - PLOT_LEFT) / DTYPE_COUNT;
	double width = group / (grid->isa_count + 1);

	chart_begin(out, title, &axis, format_rate);
	for (int type = 0; type < DTYPE_COUNT; type++) {
		double left = PLOT_LEFT + type * group;

		chart_label_x(out, left + group / 2, dtype_name(KVL_F32 + type));
		for (int i = 0; i < grid->isa_count; i++) {
			if (!grid->rows[type][i])
				continue;
			fprintf(out, "<g class=\"c%d%s\">", colours[grid->isas[i]],
				grid->emulated ? " emulated" : "");
			draw_bar(out, grid->rows[type][i], &axis, left + (i + 0.5) * width, width);
			fputs("</g>\n", out);
		}
	}
	chart_end(out, "type");
}

static void draw_table(FILE *out, const struct grid *grid)
{
	fputs("<div class=\"scroll\"><table><thead><tr><th>type</th>", out);
	for (int i = 0; i < grid->isa_count; i++)
		fprintf(out,
			"<th class=\"first\"><svg class=\"key c%d\" width=\"12\" height=\"12\">"
			"<rect class=\"bar\" width=\"12\" height=\"12\"/></svg>%s</th>"
			"<th>of read</th>",
			colours[grid->isas[i]], kvi_isa_name(grid->isas[i]));
	fputs("</tr></thead>\n", out);
	for (int type = 0; type < DTYPE_COUNT; type++) {
		fprintf(out, "<tr><th>%s</th>", dtype_name(KVL_F32 + type));
		for (int i = 0; i < grid->isa_count; i++) {
			const json_t *row = grid->rows[type][i];
			double rate = number_at(row, "bytes_per_second");
			double limit = number_at(row, "read_bytes_per_second");

			if (!row) {
				fputs("<td class=\"first\">–</td><td>–</td>", out);
				continue;
			}
			put_figure(out, row, "first", format_rate(rate).text);
			put_figure(out, row, "", phrase_of("%.2f", rate / limit).text);
		}
		fputs("</tr>\n", out);
	}
	fputs("</table></div>\n", out);
}

/* 0 if there is none. */
static double next_size(const json_t *rows, double after)
{
	const json_t *row;
	double next = 0;

	for_each_item(row, rows)
		if (number_at(row, "size") > after && (!next || number_at(row, "size") < next))
			next = number_at(row, "size");
	return next;
}

void draw_kernels(FILE *out, json_t *runs)
{
	const json_t *run;

	fputs("<p>The sum alone, on one thread, counting the bytes of its inputs. The dash over "
	      "each bar is a bare read of the same inputs, timed in turns with it, and “of read” "
	      "is the sum's share of that speed. Small inputs stay in the cache, and large ones "
	      "come from memory.</p>\n<div class=\"charts\">",
	      out);
	for_each_item(run, runs) {
		const json_t *rows = json_object_get(run, "kernels");
		double size = 0;

		for (int shown = 0; shown < MAX_SIZES && (size = next_size(rows, size)); shown++) {
			struct grid grid;

			fill_grid(&grid, rows, size);
			const struct phrase title =
				phrase_of("%g inputs of %s%s%s", grid.inputs, show_size(size).text,
					  run_suffix(runs, run_index).text,
					  grid.emulated ? " (emulated)" : "");
			fputs("<div>", out);
			draw_bars(out, &grid, title.text);
			draw_table(out, &grid);
			fputs("</div>\n", out);
		}
	}
	fputs("</div>\n", out);
}
