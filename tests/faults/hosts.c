/* Several hosts on one machine. Each is a process that holds a network namespace. */
#include <fcntl.h>
#include <sched.h>

#include "support.h"

/* The one after the last host holds the switch, if there are more than two. */
static pid_t holders[MAX_HOSTS + 1];
static int host_count;

static void hold_namespace(struct process *self)
{
	if (unshare(CLONE_NEWNET) < 0)
		job_post(self->job, "refused");
	job_post(self->job, "tried");
	pause();
}

void enter_host(int host)
{
	int fd = open(formatted("/proc/%d/ns/net", holders[host]), O_RDONLY | O_CLOEXEC);

	CHECK_OK(setns(fd, CLONE_NEWNET));
	close(fd);
}

static void build_switch(void)
{
	enter_host(host_count);
	shell("ip link add name switch up type bridge");
	for (int host = 0; host < host_count; host++)
		shell(formatted("ip link add name port%d up master switch "
				"type veth peer name wire netns %d",
				host, holders[host]));
}

static void connect_hosts(struct process *self)
{
	on_second_host(self);
	if (host_count > 2)
		build_switch();
	else
		shell(formatted("ip link add wire type veth peer name wire netns %d", holders[0]));
	for (int host = 0; host < host_count; host++) {
		enter_host(host);
		shell(formatted("ip link set lo up && ip address add 192.0.2.%d/24 dev wire && "
				"ip link set wire up",
				101 + host));
	}
}

bool hosts_create(int count)
{
	struct job *job = job_create(JOB(.workers = 0));

	host_count = count;
	for (int host = 0; host < count + (count > 2); host++) {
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
	enter_host(0);
}

void on_second_host(struct process *self)
{
	(void)self;
	enter_host(1);
}
