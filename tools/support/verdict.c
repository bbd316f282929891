#include "verdict.h"

#include <sodium.h>

#include "net/socket.h"

int verdict_listen(void)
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

	close_fd(&fd);
	return status;
}

bool verdict_receive(int fd, struct job_verdict *verdict)
{
	enum { MAX_SKIPPED = 64 }; /* another user mustn't keep the caller from its other work */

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
		    verdict_decode(data, (size_t)bytes, verdict))
			return true;
	}
	return false;
}

bool verdict_decode(const void *data, size_t bytes, struct job_verdict *verdict)
{
	if (bytes != sizeof(*verdict))
		return false;
	memcpy(verdict, data, bytes);
	kvi_text_sanitize(verdict->identity.host, sizeof(verdict->identity.host));
	kvi_text_sanitize(verdict->message, sizeof(verdict->message));
	return verdict->version == WIRE_VERSION && verdict->role <= KVL_ROLE_SCHEDULER;
}
