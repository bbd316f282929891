/* Findings, kept as the JSON that --json prints and that a host sends to the doctor who asked. */
#pragma once

#include "support/json.h"

enum grade {
	GRADE_OK,
	GRADE_NOTE,    /* worth knowing, and often meant */
	GRADE_WARNING, /* jobs run, but slower or less safely than they could */
	GRADE_FAILURE, /* a job would fail, or a link that is there doesn't work */
	GRADE_COUNT,
};

struct report {
	json_t *findings;
	const char *host; /* of those added from now on; NULL for findings about several hosts */
	bool incomplete;  /* memory ran out */
};

void report_add(struct report *report, enum grade grade, const char *check, const char *format, ...)
	PRINTF_LIKE(4, 5);
/* These two add to the last finding. */
void report_remedy(struct report *report, const char *format, ...) PRINTF_LIKE(2, 3);
void report_detail(struct report *report, const char *name, const char *text);

/* Adds the findings of another host's report. False if they aren't well formed. */
bool report_merge(struct report *report, const json_t *findings);

enum grade report_worst(const struct report *report);

/* Prints and frees the report, and returns the exit status. */
int report_finish(struct report *report, bool as_json);
