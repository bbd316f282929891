#include "commands.h"
#include "support/command.h"

static const char usage[] =
	"Usage: kvlane COMMAND [ARGUMENT]...\n"
	"Starts and checks the jobs of a parameter server. Its workers move and sum tensors\n"
	"over RDMA, shared memory or TCP. Each command answers --help.\n"
	"\n"
	"  run        start a job, on this machine or on others\n"
	"  scheduler  be the scheduler of a job that is started some other way\n"
	"  server     be a server of a job that is started some other way\n"
	"  store      keep objects for clients that come and go\n"
	"  status     show a running job, and who in it waits for whom\n"
	"  doctor     check that hosts are ready for a job\n"
	"  export     merge a checkpoint into one safetensors file\n"
	"\n"
	"Examples:\n"
	"  kvlane run -n 4 -s 1 ./train --epochs 3\n"
	"  kvlane doctor -H hosts\n"
	"  kvlane run --help\n"
	"  kvlane --version\n";

int main(int argc, char **argv)
{
	static const struct subcommand subcommands[] = {
		{"run", command_run},       {"scheduler", command_serve},
		{"server", command_serve},  {"store", command_store},
		{"status", command_status}, {"doctor", command_doctor},
		{"export", command_export}, {0},
	};

	return run_subcommand("kvlane", usage, subcommands, argc, argv);
}
