#include "cluster/verdict.h"

#include <fcntl.h>
#include <sodium.h>
#include <unistd.h>

#include "base/error.h"
#include "net/socket.h"

/* The kernel may queue as few as ten datagrams, and every worker can close at one instant. */
static const struct timeval send_patience = {.tv_sec = 1};

int kvi_verdict_connect(void)
{
	const char *name = getenv(VERDICT_VARIABLE);
	uint8_t id[ID_BYTES] = {0};
	struct address address;

	if (!name || sodium_hex2bin(id, sizeof(id), name, strlen(name), NULL, NULL, NULL))
		return -1;
	kvi_address_unix(id, &address);

	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -1;
	if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &send_patience, sizeof(send_patience)) == 0 &&
	    connect(fd, &address.any, address.size) == 0)
		return fd;
	close(fd);
	return -1;
}

void kvi_verdict_send(int fd, const struct job_verdict *verdict)
{
	if (fd >= 0 && TEMP_FAILURE_RETRY(send(fd, verdict, sizeof(*verdict), MSG_NOSIGNAL)) < 0)
		fcntl(fd, F_SETFL, O_NONBLOCK);
}

int kvi_verdict_listen(void)
{
	char name[2 * ID_BYTES + 1];
	uint8_t id[ID_BYTES];
	struct address address;

	randombytes_buf(id, sizeof(id));
	sodium_bin2hex(name, sizeof(name), id, sizeof(id));
	kvi_address_unix(id, &address);

	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) == 0 &&
	    bind(fd, &address.any, address.size) == 0 && setenv(VERDICT_VARIABLE, name, 1) == 0)
		return fd;

	int status = kvi_fail_errno("can't make a socket for the scheduler's verdict");

	if (fd >= 0)
		close(fd);
	return status;
}

bool kvi_verdict_receive(int fd, struct job_verdict *verdict)
{
	enum { MAX_SKIPPED = 64 }; /* or another user could keep the caller from its work */

	for (int skipped = 0; skipped < MAX_SKIPPED; skipped++) {
		_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))] = {0};
		char data[sizeof(*verdict) + 1];
		struct iovec part = {data, sizeof(data)};
		struct msghdr message = {.msg_iov = &part,
					 .msg_iovlen = 1,
					 .msg_control = control,
					 .msg_controllen = sizeof(control)};
		ssize_t bytes = recvmsg(fd, &message, 0);
		struct ucred sender;

		if (bytes < 0)
			break;
		memcpy(&sender, control + CMSG_LEN(0), sizeof(sender));
		if (message.msg_controllen && sender.uid == getuid() &&
		    kvi_verdict_decode(data, (size_t)bytes, verdict))
			return true;
	}
	return false;
}

bool kvi_verdict_decode(const void *data, size_t bytes, struct job_verdict *verdict)
{
	if (bytes != sizeof(*verdict))
		return false;
	memcpy(verdict, data, bytes);
	kvi_text_sanitize(verdict->identity.host, sizeof(verdict->identity.host));
	kvi_text_sanitize(verdict->message, sizeof(verdict->message));
	return verdict->version == WIRE_VERSION && verdict->role <= KVL_ROLE_SCHEDULER;
}
