#include "cluster/verdict.h"

#include <fcntl.h>
#include <sodium.h>
#include <unistd.h>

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
