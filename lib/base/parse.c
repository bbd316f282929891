/* Values as people type them. Nothing here depends on the locale. */
#include <arpa/inet.h>
#include <stdio.h>
#include <strings.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/option_table.h"

/* Returns what follows the digits, or NULL if there are none or too many. */
static const char *read_digits(const char *text, uint64_t *value)
{
	const char *start = text;

	for (*value = 0; *text >= '0' && *text <= '9'; text++)
		if (__builtin_mul_overflow(*value, 10, value) ||
		    __builtin_add_overflow(*value, *text - '0', value))
			return NULL;
	return text == start ? NULL : text;
}

bool kvi_parse_int(const char *text, long low, long high, int *value)
{
	bool negative = *text == '-';
	uint64_t magnitude;
	const char *end = read_digits(text + (negative || *text == '+'), &magnitude);

	if (!end || *end || magnitude > INT_MAX)
		return false;

	long number = negative ? -(long)magnitude : (long)magnitude;

	if (number < low || number > high)
		return false;
	*value = (int)number;
	return true;
}

bool kvi_parse_hex(const char *text, long low, long high, int *value)
{
	if (strncasecmp(text, "0x", 2) == 0)
		text += 2;

	size_t digits = strspn(text, "0123456789abcdefABCDEF");
	long number = strtol(text, NULL, 16);

	if (!digits || text[digits] || number < low || number > high)
		return false;
	*value = (int)number;
	return true;
}

bool kvi_parse_bytes(const char *text, uint64_t *bytes)
{
	static const char prefixes[] = "kmgt";
	uint64_t number;
	unsigned shift = 0;

	text = read_digits(text, &number);
	if (!text)
		return false;
	text += strspn(text, " ");

	const char *prefix = *text ? strchr(prefixes, *text | 0x20) : NULL;

	if (prefix) {
		shift = 10 * (unsigned)(prefix - prefixes + 1);
		text += (text[1] | 0x20) == 'i' ? 2 : 1;
	}
	if ((*text && strcasecmp(text, "b") != 0) || number > UINT64_MAX >> shift)
		return false;
	*bytes = number << shift;
	return true;
}

bool kvi_parse_seconds(const char *text, uint64_t *nanoseconds)
{
	uint64_t whole = 0;

	if (text[0] != '.' || text[1] < '0' || text[1] > '9')
		text = read_digits(text, &whole);
	if (!text || whole > INT_MAX)
		return false;
	*nanoseconds = whole * SECOND;
	if (*text == '.')
		for (uint64_t unit = SECOND / 10; *++text >= '0' && *text <= '9'; unit /= 10)
			*nanoseconds += (uint64_t)(*text - '0') * unit;
	return !*text || strcasecmp(text, "s") == 0;
}

static bool is_name(const char *text)
{
	static const char name_letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
					   "0123456789.-_";

	return *text && !text[strspn(text, name_letters)];
}

static bool is_host(const char *host)
{
	const char *zone = strchr(host, '%'); /* of a link-local address */
	char bare[HOST_MAX];
	struct in6_addr address;

	if (!strchr(host, ':'))
		return is_name(host);
	kvi_text_copy(bare, sizeof(bare), host);
	bare[strcspn(bare, "%")] = '\0';
	return inet_pton(AF_INET6, bare, &address) == 1 && (!zone || is_name(zone + 1));
}

bool kvi_parse_host_port(const char *text, struct host_port *address)
{
	const char *colon = strchr(text, ':');
	const char *end = text + strlen(text);
	const char *rest = end;
	int port = 0;

	if (*text == '[') {
		end = strchr(++text, ']');
		if (!end)
			return false;
		rest = end + 1;
	} else if (colon && !strchr(colon + 1, ':')) {
		rest = end = colon;
	}
	if (*rest && (*rest != ':' || !kvi_parse_int(rest + 1, 1, UINT16_MAX, &port)))
		return false;
	if ((size_t)(end - text) >= sizeof(address->host))
		return false;
	memcpy(address->host, text, (size_t)(end - text));
	address->host[end - text] = '\0';
	address->port = (uint16_t)port;
	return is_host(address->host);
}

int kvi_parse_hosts(const char *text, const char *source, struct host_list *list)
{
	while (*(text += strspn(text, " \t\r\n"))) {
		size_t length = strcspn(text, ",");
		char entry[2 * HOST_MAX];
		struct host_port address;

		snprintf(entry, sizeof(entry), "%.*s", (int)min_u64(length, sizeof(entry)), text);
		kvi_text_trim(entry, sizeof(entry), entry);
		if (length >= sizeof(entry) || !kvi_parse_host_port(entry, &address) ||
		    !address.port)
			return kvi_fail(-EINVAL,
					"%s has \"%s\" for task %d, but each must be HOST:PORT, "
					"with commas between",
					source, kvi_value_text(entry).text, list->count);
		if (!list->count++)
			list->first = address;
		text += length + (text[length] == ',');
	}
	return 0;
}
