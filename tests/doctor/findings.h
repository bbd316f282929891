/* Checks on a doctor's report. */
#pragma once

#include "../unit/unit.h"
#include "doctor/report.h"

/* How many findings of that check and status have all the words in their message or remedy. */
static inline size_t count_findings(const struct report *report, const char *check,
				    const char *status, const char *const *words)
{
	size_t count = 0;

	for (size_t i = 0; i < json_array_size(report->findings); i++) {
		const json_t *finding = json_array_get(report->findings, i);
		bool matches = !strcmp(text_at(finding, "check"), check) &&
			       (!status || !strcmp(text_at(finding, "status"), status));

		for (const char *const *word = words; word && *word; word++)
			matches &= strstr(text_at(finding, "message"), *word) ||
				   strstr(text_at(finding, "remedy"), *word);
		count += matches;
	}
	return count;
}

#define assert_finding(report, check, status, ...)                                                 \
	do {                                                                                       \
		if (count_findings(report, check, status, STRINGS(__VA_ARGS__)) != 1)              \
			fail_msg("not one such finding in %s", json_dumps((report)->findings, 0)); \
	} while (0)

#define assert_no_finding(report, check)                                                           \
	assert_int_equal(count_findings(report, check, NULL, NULL), 0)

static inline void assert_all_have_remedies(const struct report *report)
{
	for (size_t i = 0; i < json_array_size(report->findings); i++) {
		const json_t *finding = json_array_get(report->findings, i);

		if (strcmp(text_at(finding, "status"), "ok") != 0 && !*text_at(finding, "remedy"))
			fail_msg("no remedy for: %s", text_at(finding, "message"));
	}
}
