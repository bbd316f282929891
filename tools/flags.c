#include "flags.h"

#include <ctype.h>
#include <stdio.h>
#include <strings.h>

#include "base/error.h"
#include "base/options.h"

struct spelling option_variable(const char *option)
{
	struct spelling variable;

	snprintf(variable.text, sizeof(variable.text), "KVLANE_%s", option);
	for (char *c = variable.text; *c; c++)
		*c = (char)toupper((unsigned char)*c);
	return variable;
}

static struct spelling option_flag(const char *option)
{
	struct spelling flag;

	snprintf(flag.text, sizeof(flag.text), "--%s", option);
	for (char *c = flag.text; (c = strchr(c, '_'));)
		*c = '-';
	return flag;
}

bool is_listed(const char *const *list, const char *word)
{
	for (; list && *list; list++)
		if (!strcmp(*list, word))
			return true;
	return false;
}

/* Splits "--name=VALUE" and "-nVALUE". The value is NULL if the word has none. */
static struct spelling split_word(const char *word, const char **value)
{
	bool is_long = word[1] == '-';
	size_t length = is_long ? strcspn(word, "=") : 2;
	struct spelling name;

	snprintf(name.text, sizeof(name.text), "%.*s", (int)length, word);
	*value = word[length] ? word + length + is_long : NULL;
	return name;
}

static const struct flag *find_flag(const struct flag *flags, const char *name)
{
	for (; flags->name; flags++)
		if (name[1] == '-' ? !strcmp(name + 2, flags->name) : name[1] == flags->letter)
			return flags;
	return NULL;
}

static const char *find_option(const char *name)
{
	const struct option_doc *doc;

	for (size_t i = 0; (doc = kvi_option_doc(i)); i++)
		if (!strcmp(name, option_flag(doc->name).text) ||
		    (!strncmp(name, "--", 2) && !strcmp(name + 2, doc->name)))
			return doc->name;
	return NULL;
}

static int store_choice(const struct flag *flag, const char *name, const char *value)
{
	for (int i = 0; flag->choices[i]; i++) {
		if (!strcasecmp(value, flag->choices[i])) {
			*flag->choice = i;
			return 0;
		}
	}
	kvi_error_set("%s is '%s'; it must be one of %s", name, value, flag->choices[0]);
	for (int i = 1; flag->choices[i]; i++)
		kvi_error_set("%s, %s", kvl_error(), flag->choices[i]);
	return -EINVAL;
}

static int store_value(const struct flag *flag, const char *name, const char *value)
{
	if (flag->take)
		return flag->take(flag->context, name, value);
	if (flag->text) {
		*flag->text = value;
		return *value ? 0 : kvi_fail(-EINVAL, "%s is empty", name);
	}
	if (flag->choice)
		return store_choice(flag, name, value);
	if (flag->bytes && !(kvi_parse_bytes(value, flag->bytes) && *flag->bytes))
		return kvi_fail(-EINVAL,
				"%s is '%s'; it must be a size above 0, such as 4096 or 1M", name,
				value);
	if (flag->number && !kvi_parse_int(value, flag->low, flag->high, flag->number))
		return kvi_fail(-EINVAL, "%s is '%s'; it must be a whole number from %d to %d",
				name, value, flag->low, flag->high);
	return 0;
}

static int export_option(const char *option, const char *name, const char *value)
{
	int status = kvi_option_check(option, value, name);

	if (!status && setenv(option_variable(option).text, value, 1))
		return kvi_fail_memory("the environment");
	return status;
}

