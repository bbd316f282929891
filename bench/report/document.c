#include "document.h"

#include <stdarg.h>
#include <time.h>

#define FORMAT "kvlane-report"
#define MAX_FILE (32 * MiB)
#define MIN_FIGURE 1e-9
#define MAX_FIGURE 1e15

enum { VERSION = 1, MAX_ROWS = 16384 };

enum kind { TEXT, FLAG, AMOUNT, FIGURE, LIST, TEXTS };

struct field {
	const char *name; /* NULL ends a list */
	enum kind kind;
	bool optional;             /* it may be absent or null */
	const char *excuse;        /* so may it if the object has this field */
	const char *choices;       /* for TEXT: between spaces */
	const struct field *items; /* for LIST */
};

static const struct field transfer_fields[] = {
	{"op", TEXT, .choices = " pushpull push pull "},
	{"transport", TEXT, .choices = " rdma shm tcp rdma+shm rdma+tcp shm+tcp rdma+shm+tcp "},
	{"size", .kind = FIGURE},
	{"keys", .kind = FIGURE},
	{"workers", .kind = FIGURE},
	{"servers", .kind = AMOUNT},
	{"lanes", FIGURE, .optional = true},
	{"path", TEXT, .optional = true},
	{"median_us", .kind = FIGURE},
	{"p99_us", .kind = FIGURE},
	{"bytes_per_second", .kind = FIGURE},
	{"verified", .kind = FLAG},
	{"emulated", .kind = FLAG},
	{0},
};

static const struct field kernel_fields[] = {
	{"dtype", TEXT, .choices = " f32 f64 f16 bf16 i32 i64 i8 u8 "},
	{"isa", TEXT, .choices = " portable avx2 avx512 neon "},
	{"size", .kind = FIGURE},
	{"inputs", .kind = FIGURE},
	{"bytes_per_second", .kind = FIGURE},
	{"read_bytes_per_second", .kind = FIGURE},
	{"verified", .kind = FLAG},
	{"emulated", .kind = FLAG},
	{0},
};

static const struct field comparison_fields[] = {
	{"link", .kind = TEXT},
	{"work", .kind = TEXT},
	{"peer", .kind = TEXT},
	{"peer_settings", TEXT, .optional = true},
	{"skipped", TEXT, .optional = true},
	{"failed", FLAG, .optional = true},
	{"unit", TEXT, .excuse = "skipped", .choices = " us B/s count "},
	{"ours", FIGURE, .excuse = "skipped"},
	{"theirs", FIGURE, .excuse = "skipped"},
	{"ratio", FIGURE, .excuse = "skipped"},
	{"ratio_low", FIGURE, .optional = true},
	{"ratio_high", FIGURE, .optional = true},
	{"target", FIGURE, .optional = true},
	{"met", FLAG, .optional = true},
	{"emulated", FLAG, .excuse = "skipped"},
	{0},
};

static const struct field numa_fields[] = {
	{"cpus", .kind = AMOUNT}, {"bytes", .kind = AMOUNT}, {0}};
static const struct field interface_fields[] = {
	{"name", .kind = TEXT}, {"mtu", .kind = AMOUNT}, {0}};
static const struct field port_fields[] = {
	{"device", .kind = TEXT},   {"port", .kind = AMOUNT},
	{"fabric", .kind = TEXT},   {"gigabits", .kind = AMOUNT},
	{"mtu", .kind = AMOUNT},    {"usable", .kind = FLAG},
	{"emulated", .kind = FLAG}, {0},
};

static const struct field host_fields[] = {
	{"name", .kind = TEXT},
	{"cpu", .kind = TEXT},
	{"isa", .kind = TEXT},
	{"cpus", .kind = AMOUNT},
	{"allowed_cpus", .kind = AMOUNT},
	{"load", AMOUNT, .optional = true},
	{"emulated", .kind = FLAG},
	{"numa", LIST, .items = numa_fields},
	{"interfaces", LIST, .items = interface_fields},
	{"rdma", LIST, .items = port_fields},
	{"versions", .kind = TEXTS},
	{0},
};

static const struct field remark_fields[] = {{"what", .kind = TEXT}, {"reason", .kind = TEXT}, {0}};

static const struct field run_fields[] = {
	{"started", .kind = TEXT},
	{"seconds", .kind = AMOUNT},
	{"quick", .kind = FLAG},
	{"options", .kind = TEXTS},
	{"hosts", LIST, .items = host_fields},
	{"sizes", LIST, .items = transfer_fields},
	{"job", LIST, .items = transfer_fields},
	{"workers", LIST, .items = transfer_fields},
	{"lanes", LIST, .items = transfer_fields},
	{"kernels", LIST, .items = kernel_fields},
	{"comparisons", LIST, .items = comparison_fields},
	{"peer_versions", .kind = TEXTS},
	{"omissions", LIST, .items = remark_fields},
	{"failures", LIST, .items = remark_fields},
	{0},
};

/* ---- Checks. A message begins with the path to the value, to which each caller prepends. ----- */

static int check_object(json_t *object, const struct field *fields);

static int check_text(const json_t *value, const char *choices)
{
	if (!json_is_string(value) || json_string_length(value) > JSON_TEXT_MAX)
		return kvi_fail(-EINVAL, " must be a string of at most %d bytes", JSON_TEXT_MAX);

	const struct phrase word = phrase_of(" %s ", json_string_value(value));

	if (choices && (strchr(json_string_value(value), ' ') || !strstr(choices, word.text)))
		return kvi_fail(-EINVAL, " must be one of%.*s", (int)strlen(choices) - 1, choices);
	return 0;
}

