#include "hosts.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <fcntl.h>
#include <search.h>
#include <strings.h>

enum {
	FILE_BYTES = 4 * MiB,
	LINE_BYTES = 64 * KiB,
	/* Ranges multiply, so a short line could otherwise take for ever. */
	MAX_MENTIONS = 1 << 20,
	RANGE_DIGITS = 9,
	SSH_PORT = 22,
	/* MPICH writes HOST:COUNT. No machine has more CPUs than this, so more is a port. */
	MOST_CPUS = 2048,
};

#define BLANKS " \t"
#define DIGITS "0123456789"
#define USER_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS "._-@"

struct parser {
	struct hosts *hosts;
	void *seen; /* a search tree of struct mention */
	size_t mentions;
	/* What follows the hosts on this line; 0 if not given. */
	int port, number, slots, max_slots; /* the number has no name */
};

struct mention {
	struct host host;
	size_t index;
};

/* Whether it is an IPv6 address both with its last group and without, as 2001:db8::1:2222 is. */
static bool may_end_in_port(const char *name)
{
	const char *colon = strrchr(name, ':');
	char front[HOST_MAX];
	struct in6_addr address;
	int port;

	if (!colon || !kvi_parse_int(colon + 1, 1, UINT16_MAX, &port))
		return false;
	snprintf(front, sizeof(front), "%.*s", (int)(colon - name), name);
	front[strcspn(front, "%")] = '\0';
	return inet_pton(AF_INET6, front, &address) == 1;
}

/* Only ssh has users, and USER@HOST:22 is how people write its address. */
static bool can_only_be_port(const struct host *host)
{
	return host->port > MOST_CPUS || (host->user[0] && host->port == SSH_PORT);
}

struct host_text host_text(const struct host *host)
{
	struct host_text result;
	bool brackets = strchr(host->name, ':') && (host->port || may_end_in_port(host->name));

	snprintf(result.text, sizeof(result.text), "%s%s%s%s%s", host->user,
		 host->user[0] ? "@" : "", brackets ? "[" : "", host->name, brackets ? "]" : "");
	if (host->port)
		kvi_text_append(result.text, sizeof(result.text), "%s%u",
				can_only_be_port(host) ? ":" : " port=", host->port);
	return result;
}

static int compare_mentions(const void *left, const void *right)
{
	const struct host *a = left, *b = right;
	int order = strcasecmp(a->name, b->name);

	if (!order)
		order = strcmp(a->user, b->user);
	return order ? order : a->port - b->port;
}

static int add_host(struct parser *parser, const struct host *host)
{
	struct hosts *hosts = parser->hosts;
	struct mention **known = tfind(host, &parser->seen, compare_mentions);

	if (++parser->mentions > MAX_MENTIONS || (!known && hosts->count == MAX_HOSTS))
		return kvi_fail(-EINVAL, "too many hosts; a job can use %d", MAX_HOSTS);
	if (known) {
		struct host *first = &hosts->items[(*known)->index];

		first->slots = (int)min_u64(first->slots + host->slots, MAX_HOSTS);
		return 0;
	}

	struct mention *mention = malloc(sizeof(*mention));
	if (mention)
		*mention = (struct mention){*host, hosts->count};
	if (!mention || !array_reserve(hosts->items, hosts->capacity, hosts->count + 1) ||
	    !tsearch(mention, &parser->seen, compare_mentions)) {
		free(mention);
		return kvi_fail_memory("the hosts");
	}
	hosts->items[hosts->count++] = *host;
	return 0;
}

/* A resolver takes 4 for 0.0.0.4, and 10.0.0.010 for 10.0.0.8. */
static int check_name(const char *name, bool bracketed)
{
	const char *colon = strrchr(name, ':');
	struct in_addr address;

	if (colon && !bracketed && may_end_in_port(name))
		return kvi_fail(-EINVAL,
				"'%s' could end in a port; write '[%.*s]%s' if it does, or '[%s]'",
				name, (int)(colon - name), name, colon, name);
	if (!name[strspn(name, DIGITS)])
		return kvi_fail(-EINVAL,
				"%s could be a count, ssh's port or a host; write 'HOST slots=%s', "
				"'HOST port=%s', or the host's name or address",
				name, name, name);
	if ((!name[strspn(name, DIGITS ".")] || inet_aton(name, &address)) &&
	    inet_pton(AF_INET, name, &address) != 1)
		return kvi_fail(-EINVAL,
				"'%s' isn't a whole address; write four numbers up to 255 with no "
				"leading zeros, as in 10.0.0.8",
				name);
	return 0;
}

