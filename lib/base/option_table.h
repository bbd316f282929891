/* The rows behind options.h. */
#pragma once

#include "base/options.h"
#include "base/text.h"

enum option_type {
	OPTION_INT,
	OPTION_HEX,
	OPTION_KEYWORD, /* stored as `low` + its place in doc.values */
	OPTION_SWITCH,
	OPTION_TEXT, /* in a field of `high` bytes */
	OPTION_SECONDS,
	OPTION_BYTES,
	OPTION_HOST_PORT,
	OPTION_HOSTS,
	OPTION_PORTS,
};

struct option_row {
	struct option_doc doc;
	enum option_type type;
	size_t offset; /* in struct options */
	long low, high;
	const char *dmlc; /* ps-lite's variable of the same meaning */
};

/* NULL past the last. */
const struct option_row *kvi_option_row(size_t index);
/* Ignores letter case, and takes a hyphen for an underscore. NULL if there is none. */
const struct option_row *kvi_option_find(const char *name, size_t length);
/* A bad value, fit to be shown. */
struct phrase kvi_value_text(const char *value);
int kvi_option_store(const struct option_row *row, const char *value, const char *source,
		     struct options *options);
