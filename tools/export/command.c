#include <stdio.h>

#include "commands.h"
#include "export.h"
#include "flags.h"

static const char program[] = "kvlane export";
static const char usage[] =
	"Usage: kvlane export [--values-only] DIR FILE\n"
	"Verifies the newest checkpoint in DIR, or the one that DIR itself is, and merges it\n"
	"into one safetensors file. A tensor is NAME; a table is NAME and NAME:ids.\n"
	"\n"
	"      --values-only  leave out NAME:master, NAME:state0 and NAME:state1\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane export --values-only run1 model.safetensors\n"
	"  kvlane export run1/checkpoint-000006 earlier.safetensors\n";

struct arguments {
	const char *paths[2];
	bool values_only, help;
};

/* Not flags_parse: no library option applies here, and flags may follow the paths. */
static int parse_arguments(char **words, struct arguments *arguments)
{
	bool flags_ended = false;
	size_t count = 0;

	for (const char *word; (word = *words); words++) {
		if (flags_ended || word[0] != '-') {
			if (count == ARRAY_SIZE(arguments->paths))
				return kvi_fail(-EINVAL, "unexpected argument '%s'", word);
			arguments->paths[count++] = word;
		} else if (!strcmp(word, "--")) {
			flags_ended = true;
		} else if (!strcmp(word, "--values-only")) {
			arguments->values_only = true;
		} else if (!strcmp(word, "--help") || !strcmp(word, "-h")) {
			arguments->help = true;
		} else {
			return kvi_fail(-EINVAL, "unknown flag %s", word);
		}
	}
	if (count < ARRAY_SIZE(arguments->paths))
		return kvi_fail(-EINVAL, "give the checkpoint's folder and the file to write");
	return 0;
}

int command_export(int argc, char **argv)
{
	struct arguments arguments = {0};
	struct checkpoint *checkpoint;
	int status = parse_arguments(argv + 1, &arguments);

	(void)argc;
	if (arguments.help) {
		fputs(usage, stdout);
		return EXIT_SUCCESS;
	}
	if (status)
		return usage_error(program);
	status = kvi_checkpoint_open(arguments.paths[0], &checkpoint);
	if (!status)
		status = export_checkpoint(checkpoint, arguments.paths[1], arguments.values_only);
	if (!status)
		printf("exported %zu key%s from %s to %s\n", checkpoint->key_count,
		       checkpoint->key_count == 1 ? "" : "s", checkpoint->path, arguments.paths[1]);
	kvi_checkpoint_close(checkpoint);
	return status ? runtime_error(program) : EXIT_SUCCESS;
}
