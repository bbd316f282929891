/* A process's tie to the card, and the rules that hold for all of its objects. */
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "fabric.h"
#include "net/socket.h"

static const char *const kind_names[KINDS] = {
	[CONTEXT] = "device context",
	[AH] = "address handle",
	[PD] = "protection domain",
	[MR] = "memory region",
	[COMP_CHANNEL] = "completion channel",
	[CQ] = "completion queue",
	[QP] = "queue pair",
	[EVENT_CHANNEL] = "event channel",
	[ID] = "rdma_cm id",
	[EVENT] = "event",
};

static struct tie {
	pthread_mutex_t attach_lock, call_lock;
	pid_t card_pid; /* which tells one test's fabric from the next */
	struct host *host;
	int socket;
} tie = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, 0, NULL, -1};

static void forget_card(void)
{
	if (tie.socket >= 0)
		close(tie.socket);
	tie = (struct tie){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, 0, NULL, -1};
}

static void check_for_leaks(void)
{
	if (!fabric || tie.card_pid != fabric->card_pid)
		return;
	for (enum kind kind = CONTEXT; kind < KINDS; kind++)
		REQUIRE(!tie.host->objects[kind], "a process leaks %d of the kind \"%s\"",
			tie.host->objects[kind], kind_names[kind]);
}

__attribute__((constructor)) static void watch_process(void)
{
	pthread_atfork(NULL, NULL, forget_card);
	atexit(check_for_leaks);
}

static intptr_t call_card(card_function *function, void *subject, int fd)
{
	const struct card_call call = {function, subject};
	intptr_t result = 0;
	ssize_t received = -1;
	int cause = errno;

	pthread_mutex_lock(&tie.call_lock);
	if (kvi_socket_send_fds(tie.socket, &call, sizeof(call), &fd, fd >= 0))
		received = TEMP_FAILURE_RETRY(read(tie.socket, &result, sizeof(result)));
	pthread_mutex_unlock(&tie.call_lock);
	if (received != sizeof(result))
		FAIL("the model's card has ended");
	errno = cause;
	return result;
}

static void attach(unsigned machine)
{
	struct host *host = fabric_alloc(sizeof(*host));
	int ends[2];

	/* Where Yama is on, a process's memory is otherwise open only to its ancestors. */
	prctl(PR_SET_PTRACER, (unsigned long)fabric->card_pid, 0UL, 0UL, 0UL);
	host->pid = getpid();
	pthread_mutex_init(&host->cm_lock, NULL);
	machine_build(host, machine,
		      fabric->salt ^ ((uint64_t)machine << 32 | fabric->hosts_seen[machine]++));
	CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
	CHECK(kvi_socket_send_fds(fabric->entrance, &(struct card_call){.subject = host},
				  sizeof(struct card_call), &ends[1], 1));
	close(ends[1]);
	if (tie.socket >= 0)
		close(tie.socket);
	tie.socket = ends[0];
	tie.host = host;
	tie.card_pid = fabric->card_pid;
}

void verbs_model_enter(unsigned machine)
{
	CHECK(machine < MAX_MODEL_MACHINES && tie.card_pid != fabric->card_pid);
	attach(machine);
}

struct host *this_host(void)
{
	pthread_mutex_lock(&tie.attach_lock);
	if (tie.card_pid != fabric->card_pid)
		attach(MAX_MODEL_MACHINES + fabric->lone_machines++ % MAX_LONE_MACHINES);
	pthread_mutex_unlock(&tie.attach_lock);
	return tie.host;
}

intptr_t on_card(card_function *function, void *subject)
{
	this_host();
	return call_card(function, subject, -1);
}

void ring_card(void)
{
	eventfd_write(fabric->doorbell, 1);
}

static intptr_t adopt_signal(void *subject)
{
	((struct signal *)subject)->card_fd = card_take_fd();
	return 0;
}

void signal_open(struct signal *signal)
{
	signal->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
	CHECK(signal->fd >= 0);
	call_card(adopt_signal, signal, signal->fd);
}

static intptr_t drop_signal(void *subject)
{
	return close(((struct signal *)subject)->card_fd);
}

void signal_close(struct signal *signal)
{
	on_card(drop_signal, signal);
	close(signal->fd);
}

void *object_new(struct host *host, enum kind kind, size_t bytes)
{
	struct object *object = fabric_alloc(bytes);

	object->kind = kind;
	object->host = host;
	object->alive = true;
	host->objects[kind]++;
	return object;
}

void object_check(const struct object *object, const char *call)
{
	REQUIRE(object->alive, "%s on a %s that is gone", call, kind_names[object->kind]);
	REQUIRE(object->host == tie.host, "%s on a %s that was inherited through fork", call,
		kind_names[object->kind]);
}

void object_check_unused(struct object *object, const char *call)
{
	object_check(object, call);
	REQUIRE(!object->users, "%s on a %s that is still in use", call, kind_names[object->kind]);
	REQUIRE(!object->unacknowledged,
		"%s would block for ever: events of the %s are unacknowledged", call,
		kind_names[object->kind]);
}

void object_end(struct object *object)
{
	object->alive = false;
	object->host->objects[object->kind]--;
	object->host->locked_bytes -= object->locked_bytes;
}

int release_status(void)
{
	return strikes(FAULT_RELEASE) ? errno : 0;
}
