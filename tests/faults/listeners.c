#include "listeners.h"

#include <poll.h>
#include <pthread.h>

#include "node.h"

enum { MAX_DESCRIPTOR = 2048 };

/* Only this process's own descriptors, so that no test can come upon another job's socket. */
static bool list_own_listeners(void *subject)
{
	const struct process *self = subject;
	struct listeners *listeners = self->job->shared;
	bool is_server = self->plan.role == KVL_ROLE_SERVER;
	int found = 0;

	for (int fd = 3; fd < MAX_DESCRIPTOR; fd++) {
		struct address address;
		socklen_t size = sizeof(int);
		int listens;

		if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) < 0 || !listens)
			continue;
		CHECK_OK(kvi_socket_address(fd, &address));
		if (address.any.sa_family == AF_UNIX)
			listeners->addresses[is_server ? LANE_UNIX : STATUS_UNIX] = address;
		else
			listeners->addresses[is_server ? LANE_TCP : SCHEDULER_TCP] = address;
		found++;
	}
	CHECK(found <= 2); /* or there is a listener that these tests don't know of */
	return found == 2;
}

static void *list_when_listening(void *subject)
{
	struct process *self = subject;

	job_await_condition(self->job, list_own_listeners, self, "two listeners");
	job_post(self->job, "listed");
	return NULL;
}

/* On a thread, since kvl_open doesn't return until the job has started. */
static void start_listing(struct process *self)
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, list_when_listening, self));
	CHECK_OK(pthread_detach(thread));
}

struct process *spawn_listed_scheduler(struct job *job)
{
	struct process *process =
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .options = "log=info",
				       .before_open = start_listing));

	job_await(job, "listed", 1);
	return process;
}

struct process *spawn_listed_server(struct job *job)
{
	struct process *process =
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = start_listing));

	job_await(job, "listed", 2);
	return process;
}

static void sum_before_and_after(struct process *self)
{
	struct listeners *listeners = self->job->shared;
	kvl_key *key = declare_words(self, "kept", MIB, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, MIB, 7);

	CHECK_OK(kvl_push(key, words, MIB, NULL));
	kvi_secret_from_token(&self->node->options, &listeners->secrets[SCHEDULER_TCP]);
	listeners->secrets[LANE_TCP] = listeners->secrets[LANE_UNIX] =
		self->node->control.lane_secret;
	job_post(self->job, "waiting");
	job_await(self->job, "go on", 1);
	fill_words(words, MIB, 0);
	CHECK_OK(kvl_pull(key, words, MIB, NULL));
	check_words(words, MIB, 7);
	fill_words(words, MIB, 9);
	CHECK_OK(kvl_pushpull(key, words, words, MIB, NULL));
	check_words(words, MIB, 9);
}

struct job *create_listed_job(void)
{
	return job_create(JOB(.workers = 1, .servers = 1, .body = sum_before_and_after,
			      .options = "lanes=1 max_workers=2 peer_timeout=0 ring_bytes=64K"));
}

struct job *start_listed_job(void)
{
	struct job *job = create_listed_job();

	spawn_listed_scheduler(job);
	job_spawn(job, PROCESS(.rank = 0));
	spawn_listed_server(job);
	job_await(job, "waiting", 1);
	return job;
}

void finish_listed_job(struct job *job)
{
	job_post(job, "go on");
	job_finish(job);
}

int connect_to(const struct job *job, enum listener listener)
{
	const struct listeners *listeners = job->shared;
	int fd = kvi_socket_connect(&listeners->addresses[listener], soon());

	if (fd < 0)
		FAIL("%s", kvl_error());
	return fd;
}

size_t await_hang_up(int fd)
{
	size_t total = 0;
	char bytes[1024];

	for (ssize_t got = 1; got > 0; total += got > 0 ? (size_t)got : 0) {
		CHECK_OK(kvi_socket_wait(fd, POLLIN, soon()));
		got = read(fd, bytes, sizeof(bytes));
	}
	close(fd);
	return total;
}