/* For a port that has no name. If the line has slots=N, the number isn't that. */
static int check_port(const struct parser *parser, const struct host *host)
{
	struct host bare = *host;

	if (can_only_be_port(host) || (parser->slots && host->port >= SSH_PORT))
		return 0;
	bare.port = 0;
	return kvi_fail(-EINVAL,
			"%u could be a count of processes or ssh's port; write '%s slots=%u' or "
			"'%s port=%u'",
			host->port, host_text(&bare).text, host->port, host_text(&bare).text,
			host->port);
}

/* [USER@]HOST[:PORT] */
static int parse_host(struct parser *parser, const char *word)
{
	struct host host = {.slots = parser->slots ? parser->slots
						   : (int)max_u64(parser->max_slots, 1)};
	int port = parser->port ? parser->port : parser->number;
	const char *at = strrchr(word, '@'), *rest = at ? at + 1 : word;
	size_t user_length = at ? (size_t)(at - word) : 0;
	struct host_port address;

	if (at &&
	    (!user_length || user_length >= USER_MAX || strspn(word, USER_LETTERS) < user_length))
		return kvi_fail(-EINVAL, "'%s' has no valid user name before its @", word);
	if (*word == '-' || rest[*rest == '['] == '-')
		return kvi_fail(-EINVAL,
				"'%s' starts with a dash; ssh's options belong in ~/.ssh/config",
				word);
	if (!kvi_parse_host_port(rest, &address))
		return kvi_fail(
			-EINVAL,
			"'%s' isn't HOST, HOST:PORT or [IPV6]:PORT, with a port up to 65535", word);
	if (address.port && port)
		return kvi_fail(-EINVAL, "'%s' is followed by a second port, %d", word, port);

	memcpy(host.user, word, user_length);
	kvi_text_copy(host.name, sizeof(host.name), address.host);
	host.port = address.port ? address.port : port;

	int status = check_name(host.name, *rest == '[');

	if (!status && host.port && !parser->port)
		status = check_port(parser, &host);
	return status ? status : add_host(parser, &host);
}

/* Returns how many digits there were; 0 if none or too many. */
static int read_number(const char **text, long *number)
{
	size_t digits = strspn(*text, DIGITS);

	if (!digits || digits > RANGE_DIGITS)
		return 0;
	*number = strtol(*text, NULL, 10);
	*text += digits;
	return (int)digits;
}

/* Slurm's ranges: node-[08-10,12], rack[1-2]-node[1-4]. An IPv6 address has colons instead. */
static int expand_ranges(struct parser *parser, const char *word)
{
	const char *open = strchr(word, '['), *close = open ? strchr(open, ']') : NULL;

	if (!close || memchr(open, ':', close - open))
		return parse_host(parser, word);
	for (const char *at = open; at != close;) {
		char expanded[sizeof(struct host_text)];
		long first = 0, last;

		at++;
		int width = read_number(&at, &first);
		last = first;
		if (width && *at == '-') {
			at++;
			width = read_number(&at, &last) ? width : 0;
		}
		if (!width || last < first || (*at != ',' && at != close))
			return kvi_fail(-EINVAL,
					"'%s' has a bad range; a good one is node-[08-10,12]",
					word);
		for (long number = first; number <= last; number++) {
			int length = snprintf(expanded, sizeof(expanded), "%.*s%0*ld%s",
					      (int)(open - word), word, width, number, close + 1);
			int status = (size_t)length < sizeof(expanded)
					     ? expand_ranges(parser, expanded)
					     : kvi_fail(-EINVAL, "a host's name is too long");
			if (status)
				return status;
		}
	}
	return 0;
}

/* Commas part hosts, except within brackets. */
static int parse_list(struct parser *parser, char *list)
{
	bool bracketed = false;

	for (char *at = list, *word = list;; at++) {
		bracketed = *at == '[' || (bracketed && *at != ']');
		if (*at && (*at != ',' || bracketed))
			continue;
		bool last = !*at;
		*at = '\0';
		int status = *word ? expand_ranges(parser, word) : 0;
		if (status || last)
			return status;
		word = at + 1;
	}
}

static int *setting_named(struct parser *parser, const char *name)
{
	if (!strcasecmp(name, "max_slots") || !strcasecmp(name, "max-slots"))
		return &parser->max_slots;
	if (!strcasecmp(name, "slots"))
		return &parser->slots;
	return strcasecmp(name, "port") ? NULL : &parser->port;
}

