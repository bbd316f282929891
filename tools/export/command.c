#include "support/command.h"
#include "commands.h"
#include "export.h"

static const char program[] = "kvlane export";
static const char usage[] =
	"Usage: kvlane export [--values-only] DIR FILE\n"
	"Verifies the newest checkpoint in DIR, or the one that DIR itself is, and merges it\n"
	"into one safetensors file. A tensor is NAME; a table is NAME and NAME:ids.\n"
	"\n"
	"      --values-only  leave out NAME:master and the updaters' states\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane export --values-only run1 model.safetensors\n"
	"  kvlane export run1/checkpoint-000006 earlier.safetensors\n";

int command_export(int argc, char **argv)
{
	const char *paths[2] = {0};
	bool values_only = false;
	const struct flag flags[] = {{"values-only", .given = &values_only}, {0}};
	const struct command command = {program,
					usage,
					flags,
					.only_options = (const char *[]){NULL},
					.operands = paths,
					.operand_count = ARRAY_SIZE(paths)};
	struct checkpoint *checkpoint;

	command_parse(&command, argc, argv);
	if (!paths[1]) {
		kvi_error_set("give the checkpoint's folder and the file to write");
		return usage_error(program);
	}

	int status = kvi_checkpoint_open(paths[0], &checkpoint);

	if (!status)
		status = export_checkpoint(checkpoint, paths[1], values_only);
	if (!status)
		printf("exported %zu key%s from %s to %s\n", checkpoint->key_count,
		       plural(checkpoint->key_count), checkpoint->path, paths[1]);
	kvi_checkpoint_close(checkpoint);
	return status ? runtime_error(program) : EXIT_SUCCESS;
}
