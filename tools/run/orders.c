#include "orders.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "descendants.h"
#include "hosts.h"
#include "support/network.h"
#include "support/process.h"
#include "support/verdict.h"

#define STOP_TIME (3 * SECOND)

void agent_stop(struct agent *agent, int signal_number)
{
	if (agent->kill_time != NEVER)
		return;
	agent->kill_time = clock_now() + STOP_TIME;
	if (agent->idle)
		return;
	/*
	 * Other signals wait for a main thread to run, and meanwhile the scheduler's own thread
	 * would warn of each node that goes away.
	 */
	if (agent->scheduler && agent->scheduler->pid && agent->scheduler->ready_fd >= 0) {
		descendants_signal(SIGSTOP);
		kill(agent->scheduler->pid, SIGKILL);
	}
	descendants_signal(signal_number);
}

/* A relative one is in the home directory, as it is for rsync. */
static int enter_directory(const char *directory)
{
	const char *home = getenv("HOME");
	bool absolute = *directory == '/';

	if ((!absolute && home && chdir(home)) || chdir(directory)) {
		kvi_error_set_errno("can't enter the working directory %s", directory);
		return kvi_fail(-ENOENT, "%s; without a shared disk, give --sync-dst-dir",
				kvl_error());
	}
	if (absolute ? setenv("PWD", directory, 1) : unsetenv("PWD"))
		return kvi_fail_memory("the environment");
	return 0;
}

static void set_core_limit(rlim_t wanted)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_CORE, &limit))
		setrlimit(RLIMIT_CORE,
			  &(struct rlimit){min_u64(wanted, limit.rlim_max), limit.rlim_max});
}

static int set_up(struct agent *agent, const struct packet *order, char **strings)
{
	const char *self = find_self();
	struct words identity = {0};

	if (agent->children || order->process < 1 || order->process > 1 + MAX_HOSTS)
		return kvi_fail(-EPROTO, "the agent can't take %d processes", order->process);
	if (!self || (*strings[0] && enter_directory(strings[0])))
		return -ENOENT;
	set_core_limit(strtoull(strings[1], NULL, 10));
	agent->grace = strings[2] ? strtoull(strings[2], NULL, 10) : 0;
	agent->verdict_fd = verdict_listen();
	if (agent->verdict_fd < 0)
		return agent->verdict_fd;

	void *shared = mmap(NULL, order->process * sizeof(struct child), PROT_READ | PROT_WRITE,
			    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (shared == MAP_FAILED)
		return kvi_fail_memory("the list of processes");
	agent->children = shared;
	agent->expected = order->process;
	agent->patience = order->value;
	agent->next_beat = clock_now() + BEAT_TIME;

	words_add_all(&identity, self, own_host_name().text, ssh_address().text);
	conduit_send_strings(&agent->conduit, PACKET(NEWS_READY), &identity);
	return 0;
}

/* The port is held until the agent exits. */
static int reserve(struct agent *agent, const struct packet *order, char **strings)
{
	struct words host = {0};
	struct host_port address = {.port = order->value};

	kvi_text_copy(address.host, HOST_MAX, strings[0]);
	int fd = reserve_address(&address, strings[1], strings + 2);

	if (fd < 0 && order->process == ENDPOINT_TORCH_STORE)
		return kvi_fail(fd, "found no MASTER_PORT for the workers: %s", kvl_error());
	if (fd < 0)
		return fd;
	words_add(&host, "%s", address.host);
	conduit_send_strings(&agent->conduit, PACKET(NEWS_RESERVED, order->process, address.port),
			     &host);
	return 0;
}

static int spawn(struct agent *agent, const struct packet *order, char **strings)
{
	if (agent->count == agent->expected)
		return kvi_fail(-EPROTO, "the agent was given a process too many");
	struct child *child = &agent->children[agent->count++];

	*child = (struct child){.index = order->process, .flags = order->value};
	child_start(child, strings, &agent->window);
	if (child->pid)
		conduit_send(&agent->conduit, PACKET(NEWS_STARTED, child->index, child->pid));
	else
		conduit_send(&agent->conduit,
			     PACKET(NEWS_NOT_STARTED, child->index, child->start_errno));
	if (child->ready_fd >= 0)
		agent->scheduler = child;
	if (child->input_fd >= 0)
		agent->reader = child;
	return 0;
}

static int with_strings(struct agent *agent, const struct packet *order,
			int (*obey)(struct agent *, const struct packet *, char **))
{
	struct words strings = {0};
	int status = packet_strings(order, 2, &strings);

	if (!status)
		status = obey(agent, order, strings.items);
	words_free(&strings);
	return status;
}

static int take_input(struct agent *agent, const struct packet *order)
{
	if (agent->reader && !order->length)
		close_fd(&agent->reader->input_fd);
	if (agent->reader && !queue_add(&agent->input, order->data, order->length))
		return kvi_fail_memory("the job's input");
	return 0;
}

int agent_obey(struct agent *agent, const struct packet *order)
{
	switch (order->type) {
	case PACKET_BEAT:
		return 0;
	case ORDER_SETUP:
		return with_strings(agent, order, set_up);
	case ORDER_RESERVE:
		return with_strings(agent, order, reserve);
	case ORDER_SPAWN:
		return with_strings(agent, order, spawn);
	case ORDER_INPUT:
		return take_input(agent, order);
	case ORDER_WINDOW:
		agent->window = (struct winsize){.ws_row = order->process, .ws_col = order->value};
		if (agent->reader && agent->reader->flags & SPAWN_TERMINAL)
			ioctl(agent->reader->input_fd, TIOCSWINSZ, &agent->window);
		return 0;
	case ORDER_HOLD:
		agent->holding = order->value;
		return 0;
	case ORDER_SUSPEND:
		if (agent->suspended != !!order->value)
			descendants_signal(order->value ? SIGSTOP : SIGCONT);
		agent->suspended = order->value;
		return 0;
	case ORDER_FREEZE:
		if (!agent->idle)
			descendants_signal(SIGSTOP);
		conduit_send(&agent->conduit, PACKET(NEWS_FROZEN));
		return 0;
	case ORDER_PREEMPT:
		if (!signal_preempts(order->value))
			return kvi_fail(-EPROTO, "signal %d pre-empts no job", order->value);
		preemption_deliver(&agent->preemption, order->value, agent->children, agent->count);
		return 0;
	case ORDER_STOP:
		agent_stop(agent, order->value);
		return 0;
	default:
		return kvi_fail(-EPROTO, "the agent doesn't know order %d", order->type);
	}
}
