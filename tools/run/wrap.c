#include "wrap.h"

#include <ctype.h>
#include <strings.h>

/* At white space, with quotes and backslashes as in a shell. Nothing is expanded. */
static int split_command(struct words *command, const char *text)
{
	char *word = malloc(strlen(text) + 1), quote = '\0';

	while (word && *(text += strspn(text, " \t\n"))) {
		int length = 0;

		for (; *text && (quote || !strchr(" \t\n", *text)); text++) {
			bool escapes = *text == '\\' && text[1] && quote != '\'' &&
				       (!quote || strchr("\"\\$`", text[1]));

			if (quote ? *text == quote : *text == '\'' || *text == '"')
				quote = (char)(quote ? '\0' : *text);
			else
				word[length++] = *(text += escapes);
		}
		words_add(command, "%.*s", length, word);
	}
	command->incomplete |= !word;
	free(word);
	if (quote)
		return kvi_fail(-EINVAL, "its command has an unclosed %c", quote);
	if (!command->count && !command->incomplete)
		return kvi_fail(-EINVAL, "its command is empty");
	return words_check(command);
}

/* Without it, gdb would take the program's arguments for its own. */
static void complete_gdb(struct words *command)
{
	const char *slash = strrchr(command->items[0], '/');

	if (!strcmp(slash ? slash + 1 : command->items[0], "gdb") &&
	    !is_listed((const char *const *)command->items, "--args"))
		words_add_all(command, "--args");
}

static bool parse_target(struct wrap *wrap, const char *text, size_t length)
{
	static const enum kvl_role roles[] = {KVL_ROLE_WORKER, KVL_ROLE_SERVER, KVL_ROLE_SCHEDULER};
	char target[64] = "";

	for (size_t i = 0; i < length; i++)
		if (!isspace((unsigned char)text[i]))
			kvi_text_append(target, sizeof(target), "%c", text[i]);
	char *colon = strchr(target, ':');
	if (colon)
		*colon = '\0';
	for (size_t i = 0; i < ARRAY_SIZE(roles); i++) {
		wrap->role = roles[i];
		if (!strcasecmp(target, kvi_role_name(wrap->role)))
			return colon ? kvi_parse_int(colon + 1, 0, MAX_WORKERS, &wrap->rank)
				     : wrap->role == KVL_ROLE_SCHEDULER;
	}
	return false;
}

int wrap_take(void *context, const char *name, const char *value)
{
	struct plan *plan = context;
	struct wrap *wraps = reallocarray(plan->wraps, plan->wrap_count + 1, sizeof(*wraps));
	const char *equals = strchr(value, '=');

	if (!wraps)
		return kvi_fail_memory("the command line");
	plan->wraps = wraps;
	struct wrap *wrap = memset(&wraps[plan->wrap_count++], 0, sizeof(*wrap));

	if (!equals || !parse_target(wrap, value, equals - value))
		return kvi_fail(-EINVAL,
				"%s is '%s'; it must be ROLE:RANK=COMMAND, such as worker:0=gdb",
				name, value);
	for (const struct wrap *other = wraps; other < wrap; other++)
		if (other->role == wrap->role && other->rank == wrap->rank)
			return kvi_fail(-EINVAL, "%s names %s %d twice", name,
					kvi_role_name(wrap->role), wrap->rank);
	if (split_command(&wrap->command, equals + 1))
		return kvi_fail(-EINVAL, "%s is '%s'; %s", name, value, kvl_error());
	complete_gdb(&wrap->command);
	return words_check(&wrap->command);
}

int wraps_apply(const struct plan *plan)
{
	for (size_t i = 0; i < plan->wrap_count; i++) {
		const struct wrap *wrap = &plan->wraps[i];
		int count = wrap->role == KVL_ROLE_WORKER   ? plan->workers
			    : wrap->role == KVL_ROLE_SERVER ? plan->servers
							    : plan->servers > 0;

		if (wrap->rank >= count)
			return kvi_fail(
				-EINVAL,
				"--wrap names %s %d, but the job has %d, and ranks start at 0",
				kvi_role_name(wrap->role), wrap->rank, count);
	}
	if (plan->wrap_count &&
	    (setenv("KVLANE_PEER_TIMEOUT", "0", 1) || setenv("KVLANE_START_TIMEOUT", "0", 1)))
		return kvi_fail_memory("the environment");
	return 0;
}

void wraps_free(struct plan *plan)
{
	for (size_t i = 0; i < plan->wrap_count; i++)
		words_free(&plan->wraps[i].command);
	free(plan->wraps);
}
