#include "report.h"

#include <stdarg.h>

enum { INDENT = 22, WIDTH = 100 };

static const char *const grade_names[GRADE_COUNT] = {"ok", "note", "warning", "failure"};

/* GRADE_COUNT if it has none. */
static enum grade grade_of(const json_t *finding)
{
	enum grade grade = GRADE_OK;

	while (grade < GRADE_COUNT && strcmp(text_at(finding, "status"), grade_names[grade]) != 0)
		grade++;
	return grade;
}

void report_detail(struct report *report, const char *name, const char *text)
{
	json_t *last = json_array_get(report->findings, json_array_size(report->findings) - 1);

	report->incomplete |= json_object_set_new(last, name, string_of(text)) < 0;
}

void report_add(struct report *report, enum grade grade, const char *check, const char *format, ...)
{
	char message[JSON_TEXT_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	if (!report->findings)
		report->findings = json_array();
	report->incomplete |= json_array_append_new(report->findings, json_object()) < 0;
	if (report->host)
		report_detail(report, "host", report->host);
	report_detail(report, "check", check);
	report_detail(report, "status", grade_names[grade]);
	report_detail(report, "message", message);
}

void report_remedy(struct report *report, const char *format, ...)
{
	char remedy[JSON_TEXT_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(remedy, sizeof(remedy), format, args);
	va_end(args);
	report_detail(report, "remedy", remedy);
}

bool report_merge(struct report *report, const json_t *findings)
{
	const json_t *finding;

	for_each_item(finding, findings) {
		if (grade_of(finding) == GRADE_COUNT)
			return false;
		report_add(report, grade_of(finding), text_at(finding, "check"), "%s",
			   text_at(finding, "message"));
		if (*text_at(finding, "remedy"))
			report_detail(report, "remedy", text_at(finding, "remedy"));
	}
	return json_array_size(findings) > 0;
}

static size_t count_grade(const struct report *report, enum grade grade)
{
	size_t count = 0;

	for (size_t i = 0; i < json_array_size(report->findings); i++)
		count += grade_of(json_array_get(report->findings, i)) == grade;
	return count;
}

enum grade report_worst(const struct report *report)
{
	enum grade grade = GRADE_FAILURE;

	while (grade > GRADE_OK && !count_grade(report, grade))
		grade--;
	return grade;
}

static void print_text(const struct report *report)
{
	size_t failures = count_grade(report, GRADE_FAILURE);
	size_t warnings = count_grade(report, GRADE_WARNING);
	const char *heading = NULL;
	const json_t *finding;

	for_each_item(finding, report->findings) {
		const char *host = text_at(finding, "host");

		if (!heading || strcmp(heading, host) != 0)
			printf("%s%s:\n", heading ? "\n" : "", *host ? host : "Between the hosts");
		heading = host;
		printf("  %-7s %-11s ", text_at(finding, "status"), text_at(finding, "check"));
		print_wrapped(text_at(finding, "message"), INDENT, INDENT, WIDTH);
		if (*text_at(finding, "remedy"))
			print_wrapped(text_at(finding, "remedy"), printf("%*sRemedy: ", INDENT, ""),
				      INDENT, WIDTH);
	}
	printf("\n%zu failure%s, %zu warning%s\n", failures, plural(failures), warnings,
	       plural(warnings));
}

static void print_json(struct report *report)
{
	json_t *whole = json_pack("{ss sO}", "status", grade_names[report_worst(report)],
				  "findings", report->findings);

	report->incomplete |= json_dumpf(whole, stdout, JSON_INDENT(2)) < 0;
	putchar('\n');
	json_decref(whole);
}

int report_finish(struct report *report, bool as_json)
{
	bool failed = report_worst(report) == GRADE_FAILURE;

	if (as_json)
		print_json(report);
	else
		print_text(report);
	json_decref(report->findings);
	if (fflush(stdout) || ferror(stdout) || report->incomplete) {
		perror("kvlane doctor: the report is incomplete");
		return EXIT_FAILURE;
	}
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
