#include "commands.h"
#include "flags.h"

static const char usage[] =
	"Usage: kvlane COMMAND [ARGUMENT]...\n"
	"\n"
	"  run        start a job on this machine\n"
	"  scheduler  be the scheduler of a job that is started some other way\n"
	"  server     be one of its servers\n"
	"  status     show a running job, and who in it waits for whom\n"
	"  export     merge a checkpoint into one safetensors file\n"
	"\n"
	"Examples:\n"
	"  kvlane run -n 4 -s 1 ./train --epochs 3\n"
	"  kvlane run --help\n"
	"  kvlane --version\n";

int main(int argc, char **argv)
{
	static const struct subcommand subcommands[] = {
		{"run", command_run},       {"scheduler", command_serve}, {"server", command_serve},
		{"status", command_status}, {"export", command_export},   {0},
	};

	return run_subcommand("kvlane", usage, subcommands, argc, argv);
}
