/* The first failure among several things. A message is only allocated when there is one. */
#pragma once

#include "base/util.h"

struct outcome {
	int status;
	char *message;
};

static inline void outcome_record(struct outcome *outcome, int status, const char *message)
{
	if (status && !outcome->status)
		*outcome = (struct outcome){status, strdup(message)};
}

static inline const char *outcome_message(const struct outcome *outcome)
{
	if (!outcome->status)
		return "";
	return outcome->message ? outcome->message
				: "the op failed, with no memory left to say why";
}

static inline void outcome_clear(struct outcome *outcome)
{
	if (outcome->status)
		free(outcome->message);
	*outcome = (struct outcome){0};
}
