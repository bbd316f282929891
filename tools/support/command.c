#include "command.h"

#include <ctype.h>
#include <signal.h>
#include <sodium.h>
#include <strings.h>

#include "settings.h"

static struct phrase option_flag(const char *option)
{
	struct phrase flag = phrase_of("--%s", option);

	for (char *c = flag.text; (c = strchr(c, '_'));)
		*c = '-';
	return flag;
}

static bool takes_option(const struct command *command, const char *option)
{
	return strcmp(option, "token") != 0 && !is_listed(command->without_options, option) &&
	       (!command->only_options || is_listed(command->only_options, option));
}

/* Splits "--name=VALUE" and "-nVALUE". The value is NULL if the word has none. */
static struct phrase split_word(const char *word, const char **value)
{
	bool is_long = word[1] == '-';
	size_t length = is_long ? strcspn(word, "=") : 2;

	*value = word[length] ? word + length + is_long : NULL;
	return phrase_of("%.*s", (int)length, word);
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
	if (flag->nanoseconds && !kvi_parse_seconds(value, flag->nanoseconds))
		return kvi_fail(-EINVAL, "%s is '%s'; it must be a number of seconds, such as 30",
				name, value);
	if (flag->address && !kvi_parse_host_port(value, flag->address))
		return kvi_fail(-EINVAL, "%s is '%s'; it must be HOST or HOST:PORT", name, value);
	if (flag->number && !kvi_parse_int(value, flag->low, flag->high, flag->number))
		return kvi_fail(-EINVAL, "%s is '%s'; it must be a whole number from %d to %d",
				name, value, flag->low, flag->high);
	return 0;
}

static struct phrase variable_of(const struct command *command, const char *option)
{
	return command->for_store ? store_variable(option) : option_variable(option);
}

static int export_option(const struct command *command, const char *option, const char *name,
			 const char *value)
{
	int status = kvi_option_check(option, value, name);

	if (!status && setenv(variable_of(command, option).text, value, 1))
		return kvi_fail_memory("the environment");
	if (!status && command->for_store && !strcmp(option, "token_file"))
		unsetenv(store_variable("token").text); /* which would outrank the flag */
	return status;
}

/* Returns how many words the flag took. */
static int parse_flag(const struct command *command, char **words)
{
	const char *value;
	struct phrase name = split_word(words[0], &value);
	const struct flag *flag = find_flag(command->flags, name.text);
	const char *option = flag ? NULL : find_option(name.text);

	if (!flag && !option)
		return kvi_fail(-EINVAL, "unknown flag %s", name.text);
	if (option && !strcmp(option, "token"))
		return kvi_fail(-EINVAL,
				"--token is refused, since every user can read a command "
				"line. kvlane run makes its own; elsewhere use "
				"--token-file or %s",
				variable_of(command, option).text);
	if (option && !takes_option(command, option))
		return kvi_fail(-EINVAL, "%s can't be given: this command %s", name.text,
				command->only_options ? "has no use for it" : "decides it");
	if (flag && flag->given) {
		*flag->given = true;
		return value ? kvi_fail(-EINVAL, "%s takes no value", name.text) : 1;
	}

	int taken = value ? 1 : 2;
	if (!value && !(value = words[1]))
		return kvi_fail(-EINVAL, "%s needs a value", name.text);
	int status = flag ? store_value(flag, name.text, value)
			  : export_option(command, option, name.text, value);
	return status ? -EINVAL : taken;
}

static void print_help(const struct command *command)
{
	enum { INDENT = 8, WIDTH = 80 };
	struct phrase heading = phrase_of("\nLibrary options, each also read from %s:\n",
					  variable_of(command, "name").text);
	const struct option_doc *doc;

	fputs(command->usage, stdout);
	for (size_t i = 0; (doc = kvi_option_doc(i)); i++) {
		if (!takes_option(command, doc->name))
			continue;

		bool differs = command->for_store && !strcmp(doc->name, "token_file");

		printf("%s  %s %s  (default: %s)\n", heading.text, option_flag(doc->name).text,
		       doc->values, differs ? STORE_TOKEN_FILE : doc->fallback);
		print_wrapped(doc->help, printf("%*s", INDENT, ""), INDENT, WIDTH);
		heading.text[0] = '\0';
	}
}

static bool asks_for_help(const char *word)
{
	return !strcmp(word, "--help") || !strcmp(word, "-h");
}

int command_parse(const struct command *command, int argc, char **argv)
{
	bool flags_ended = false;
	size_t operands = 0;

	for (int next = 1, taken; next < argc; next += taken) {
		const char *word = argv[next];
		bool is_flag = !flags_ended && word[0] == '-' && word[1];

		taken = 1;
		if (is_flag && asks_for_help(word)) {
			print_help(command);
			exit(EXIT_SUCCESS);
		}
		if (is_flag && !strcmp(word, "--"))
			flags_ended = true;
		else if (is_flag)
			taken = parse_flag(command, argv + next);
		else if (command->runs_program)
			return next;
		else if (operands < command->operand_count)
			command->operands[operands++] = word;
		else
			taken = kvi_fail(-EINVAL, "unexpected argument '%s'", word);
		if (taken < 0)
			exit(usage_error(command->name));
	}
	return argc;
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
	if (asks_for_help(argv[1])) {
		fputs(usage, stdout);
		return EXIT_SUCCESS;
	}
	if (!strcmp(argv[1], "--version")) {
		printf("%s %s\n", program, kvl_version());
		return EXIT_SUCCESS;
	}
	if (sodium_init() < 0) {
		kvi_error_set("libsodium can't start");
		return runtime_error(program);
	}
	signal(SIGCHLD, SIG_DFL); /* were it ignored, no child's status could be read */
	for (; subcommands->name; subcommands++)
		if (!strcmp(argv[1], subcommands->name))
			return subcommands->run(argc - 1, argv + 1);
	kvi_error_set("unknown command '%s'", argv[1]);
	return usage_error(program);
}

int close_and_report(kvl_node *node, int status, const char *command)
{
	struct failure failure = {0};

	keep_failure(&failure, status);
	keep_failure(&failure, kvl_close(node));
	/* After anything that closing logs: people look for the cause in the last line. */
	return kvi_failure_raise(&failure) ? runtime_error(command) : EXIT_SUCCESS;
}