/* Returns how many words the flag took. */
static int parse_flag(char **words, const struct flag *flags, const char *const *excluded)
{
	const char *value;
	struct spelling name = split_word(words[0], &value);
	const struct flag *flag = find_flag(flags, name.text);
	const char *option = flag ? NULL : find_option(name.text);

	if (!flag && !option)
		return kvi_fail(-EINVAL, "unknown flag %s", name.text);
	if (option && !strcmp(option, "token"))
		return kvi_fail(-EINVAL, "--token is refused, since every user can read a command "
					 "line. kvlane run makes its own; elsewhere use "
					 "--token-file or KVLANE_TOKEN");
	if (option && is_listed(excluded, option))
		return kvi_fail(-EINVAL, "%s can't be given: this command decides it", name.text);
	if (flag && flag->given) {
		*flag->given = true;
		return value ? kvi_fail(-EINVAL, "%s takes no value", name.text) : 1;
	}

	int taken = value ? 1 : 2;
	if (!value && !(value = words[1]))
		return kvi_fail(-EINVAL, "%s needs a value", name.text);
	int status = flag ? store_value(flag, name.text, value)
			  : export_option(option, name.text, value);
	return status ? -EINVAL : taken;
}

int flags_parse(int argc, char **argv, const struct flag *flags, const char *const *excluded)
{
	int next = 1;

	while (next < argc && argv[next][0] == '-' && argv[next][1]) {
		if (!strcmp(argv[next], "--"))
			return next + 1;
		int taken = parse_flag(argv + next, flags, excluded);
		if (taken < 0)
			return taken;
		next += taken;
	}
	return next;
}

int flags_parse_all(int argc, char **argv, const struct flag *flags, const char *const *excluded)
{
	int next = flags_parse(argc, argv, flags, excluded);

	if (next < 0)
		return next;
	return next < argc ? kvi_fail(-EINVAL, "unexpected argument '%s'", argv[next]) : 0;
}

static void print_wrapped(const char *text)
{
	enum { INDENT = 8, WIDTH = 72 };

	while (*text) {
		size_t length = strlen(text);

		if (length > WIDTH) {
			const char *space = memrchr(text, ' ', WIDTH + 1);
			length = space ? (size_t)(space - text) : WIDTH;
		}
		printf("%*s%.*s\n", INDENT, "", (int)length, text);
		text += length + (text[length] == ' ');
	}
}

int flags_help(const char *usage, const char *const *excluded)
{
	const struct option_doc *doc;

	printf("%s\nLibrary options, each also read from KVLANE_NAME:\n", usage);
	for (size_t i = 0; (doc = kvi_option_doc(i)); i++) {
		if (!strcmp(doc->name, "token") || is_listed(excluded, doc->name))
			continue;
		printf("  %s %s  (default: %s)\n", option_flag(doc->name).text, doc->values,
		       doc->fallback);
		print_wrapped(doc->help);
	}
	return EXIT_SUCCESS;
}

int usage_error(const char *command)
{
	fprintf(stderr, "%s: %s\nTry '%s --help'.\n", command, kvl_error(), command);
	return EXIT_USAGE;
}

int runtime_error(const char *command)
{
	fprintf(stderr, "%s: %s\n", command, kvl_error());
	return EXIT_FAILURE;
}

int run_subcommand(const char *program, const char *usage, const struct subcommand *subcommands,
		   int argc, char **argv)
{
	if (argc < 2) {
		fputs(usage, stderr);
		return EXIT_USAGE;
	}
	if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h")) {
		fputs(usage, stdout);
		return EXIT_SUCCESS;
	}
	if (!strcmp(argv[1], "--version")) {
		printf("%s %s\n", program, kvl_version());
		return EXIT_SUCCESS;
	}
	for (; subcommands->name; subcommands++)
		if (!strcmp(argv[1], subcommands->name))
			return subcommands->run(argc - 1, argv + 1);
	kvi_error_set("unknown command '%s'", argv[1]);
	return usage_error(program);
}

int flags_take_seconds(void *time, const char *flag, const char *text)
{
	if (!kvi_parse_seconds(text, time))
		return kvi_fail(-EINVAL, "%s is '%s'; it must be a number of seconds, such as 30",
				flag, text);
	return 0;
}
