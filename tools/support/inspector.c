#include "inspector.h"

#include <poll.h>

#include "cluster/inspection.h"
#include "cluster/rendezvous.h"
#include "net/auth.h"
#include "net/channel.h"
#include "settings.h"

static const struct logger logger = {LOG_WARN, "status"};

static uint64_t deadline_of(const struct inspector *inspector)
{
	return clock_now() + inspector->timeout * SECOND;
}

static int connect_local(const char *name, uint64_t deadline, pid_t *pid)
{
	const struct address address = inspection_address(name);
	int fd = kvi_socket_connect(&address, deadline);

	*pid = fd < 0 ? 0 : kvi_socket_trusted_peer(fd);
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

static int find_local(struct inspector *inspector, int wanted, uint64_t deadline)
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
		inspector->socket_name = phrase_of("%s", name);
		inspector->scheduler = phrase_of("the scheduler (pid %d)", pid);
	}
	fclose(sockets);
	if (!seen)
		return kvi_fail(-ESRCH, "you have no job whose scheduler is on this host; for one "
					"elsewhere, give --scheduler HOST:PORT, or --store");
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

static int connect_remote(struct inspector *inspector, uint64_t deadline)
{
	const struct control_join greeting = {.role = ROLE_INSPECTOR};
	const struct host_port *scheduler = &inspector->options.scheduler;
	struct address_list addresses;
	struct secret secret;
	int fd = kvi_address_resolve(scheduler->host, scheduler->port, &addresses);

	if (fd)
		return fd;
	kvi_secret_from_token(&inspector->options, &secret);
	for (unsigned i = 0; i == 0 || (fd < 0 && fd != -EACCES && i < addresses.count); i++) {
		fd = kvi_auth_dial(&addresses.items[i], &secret, &greeting, sizeof(greeting),
				   deadline);
		inspector->scheduler = phrase_of("the scheduler (at %s)",
						 kvi_address_text(&addresses.items[i]).text);
	}
	return fd < 0 ? kvi_fail(fd, "can't ask the scheduler: %s", kvl_error()) : fd;
}

int inspector_find(struct inspector *inspector, int pid, int timeout)
{
	/* Only the address and the token matter, but the options must describe a whole node. */
	static const char *const as_any_node[] = {"role=worker", "rank=0", "workers=1", "servers=0",
						  NULL};

	*inspector = (struct inspector){timeout,
					.is_local = pid || !(variable_value("KVLANE_SCHEDULER") ||
							     variable_value("KVLANE_RENDEZVOUS") ||
							     variable_value("DMLC_PS_ROOT_URI"))};
	if (inspector->is_local)
		return find_local(inspector, pid, deadline_of(inspector));

	int status = kvi_options_load(&inspector->options, as_any_node);

	if (status)
		return status;
	return inspector->options.rendezvous[0] ? kvi_rendezvous_read(&inspector->options)
						: kvi_token_load(&inspector->options, &logger);
}

int inspector_find_store(struct inspector *inspector, const char *address, int timeout)
{
	*inspector = (struct inspector){.timeout = timeout};

	int status = kvi_options_load_client(&inspector->options, address, NULL);

	return status ? status : kvi_token_load(&inspector->options, &logger);
}

int inspector_ask(struct inspector *inspector,
		  int (*take)(void *context, const struct control_message *message), void *context)
{
	uint64_t deadline = deadline_of(inspector);
	struct control_message message;
	struct channel channel;
	pid_t pid;
	int status = 0, fd = inspector->is_local
				     ? connect_local(inspector->socket_name.text, deadline, &pid)
				     : connect_remote(inspector, deadline);

	if (fd < 0)
		return fd;
	kvi_channel_init(&channel, fd);
	for (deadline = deadline_of(inspector); !status;) {
		status = kvi_channel_receive(&channel, &message);
		if (status > 0)
			status = take(context, &message);
		else if (!status)
			status = kvi_socket_wait(fd, POLLIN, deadline);
	}
	kvi_channel_close(&channel);
	if (status == -ETIMEDOUT)
		return kvi_fail(status, "%s hasn't answered in %d s (--timeout); is it stopped?",
				inspector->scheduler.text, inspector->timeout);
	if (status == -ECONNRESET)
		return kvi_fail(status, "the job has ended");
	return status < 0 ? kvi_fail(status, "%s: %s", inspector->scheduler.text, kvl_error()) : 0;
}
