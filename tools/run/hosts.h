/* Hosts files, as MXNet, Open MPI and Slurm write them. docs/launching.md has the syntax. */
#pragma once

#include "support/base.h"

enum { USER_MAX = 64, MAX_HOSTS = MAX_WORKERS + MAX_SERVERS };

/* Neither text starts with a dash, or holds anything that a shell would act on. */
struct host {
	char name[HOST_MAX]; /* a name or a bare address, with no brackets */
	char user[USER_MAX]; /* for ssh; empty if not given */
	uint16_t port;       /* ssh's; 0 if not given */
	int slots;           /* its share of the processes; at least 1 */
};

/* In the file's order. A host that is listed again is here once, with the sum of its slots. */
struct hosts {
	struct host *items;
	size_t count, capacity;
};

/* These give at least one host, or fail and leave nothing to free. */
int hosts_read(struct hosts *hosts, const char *path);
/* The text may hold any bytes, and needs no final zero. `source` names it in messages. */
int hosts_parse(struct hosts *hosts, const char *text, size_t length, const char *source);

/* For a file with another syntax. The caller frees the text, even after a failure. */
int hosts_read_text(const char *path, char **text);

void hosts_free(struct hosts *hosts);

struct host_text {
	char text[USER_MAX + HOST_MAX + 16];
};

/* As a hosts file would have it: "node-a", "train@[2001:db8::2]:2222". */
struct host_text host_text(const struct host *host);
