#include "support/command.h"
#include "checkpoint/key.h"
#include "commands.h"
#include "export.h"

static const char program[] = "kvlane export";
static const char usage[] =
	"Usage: kvlane export [--values-only] [--key NAME [--since STEP]] DIR FILE\n"
	"   or: kvlane export --object NAME DIR FILE\n"
	"   or: kvlane export --list-objects DIR\n"
	"Verifies the newest checkpoint in DIR, or the one that DIR itself is, and merges it\n"
	"into one safetensors file. A tensor is NAME; a table is NAME and NAME:ids;\n"
	"an object is __objects__/NAME.\n"
	"\n"
	"      --values-only   leave out NAME:master and the updaters' states\n"
	"      --key NAME      only this key, and no objects or blob\n"
	"      --since STEP    only the table's rows that were written after that step, and the\n"
	"                      ids that were deleted or have expired, as NAME:deleted\n"
	"      --object NAME   make FILE a plain copy of this object\n"
	"      --list-objects  print each object's size, version and name\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane export --values-only run1 model.safetensors\n"
	"  kvlane export --key items --since 1200 run1 changes.safetensors\n"
	"  kvlane export --object policy store policy.safetensors\n"
	"  kvlane export run1/checkpoint-000006 earlier.safetensors\n";

static int take_since(void *context, const char *name, const char *value)
{
	struct export_options *options = context;

	options->has_since = kvi_decimal_parse(value, &options->since);
	return options->has_since
		       ? 0
		       : kvi_fail(-EINVAL, "%s is \"%.64s\", but must be a step, such as 1200",
				  name, value);
}

static void report(const struct checkpoint *checkpoint, const struct export_options *options,
		   size_t objects, const char *path)
{
	size_t count = options->key ? 1 : checkpoint->key_count;
	const struct saved_key *key =
		options->key ? kvi_saved_key_find(checkpoint, options->key) : NULL;

	fputs("exported ", stdout);
	if (!options->object)
		printf("%zu key%s%s", count, plural(count), objects ? " and " : "");
	if (objects)
		printf("%zu object%s", objects, plural(objects));
	printf(" from %s to %s", checkpoint->path, path);
	if (key && spec_is_table(&key->spec))
		printf("; the table is at step %" PRIu64, history_common_step(&key->history));
	putchar('\n');
}

static int check_arguments(const struct export_options *options, bool lists,
			   const char *const *paths)
{
	bool of_keys = options->key || options->values_only || options->has_since;

	if (of_keys + lists + (options->object != NULL) > 1)
		return kvi_fail(-EINVAL, "--object and --list-objects go with no other flag");
	if (lists && (!paths[0] || paths[1]))
		return kvi_fail(-EINVAL, "give the checkpoint's folder, and no file");
	if (!lists && !paths[1])
		return kvi_fail(-EINVAL, "give the checkpoint's folder and the file to write");
	if (options->has_since && !options->key)
		return kvi_fail(-EINVAL, "each table has its own steps, so --since needs --key");
	return 0;
}

int command_export(int argc, char **argv)
{
	const char *paths[2] = {0};
	struct export_options options = {0};
	bool lists = false;
	size_t objects = 0;
	const struct flag flags[] = {{"values-only", .given = &options.values_only},
				     {"key", .text = &options.key},
				     {"since", .take = take_since, .context = &options},
				     {"object", .text = &options.object},
				     {"list-objects", .given = &lists},
				     {0}};
	const struct command command = {program,
					usage,
					flags,
					.only_options = (const char *[]){NULL},
					.operands = paths,
					.operand_count = ARRAY_SIZE(paths)};
	struct checkpoint *checkpoint;

	command_parse(&command, argc, argv);
	if (check_arguments(&options, lists, paths))
		return usage_error(program);

	int status = kvi_checkpoint_open(paths[0], &checkpoint);

	if (!status)
		status = lists ? print_objects(checkpoint)
			       : export_checkpoint(checkpoint, paths[1], &options, &objects);
	if (!status && !lists)
		report(checkpoint, &options, objects, paths[1]);
	kvi_checkpoint_close(checkpoint);
	return status ? runtime_error(program) : EXIT_SUCCESS;
}
