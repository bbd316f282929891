#include "connect.h"

#include "base/error.h"
#include "cluster/inspection.h"
#include "cluster/rendezvous.h"
#include "net/auth.h"
#include "wire/control.h"

static int connect_local(const char *name, uint64_t deadline, pid_t *pid)
{
	const struct address address = inspection_address(name);
	int fd = kvi_socket_connect(&address, deadline);

	*pid = fd < 0 ? 0 : inspection_peer(fd);
	if (fd < 0 || *pid)
		return fd;
	close(fd);
	return kvi_fail(-EACCES, "socket @%s is another user's", name);
}

/* The name in a line of /proc/net/unix, if that is of one of this user's listening schedulers. */
static const char *scheduler_socket_in(char *line)
{
	char prefix[64];

	snprintf(prefix, sizeof(prefix), " @" INSPECTION_SOCKET_PREFIX "%u-", geteuid());
	line[strcspn(line, "\n")] = '\0';

	const char *name = strstr(line, prefix);

	return name && strstr(line, " 00010000 ") ? name + 2 : NULL;
}

static int find_local(struct job_address *job, int wanted, uint64_t deadline)
{
	FILE *sockets = fopen("/proc/net/unix", "re");
	char line[512], pids[400] = "";
	unsigned seen = 0, matches = 0;

	if (!sockets)
		return kvi_fail_errno("can't look for a job in /proc/net/unix");
	while (fgets(line, sizeof(line), sockets)) {
		const char *name = scheduler_socket_in(line);
		pid_t pid;
		int fd = name ? connect_local(name, deadline, &pid) : -1;

		if (fd < 0)
			continue;
		close(fd);
		kvi_text_append(pids, sizeof(pids), "%s%d", seen++ ? ", " : "", pid);
		if (wanted && wanted != pid)
			continue;
		matches++;
		kvi_text_copy(job->socket_name, sizeof(job->socket_name), name);
		snprintf(job->scheduler.text, sizeof(job->scheduler.text), "the scheduler (pid %d)",
			 pid);
	}
	fclose(sockets);
	if (!seen)
		return kvi_fail(-ESRCH, "you have no job whose scheduler is on this host; for one "
					"elsewhere, give --scheduler HOST:PORT");
	if (!matches)
		return kvi_fail(-ESRCH, "none of your schedulers has pid %d; they have: %s", wanted,
				pids);
	if (matches > 1)
		return kvi_fail(
			-EEXIST,
			"you have %u jobs here; choose one with --pid and its scheduler's: %s",
			matches, pids);
	return 0;
}

static int connect_remote(struct job_address *job, uint64_t deadline)
{
	const struct control_join greeting = {.role = ROLE_INSPECTOR};
	const struct host_port *scheduler = &job->options.scheduler;
	struct address_list addresses;
	struct secret secret;
	int fd = kvi_address_resolve(scheduler->host, scheduler->port, &addresses);

	if (fd)
		return fd;
	kvi_secret_from_token(&job->options, &secret);
	for (unsigned i = 0; i == 0 || (fd < 0 && fd != -EACCES && i < addresses.count); i++) {
		fd = kvi_auth_dial(&addresses.items[i], &secret, &greeting, sizeof(greeting),
				   deadline);
		snprintf(job->scheduler.text, sizeof(job->scheduler.text), "the scheduler (at %s)",
			 kvi_address_text(&addresses.items[i]).text);
	}
	return fd < 0 ? kvi_fail(fd, "can't ask the scheduler: %s", kvl_error()) : fd;
}

static bool has_variable(const char *name)
{
	const char *value = getenv(name);

	return value && *value;
}

int job_find(struct job_address *job, int pid, uint64_t deadline)
{
	/* Only the address and the token matter, but the options must describe a whole node. */
	static const char *const as_any_node[] = {"role=worker", "rank=0", "workers=1", "servers=0",
						  NULL};
	const struct logger logger = {LOG_WARN, "status"};

	*job = (struct job_address){.is_local = pid || !(has_variable("KVLANE_SCHEDULER") ||
							 has_variable("KVLANE_RENDEZVOUS") ||
							 has_variable("DMLC_PS_ROOT_URI"))};
	if (job->is_local)
		return find_local(job, pid, deadline);

	int status = kvi_options_load(&job->options, as_any_node);

	if (status)
		return status;
	return job->options.rendezvous[0] ? kvi_rendezvous_read(&job->options)
					  : kvi_token_load(&job->options, &logger);
}

int job_connect(struct job_address *job, uint64_t deadline)
{
	pid_t pid;

	return job->is_local ? connect_local(job->socket_name, deadline, &pid)
			     : connect_remote(job, deadline);
}
