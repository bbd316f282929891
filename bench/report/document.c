#include "document.h"

#include <stdarg.h>
#include <time.h>

#include "origin.h"

#define FORMAT "kvlane-report"

enum { VERSION = 1 };

json_t *run_new(const char *label)
{
	static const char *const lists[] = {"hosts",       "links",     "collectives", "sizes",
					    "job",         "workers",   "lanes",       "kernels",
					    "comparisons", "omissions", "failures"};
	time_t now = time(NULL);
	struct tm parts;
	char started[32];

	strftime(started, sizeof(started), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &parts));
	json_t *run = with_origin(json_pack("{ss si sb s{} s{}}", "started", started, "seconds", 0,
					    "quick", false, "options", "peer_versions"),
				  label);

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
		json_object_set_new(run, lists[i], json_array());
	return run;
}

int run_add(json_t *run, const char *part, json_t *row)
{
	if (!json_is_object(row)) {
		json_decref(row);
		return kvi_fail(-EINVAL, "its result isn't a JSON object");
	}
	return json_array_append_new(json_object_get(run, part), row) ? kvi_fail_memory("a result")
								      : 0;
}

void run_remark(json_t *run, const char *part, const char *what, const char *format, ...)
{
	char reason[JSON_TEXT_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(reason, sizeof(reason), format, args);
	va_end(args);
	run_add(run, part,
		json_pack("{so so}", "what", string_of(what), "reason", string_of(reason)));
}

size_t run_count_faults(json_t *run)
{
	size_t count = json_array_size(json_object_get(run, "failures"));
	const json_t *row;
	const char *name;
	json_t *part;

	for_each_pair(name, part, run)
		for_each_item(row, part)
			count += flag_at(row, "failed") ||
				 json_is_false(json_object_get(row, "verified"));
	return count;
}

bool run_write(json_t *run, FILE *out)
{
	json_t *document =
		json_pack("{ss si s[O]}", "format", FORMAT, "version", VERSION, "runs", run);
	bool written = !json_dumpf(document, out, JSON_INDENT(1) | JSON_REAL_PRECISION(9)) &&
		       fputc('\n', out) != EOF && !fflush(out);

	json_decref(document);
	return written;
}