static int check_number(const json_t *value, double low)
{
	double number = json_number_value(value);

	if (!json_is_number(value) || number < low || number > MAX_FIGURE)
		return kvi_fail(-EINVAL, " must be a number from %g to %g", low, MAX_FIGURE);
	return 0;
}

static int check_list(json_t *list, const struct field *fields, size_t max)
{
	if (!json_is_array(list) || json_array_size(list) > max)
		return kvi_fail(-EINVAL, " must be a list of at most %zu objects", max);
	for (size_t i = 0; i < json_array_size(list); i++)
		if (check_object(json_array_get(list, i), fields))
			return kvi_fail(-EINVAL, "[%zu]%s", i, kvl_error());
	return 0;
}

static int check_texts(json_t *object)
{
	bool good = json_is_object(object);
	const char *name;
	json_t *value;

	for_each_pair(name, value, object)
		good &= !check_text(value, NULL);
	return good ? 0 : kvi_fail(-EINVAL, " must be an object of short strings");
}

static int check_value(json_t *value, const struct field *field)
{
	switch (field->kind) {
	case TEXT:
		return check_text(value, field->choices);
	case FLAG:
		return json_is_boolean(value) ? 0 : kvi_fail(-EINVAL, " must be true or false");
	case AMOUNT:
		return check_number(value, 0);
	case FIGURE: /* it may go on a logarithmic axis */
		return check_number(value, MIN_FIGURE);
	case LIST:
		return check_list(value, field->items, MAX_ROWS);
	default:
		return check_texts(value);
	}
}

static int check_object(json_t *object, const struct field *fields)
{
	if (!json_is_object(object))
		return kvi_fail(-EINVAL, " must be an object");
	for (const struct field *field = fields; field->name; field++) {
		json_t *value = json_object_get(object, field->name);
		bool excused = field->excuse && *text_at(object, field->excuse);

		if ((!value || json_is_null(value)) && (field->optional || excused))
			continue;
		if (!value)
			return kvi_fail(-EINVAL, ".%s is missing", field->name);
		if (check_value(value, field))
			return kvi_fail(-EINVAL, ".%s%s", field->name, kvl_error());
	}
	return 0;
}

/* ---- Runs ----------------------------------------------------------------------------------- */

json_t *run_new(void)
{
	time_t now = time(NULL);
	struct tm parts;
	char started[32];

	strftime(started, sizeof(started), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &parts));
	json_t *run = json_pack("{ss si sb}", "started", started, "seconds", 0, "quick", false);

	for (const struct field *field = run_fields; field->name; field++)
		if (field->kind == LIST || field->kind == TEXTS)
			json_object_set_new(run, field->name,
					    field->kind == LIST ? json_array() : json_object());
	return run;
}

int run_add(json_t *run, const char *part, json_t *row)
{
	const struct field *field = run_fields;

	while (strcmp(field->name, part) != 0)
		field++;
	if (check_object(row, field->items)) {
		json_decref(row);
		return kvi_fail(-EINVAL, "its result%s", kvl_error());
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

size_t runs_count_faults(const json_t *runs)
{
	const json_t *run, *row;
	size_t count = 0;

	for_each_item(run, runs) {
		count += json_array_size(json_object_get(run, "failures"));
		for_each_item(row, json_object_get(run, "comparisons"))
			count += flag_at(row, "failed");
		for (const struct field *part = run_fields; part->name; part++)
			if (part->items == transfer_fields || part->items == kernel_fields)
				for_each_item(row, json_object_get(run, part->name))
					count += !flag_at(row, "verified");
	}
	return count;
}

json_t *document_of(json_t *runs)
{
	return json_pack("{ss si sO}", "format", FORMAT, "version", VERSION, "runs", runs);
}

static int take_runs(json_t *runs, const json_t *document)
{
	json_t *more = json_object_get(document, "runs");

	if (strcmp(text_at(document, "format"), FORMAT) != 0)
		return kvi_fail(-EINVAL, "it isn't the JSON that kvlane-bench report writes");
	if (number_at(document, "version") != VERSION)
		return kvi_fail(
			-EINVAL,
			"its version isn't the number %d; use the kvlane-bench that wrote it",
			VERSION);
	if (check_list(more, run_fields, MAX_RUNS))
		return kvi_fail(-EINVAL, "runs%s", kvl_error());
	if (!json_array_size(more))
		return kvi_fail(-EINVAL, "it has no runs");
	if (json_array_size(runs) + json_array_size(more) > MAX_RUNS)
		return kvi_fail(-EINVAL, "a page can show at most %d runs", MAX_RUNS);
	return json_array_extend(runs, more) ? kvi_fail_memory("the runs") : 0;
}

static int parse(json_t *runs, const char *text)
{
	json_error_t error;
	json_t *document = json_loads(text, JSON_REJECT_DUPLICATES, &error);

	if (!document) {
		kvi_text_sanitize(error.text, sizeof(error.text));
		return kvi_fail(-EINVAL, "line %d isn't JSON in UTF-8: %s", error.line, error.text);
	}
	int status = take_runs(runs, document);
	json_decref(document);
	return status;
}

int runs_load(json_t *runs, const char *path)
{
	char *text = malloc(MAX_FILE);
	int status = text ? kvi_file_read_text("saved report", path, text, MAX_FILE, NULL)
			  : kvi_fail_memory("a saved report");

	if (!status && (status = parse(runs, text)))
		kvi_error_set("%s: %s", path, kvl_error());
	free(text);
	return status;
}
