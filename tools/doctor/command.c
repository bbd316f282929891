#include "support/command.h"
#include "agent.h"
#include "cluster.h"
#include "commands.h"
#include "examine.h"

enum { DEFAULT_TIMEOUT = 10, LONGEST_TIMEOUT = 3600 };

static const char program[] = "kvlane doctor";
static const char usage[] =
	"Usage: kvlane doctor [-H FILE] [FLAG]...\n"
	"Checks this host's RDMA ports, limits, CPUs and token, and runs a small, verified\n"
	"job over each link. Each finding that isn't ok comes with its remedy.\n"
	"Exits with 1 if there is a failure, and else with 0, whatever the warnings.\n"
	"\n"
	"  -H, --hostfile FILE    check those hosts instead, over ssh, and then whether each\n"
	"                         can reach each other one over TCP and RDMA\n"
	"      --scheduler HOST[:PORT]  with -H: where the hosts should reach this machine\n"
	"      --timeout SECONDS  how long a step may wait; default: 10\n"
	"      --json             print the findings as one JSON object\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane doctor\n"
	"  kvlane doctor -H hosts --ports 7000-7015\n"
	"  kvlane doctor --transport rdma --device mlx5_0 --json\n";

/* They describe or tune a job, and the doctor's own jobs are what they are. */
static const char *const excluded[] = {
	"role",       "rank",      "scheduler",     "workers",      "servers",       "observer",
	"rendezvous", "advertise", "start_timeout", "peer_timeout", "stall_warning", "lanes",
	"trace",      "job_name",  "task_index",    "ps_hosts",     "worker_hosts",  NULL,
};

static int report_on_this_host(int timeout, bool json)
{
	const struct phrase name = own_host_name();
	struct report report = {.host = name.text};
	struct examination found;

	examine(&report, timeout, &found);
	return report_finish(&report, json);
}

static int report_on_hosts(const char *hostfile, const struct host_port *scheduler, int timeout,
			   bool json)
{
	struct report report = {0};
	struct hosts hosts = {0};

	if (hosts_read(&hosts, hostfile))
		return usage_error(program);
	examine_cluster(&report, &hosts, scheduler, timeout);
	hosts_free(&hosts);
	return report_finish(&report, json);
}

int command_doctor(int argc, char **argv)
{
	const char *hostfile = NULL;
	struct host_port scheduler = {0};
	int timeout = DEFAULT_TIMEOUT;
	bool json = false;
	const struct flag flags[] = {
		{"hostfile", 'H', .text = &hostfile},
		{"scheduler", .address = &scheduler},
		{"timeout", .number = &timeout, .low = 1, .high = LONGEST_TIMEOUT},
		{"json", .given = &json},
		{0},
	};

	if (argc == 2 && !strcmp(argv[1], AGENT_FLAG))
		return answer_requests();
	command_parse(&(struct command){program, usage, flags, .without_options = excluded}, argc,
		      argv);
	if ((scheduler.host[0] || scheduler.port) && !hostfile) {
		kvi_error_set("--scheduler needs -H");
		return usage_error(program);
	}
	return hostfile ? report_on_hosts(hostfile, &scheduler, timeout, json)
			: report_on_this_host(timeout, json);
}
