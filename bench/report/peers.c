#include "peers.h"

#include "document.h"
#include "report/places.h"

#define INSTALLED "kvlane/peers/compare"

static void locate(const char *self, char path[PATH_MAX])
{
	static const char tail[] = "/" BINDIR "/kvlane-bench";
	char build[PATH_MAX];
	int prefix = (int)strlen(self) - (int)strlen(tail);

	if (realpath(BUILD_DIR "/kvlane-bench", build) && !strcmp(self, build))
		snprintf(path, PATH_MAX, "%s", SOURCE_DIR "/peers/compare");
	else if (DATADIR[0] != '/' && prefix >= 0 && !strcmp(self + prefix, tail))
		/* The installation may have been moved as a whole. */
		snprintf(path, PATH_MAX, "%.*s/" DATADIR "/" INSTALLED, prefix, self);
	else
		snprintf(path, PATH_MAX, "%s", FULL_DATADIR "/" INSTALLED);
}

int peers_check(const char *self)
{
	char path[PATH_MAX];

	locate(self, path);
	return access(path, X_OK) ? kvi_fail_errno("--peers needs %s", path) : 0;
}

void peers_add_command(struct words *command, const char *self, bool quick)
{
	char path[PATH_MAX];

	locate(self, path);
	words_add_all(command, path, "--bench", self, "--json");
	if (quick)
		words_add(command, "--quick");
}

bool peers_take_versions(json_t *run, json_t *line)
{
	const char *name;
	json_t *value;

	if (strcmp(text_at(line, "kind"), "versions") != 0)
		return false;
	for_each_pair(name, value, line)
		if (json_is_string(value) && strcmp(name, "kind") != 0)
			json_object_set_new(json_object_get(run, "peer_versions"), name,
					    string_of(json_string_value(value)));
	return true;
}
