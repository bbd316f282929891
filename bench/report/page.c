/* The page's frame: what was run, what went wrong, and the order of the sections. */
#include "page.h"

#include "sections.h"

static void draw_omissions(FILE *out, json_t *runs);

static const struct section {
	const char *part; /* it is shown if any run has rows there */
	const char *title;
	void (*draw)(FILE *out, json_t *runs);
} sections[] = {
	{"comparisons", "Against the peers", draw_peers},
	{"sizes", "Latency and bandwidth", draw_sizes},
	{"job", "The job as launched", draw_own_job},
	{"workers", "Scaling with workers", draw_workers},
	{"lanes", "Scaling with lanes", draw_lanes},
	{"kernels", "Summing kernels", draw_kernels},
	{"hosts", "Machines", draw_hosts},
	{"omissions", "Not measured", draw_omissions},
};

static size_t count_rows(const json_t *runs, const char *part, const char *flag, bool value)
{
	const json_t *run, *row;
	size_t count = 0;

	for_each_item(run, runs)
		for_each_item(row, json_object_get(run, part))
			count += !flag ||
				 json_equal(json_object_get(row, flag), json_boolean(value));
	return count;
}

void draw_pairs(FILE *out, json_t *object, const char *between, const char *separator)
{
	const char *name, *before = "";
	json_t *value;

	for_each_pair(name, value, object) {
		fputs(before, out);
		put_text(out, "%s%s%s", name, between, json_string_value(value));
		before = separator;
	}
}

static void draw_remarks(FILE *out, const json_t *runs, const char *part)
{
	const json_t *run, *remark;

	for_each_item(run, runs) {
		for_each_item(remark, json_object_get(run, part)) {
			fputs("<li>", out);
			put_element(out, "b", "%s%s:", text_at(remark, "what"),
				    run_suffix(runs, run_index).text);
			put_text(out, " %s", text_at(remark, "reason"));
			fputs("</li>\n", out);
		}
	}
}

static void draw_omissions(FILE *out, json_t *runs)
{
	fputs("<ul>", out);
	draw_remarks(out, runs, "omissions");
	fputs("</ul>\n", out);
}

static void draw_run_line(FILE *out, const json_t *runs, size_t index)
{
	const json_t *run = json_array_get(runs, index), *hosts = json_object_get(run, "hosts");
	const json_t *first = json_array_get(hosts, 0);
	json_t *options = json_object_get(run, "options");

	fputs("<p>", out);
	if (json_array_size(runs) > 1)
		put_element(out, "b", "Run %zu: ", index + 1);
	if (first)
		put_text(out, "kvlane %s on %s",
			 text_at(json_object_get(first, "versions"), "kvlane"),
			 text_at(first, "name"));
	if (json_array_size(hosts) > 1)
		put_text(out, " and %zu more", json_array_size(hosts) - 1);
	if (first)
		put_text(out, " · %s, %g CPUs · ", text_at(first, "cpu"), number_at(first, "cpus"));
	put_text(out, "%s, for %g s", text_at(run, "started"), number_at(run, "seconds"));
	if (json_object_size(options))
		fputs(" · ", out);
	draw_pairs(out, options, "=", " ");
	if (flag_at(run, "quick"))
		fputs(" · <b>a quick run, with rough figures</b>", out);
	put_emulated_tag(out, first);
	fputs("</p>\n", out);
}

static void draw_busy_notice(FILE *out, const json_t *runs)
{
	const json_t *run, *host;

	for_each_item(run, runs) {
		for_each_item(host, json_object_get(run, "hosts")) {
			if (number_at(host, "load") <= 0.75 * number_at(host, "cpus") ||
			    flag_at(host, "emulated"))
				continue;
			put_element(out, "div class=\"note\"",
				    "%s was already busy at the start%s: a load of %.1f on %g "
				    "CPUs. Other work may have disturbed the figures.",
				    text_at(host, "name"), run_suffix(runs, run_index).text,
				    number_at(host, "load"), number_at(host, "cpus"));
			break;
		}
	}
}

static void draw_notices(FILE *out, const json_t *runs)
{
	size_t emulated = 0;

	if (runs_count_faults(runs)) {
		fputs("<div class=\"note bad\"><b class=\"bad\">✗ Some measurements "
		      "failed.</b><ul>",
		      out);
		draw_remarks(out, runs, "failures");
		for (size_t i = 0; i < ARRAY_SIZE(sections); i++) {
			size_t wrong = count_rows(runs, sections[i].part, "verified", false) +
				       count_rows(runs, sections[i].part, "failed", true);

			if (wrong)
				fprintf(out, "<li><b>%s:</b> %zu marked ✗</li>", sections[i].title,
					wrong);
		}
		fputs("</ul></div>\n", out);
	}
	for (size_t i = 0; i < ARRAY_SIZE(sections); i++)
		if (sections[i].draw != draw_hosts)
			emulated += count_rows(runs, sections[i].part, "emulated", true);
	if (emulated)
		fputs("<div class=\"note\">Figures marked <span class=\"tag\">emulated</span> come "
		      "from Soft-RoCE or from an emulated CPU, and predict nothing about real "
		      "hardware. They are in italics, and their lines are dashed.</div>\n",
		      out);
}

void draw_page(FILE *out, json_t *runs)
{
	bool shown[ARRAY_SIZE(sections)];

	fprintf(out,
		"<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"/>\n"
		"<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\"/>\n"
		"<meta http-equiv=\"Content-Security-Policy\" "
		"content=\"default-src 'none'; style-src 'unsafe-inline'\"/>\n"
		"<title>kvlane benchmark report</title>\n<style>\n%s%s</style></head>\n"
		"<body><header><h1>kvlane benchmark report</h1>\n",
		chart_style, page_style);
	for (size_t run = 0; run < json_array_size(runs); run++)
		draw_run_line(out, runs, run);
	fputs("</header><nav>", out);
	for (size_t i = 0; i < ARRAY_SIZE(sections); i++)
		if ((shown[i] = count_rows(runs, sections[i].part, NULL, true)))
			fprintf(out, "<a href=\"#%s\">%s</a>", sections[i].part, sections[i].title);
	fputs("</nav>\n", out);
	draw_notices(out, runs);
	draw_busy_notice(out, runs);
	draw_headlines(out, runs);
	for (size_t i = 0; i < ARRAY_SIZE(sections); i++) {
		if (!shown[i])
			continue;
		fprintf(out, "<section id=\"%s\"><h2>%s</h2>\n", sections[i].part,
			sections[i].title);
		sections[i].draw(out, runs);
		fputs("</section>\n", out);
	}
	fputs("</body></html>\n", out);
}
