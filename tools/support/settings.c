#include "settings.h"

#include <ctype.h>
#include <fnmatch.h>

#include "net/auth.h"

static struct phrase in_capitals(struct phrase variable)
{
	for (char *c = variable.text; *c; c++)
		*c = (char)toupper((unsigned char)*c);
	return variable;
}

struct phrase option_variable(const char *option)
{
	return in_capitals(phrase_of("KVLANE_%s", option));
}

struct phrase store_variable(const char *option)
{
	return in_capitals(phrase_of(STORE_PREFIX "%s", option));
}

const char *variable_value(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

struct phrase variable_name(const char *variable)
{
	return phrase_of("%.*s", (int)strcspn(variable, "="), variable);
}

bool variable_matches(const char *variable, const char *const *patterns)
{
	while (*patterns && fnmatch(*patterns, variable_name(variable).text, 0))
		patterns++;
	return *patterns;
}

void unset_variables(const char *const *patterns)
{
	for (size_t i = 0; environ[i];) {
		const char *variable = environ[i];

		if (variable_matches(variable, patterns))
			unsetenv(variable_name(variable).text);
		i += environ[i] == variable; /* or the next has moved up */
	}
}

int load_options(struct options *options)
{
	return kvi_options_load(options, (const char *[]){"log=off", NULL});
}

void forget_job(void)
{
	static const char *const names[] = {
		"KVLANE_RENDEZVOUS", "KVLANE_ADVERTISE",
		"KVLANE_TRACE",      "KVLANE_JOB_NAME",
		"KVLANE_TASK_INDEX", "KVLANE_*_HOSTS",
		"DMLC_NODE_HOST",    "DMLC_USE_KUBERNETES",
		"TF_CONFIG",         NULL,
	};

	unset_variables(names);
}

int load_settings(struct options *options)
{
	static const char *const any_job[] = {
		"role=worker", "rank=0", "scheduler=127.0.0.1:1", "workers=1", "servers=1",
		"log=off",     NULL,
	};

	forget_job();
	return kvi_options_load(options, any_job);
}

void make_token(char token[TOKEN_MAX])
{
	kvi_token_invent(token);
}

int find_token_file(const struct options *options, char path[PATH_BYTES])
{
	return kvi_token_path(options, path);
}
