/* Two hosts on one machine. Each is a process that holds a network namespace. */
#include <fcntl.h>
#include <sched.h>

#include "support.h"

static pid_t holders[2];

static void hold_namespace(struct process *self)
{
	if (unshare(CLONE_NEWNET) < 0)
		job_post(self->job, "refused");
	else if (self->rank == 0)
		shell("ip link set lo up");
	else
		shell(formatted("ip link set lo up && "
				"ip link add wire type veth peer name wire netns %d",
				holders[0]));
	job_post(self->job, "tried");
	pause();
}

static void enter(pid_t holder)
{
	int fd = open(formatted("/proc/%d/ns/net", holder), O_RDONLY | O_CLOEXEC);

	CHECK_OK(setns(fd, CLONE_NEWNET));
	close(fd);
}

static void connect_hosts(struct process *self)
{
	on_first_host(self);
	shell("ip address add " FIRST_HOST "/24 dev wire && ip link set wire up");
	on_second_host(self);
	shell("ip address add " SECOND_HOST "/24 dev wire && ip link set wire up");
}

bool hosts_create(void)
{
	struct job *job = job_create(JOB(.workers = 0));

	for (int host = 0; host < 2; host++) {
		holders[host] = job_spawn(job, PROCESS(.rank = host, .main = hold_namespace))->pid;
		job_await(job, "tried", host + 1);
		if (job_count(job, "refused"))
			return false;
	}
	process_finish(job_spawn(job, PROCESS(.main = connect_hosts)));
	return true;
}

void on_first_host(struct process *self)
{
	(void)self;
	enter(holders[0]);
}

void on_second_host(struct process *self)
{
	(void)self;
	enter(holders[1]);
}
