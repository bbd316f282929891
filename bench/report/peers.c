#include "peers.h"

#include "scripts.h"

static void locate(const char *self, char path[PATH_MAX])
{
	locate_script(self, "bench/peers/compare", "peers/compare", path);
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
	static const char *const others[] = {"kind", "label", "commit", NULL};
	const char *name;
	json_t *value;

	if (strcmp(text_at(line, "kind"), "versions") != 0)
		return false;
	for_each_pair(name, value, line)
		if (json_is_string(value) && !is_listed(others, name))
			json_object_set_new(json_object_get(run, "peer_versions"), name,
					    string_of(json_string_value(value)));
	return true;
}
