#include "cluster/local.h"

#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"

struct local_answer {
	uint16_t port; /* on 127.0.0.1 */
	char token[TOKEN_MAX];
};

static struct address address_of(const struct options *options)
{
	char name[HOST_MAX + 16];
	uint8_t id[ID_BYTES];
	struct address address;
	int length = snprintf(name, sizeof(name), "%u %s", geteuid(), options->local_job);

	crypto_generichash(id, sizeof(id), (const uint8_t *)name, (size_t)length, NULL, 0);
	kvi_address_unix(id, &address);
	return address;
}

int kvi_local_listen(const struct options *options)
{
	struct address address = address_of(options);
	int fd = kvi_socket_listen(&address);

	if (fd == -EADDRINUSE)
		return kvi_fail(fd,
				"another process is rank 0 of this job (%s) already: each needs a "
				"rank of its own",
				options->local_job);
	return fd;
}

int kvi_local_answer(int listener, const struct options *options)
{
	struct local_answer answer = {.port = options->scheduler.port};
	struct address from;
	int fd = kvi_socket_accept(listener, &from);

	if (fd < 0)
		return fd == -EAGAIN ? 0 : fd;
	kvi_text_copy(answer.token, sizeof(answer.token), options->token);
	if (kvi_socket_trusted_peer(fd))
		send(fd, &answer, sizeof(answer), MSG_NOSIGNAL); /* or it will ask again */
	kvi_socket_close(fd);
	sodium_memzero(&answer, sizeof(answer));
	return 0;
}

int kvi_local_ask(struct options *options, uint64_t deadline)
{
	const struct address address = address_of(options);
	struct local_answer answer;
	int fd = kvi_socket_connect(&address, deadline);
	int status = fd < 0 ? fd : 0;

	if (status == -ECONNREFUSED || status == -ENOMEM) /* the latter: its backlog is full */
		return kvi_fail(-ECONNREFUSED,
				"%s makes this one of %d workers, but rank 0 of the job (%s) isn't "
				"waiting on this host; if it is on another, or in another "
				"container, set KVLANE_RENDEZVOUS or KVLANE_SCHEDULER",
				options->origin, options->workers, options->local_job);
	if (!status && !kvi_socket_trusted_peer(fd))
		status = kvi_fail(-EACCES,
				  "another user holds the socket of this job (%s): set "
				  "KVLANE_RENDEZVOUS to a file of yours",
				  options->local_job);
	if (!status)
		status = kvi_socket_receive(fd, &answer, sizeof(answer), deadline);
	kvi_socket_close(fd);
	if (status)
		return status;
	answer.token[sizeof(answer.token) - 1] = '\0';
	kvi_text_copy(options->token, sizeof(options->token), answer.token);
	options->scheduler = (struct host_port){"127.0.0.1", answer.port};
	sodium_memzero(&answer, sizeof(answer));
	return 0;
}
