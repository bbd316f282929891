/* An input is a hosts file. */
#include <ctype.h>
#include <stdio.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"
#include "run/hosts.h"

/* Checking more hosts than this finds nothing new, and takes long. */
enum { MOST_COMPARED = 64 };

static bool is_safe_for_ssh(const char *text, size_t size)
{
	if (*text == '-' || strnlen(text, size) == size)
		return false;
	while (isalnum((unsigned char)*text) || (*text && strchr("._-@:%", *text)))
		text++;
	return !*text;
}

static bool same_host(const struct host *a, const struct host *b)
{
	return !strcasecmp(a->name, b->name) && !strcmp(a->user, b->user) && a->port == b->port;
}

static void check_round_trip(const struct host *host)
{
	char line[sizeof(struct host_text) + 32];
	int length = snprintf(line, sizeof(line), "%s slots=%d", host_text(host).text, host->slots);
	struct hosts again;

	require(!fails(hosts_parse(&again, line, (size_t)length, "the copy")));
	require(again.count == 1 && same_host(again.items, host));
	require(again.items->slots == host->slots);
	hosts_free(&again);
}

static void check_hosts(const struct hosts *hosts)
{
	require(hosts->count >= 1 && hosts->count <= MAX_HOSTS);
	for (size_t i = 0; i < min_u64(hosts->count, MOST_COMPARED); i++) {
		const struct host *host = &hosts->items[i];

		require(host->name[0] && is_safe_for_ssh(host->name, sizeof(host->name)));
		require(is_safe_for_ssh(host->user, sizeof(host->user)));
		require(host->slots >= 1 && host->slots <= MAX_HOSTS);
		for (size_t earlier = 0; earlier < i; earlier++)
			require(!same_host(&hosts->items[earlier], host));
		check_round_trip(host);
	}
}

static int read_as_file(struct hosts *hosts, struct bytes input)
{
	int fd = memfd_create("hosts", MFD_CLOEXEC);
	char path[32];

	require(write(fd, input.data, input.size) == (ssize_t)input.size);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);

	int status = hosts_read(hosts, path);

	close(fd);
	return status;
}

void fuzz_one(struct bytes input)
{
	/* A file is slower, and differs only in that it must be UTF-8. */
	bool as_file = input.size && (uint8_t)input.data[0] >= 0x80;
	struct hosts hosts;

	if (fails(as_file ? read_as_file(&hosts, input)
			  : hosts_parse(&hosts, input.data, input.size, "hosts"))) {
		require(!hosts.items && !hosts.count &&
			strstr(kvl_error(), as_file ? "/fd/" : "hosts"));
		return;
	}
	check_hosts(&hosts);
	hosts_free(&hosts);
}

void fuzz_write_seeds(void)
{
	static const char *const texts[] = {
		"node-a\nnode-b\r\nNODE-A # again\n", "node-a slots=4 max_slots = 8\nnode-b 2222\n",
		"train@node-a:2222, node-b\n",        "[::1]:2222\nfe80::1%lo\n127.0.0.1\n",
		"rack[1-2]-node[08-10,12]\n",         "\xef\xbb\xbfnode-a\xc2\xa0max-slots=2\n",
	};
	static const char utf16[] = "\xff\xfen\0\r\0\n";

	add_text_seeds(texts, ARRAY_SIZE(texts));
	add_seed(utf16, sizeof(utf16));
}