static int parse_setting(struct parser *parser, char *word)
{
	char *equals = strchr(word, '=');

	if (!equals) {
		if (!parser->number && kvi_parse_int(word, 1, UINT16_MAX, &parser->number))
			return 0;
		return kvi_fail(-EINVAL, "'%s' is neither port=N nor slots=N; a line has one host",
				word);
	}
	*equals = '\0';
	int *number = setting_named(parser, word);
	int most = number == &parser->port ? UINT16_MAX : MAX_HOSTS;

	if (!number)
		return kvi_fail(-EINVAL, "'%s' is unknown; there are port, slots and max_slots",
				word);
	if (*number)
		return kvi_fail(-EINVAL, "%s is given twice", word);
	if (!kvi_parse_int(equals + 1, 1, most, number))
		return kvi_fail(-EINVAL, "%s is '%s'; it must be a whole number from 1 to %d", word,
				equals + 1, most);
	return 0;
}

/* So that "slots = 2" and "node-a, node-b" are each one word. */
static void close_gaps(char *line)
{
	char *end = line;

	for (const char *at = line; *at; at++) {
		size_t blanks = strspn(at, BLANKS);

		if (blanks) {
			at += blanks - 1;
			if (end == line || strchr("=,", end[-1]) || strchr("=,", at[1]))
				continue;
		}
		*end++ = *at;
	}
	*end = '\0';
}

/* Without its comment. Text that was pasted from a page may have no-break spaces. */
static int copy_line(char *line, const char *text, size_t length)
{
	for (size_t i = 0, used = 0;; i++) {
		if (i == length || text[i] == '#') {
			line[used] = '\0';
			return 0;
		}
		if (used == LINE_BYTES - 1)
			return kvi_fail(-EINVAL, "it is longer than %d bytes", LINE_BYTES - 1);
		if (length - i >= 2 && !memcmp(text + i, "\xc2\xa0", 2)) {
			line[used++] = ' ';
			i++;
		} else if (length - i >= 3 && !memcmp(text + i, "\xef\xbb\xbf", 3)) {
			i += 2; /* a byte-order mark, where files were joined */
		} else if (isprint((unsigned char)text[i]) || text[i] == '\t') {
			line[used++] = text[i];
		} else {
			return kvi_fail(-EINVAL,
					"byte 0x%02x is in no host's name; retype it in ASCII",
					(unsigned char)text[i]);
		}
	}
}

static int parse_line(struct parser *parser, char *line)
{
	char *position;

	close_gaps(line);
	char *list = strtok_r(line, BLANKS, &position);
	if (!list)
		return 0;
	parser->port = parser->number = parser->slots = parser->max_slots = 0;
	for (char *word; (word = strtok_r(NULL, BLANKS, &position));)
		if (parse_setting(parser, word))
			return -EINVAL;
	if (parser->port && parser->number)
		return kvi_fail(-EINVAL, "%d would be a second port; for a count, write slots=%d",
				parser->number, parser->number);
	return parse_list(parser, list);
}

int hosts_parse(struct hosts *hosts, const char *text, size_t length, const char *source)
{
	struct parser parser = {.hosts = hosts};
	char line[LINE_BYTES];
	int status = 0;

	*hosts = (struct hosts){0};
	for (size_t start = 0, end, number = 1; start < length && !status; number++) {
		for (end = start; end < length && text[end] != '\n' && text[end] != '\r';)
			end++;
		status = copy_line(line, text + start, end - start);
		if (!status)
			status = parse_line(&parser, line);
		if (status)
			kvi_error_set("%s, line %zu: %s", source, number, kvl_error());
		start = end + 1 + (length - end >= 2 && !memcmp(text + end, "\r\n", 2));
	}
	tdestroy(parser.seen, free);
	if (!status && !hosts->count)
		status = kvi_fail(-EINVAL, "%s has no hosts", source);
	if (status)
		hosts_free(hosts);
	return status;
}

/* The file may be a pipe, as in -H <(scontrol show hostnames), so this waits for a writer. */
int hosts_read_text(const char *path, char **text)
{
	*text = malloc(FILE_BYTES);
	if (!*text)
		return kvi_fail_memory("the hosts");
	return kvi_file_take_text("hosts file", path, open(path, O_RDONLY | O_CLOEXEC), *text,
				  FILE_BYTES);
}

int hosts_read(struct hosts *hosts, const char *path)
{
	char *text;
	int status = hosts_read_text(path, &text);

	*hosts = (struct hosts){0};
	if (!status)
		status = hosts_parse(hosts, text, strlen(text), path);
	free(text);
	return status;
}

void hosts_free(struct hosts *hosts)
{
	free(hosts->items);
	*hosts = (struct hosts){0};
}
