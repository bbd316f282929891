#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sodium.h>
#include <stdio.h>

#include "base/error.h"
#include "net/socket.h"

bool kvi_address_from(const struct sockaddr *from, struct address *address)
{
	if (!from || (from->sa_family != AF_INET && from->sa_family != AF_INET6))
		return false;
	memset(address, 0, sizeof(*address));
	address->size = from->sa_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6);
	memcpy(address, from, address->size);
	return true;
}

int kvi_address_resolve(const char *host, uint16_t port, struct address_list *list)
{
	static const int families[] = {AF_INET, AF_INET6};
	const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
	struct addrinfo *found;
	int cause = getaddrinfo(host, NULL, &hints, &found);

	if (cause == EAI_SYSTEM)
		return kvi_fail_errno("can't look up \"%s\"", host);
	if (cause)
		return kvi_fail(-EHOSTUNREACH, "can't look up \"%s\": %s", host,
				gai_strerror(cause));
	list->count = 0;
	for (size_t i = 0; i < ARRAY_SIZE(families); i++)
		for (struct addrinfo *at = found; at && list->count < MAX_ADDRESSES;
		     at = at->ai_next)
			if (at->ai_family == families[i] &&
			    kvi_address_from(at->ai_addr, &list->items[list->count]))
				kvi_address_set_port(&list->items[list->count++], port);
	freeaddrinfo(found);
	return list->count ? 0 : kvi_fail(-EHOSTUNREACH, "\"%s\" has no IP address", host);
}

void kvi_address_unix(const uint8_t id[ID_BYTES], struct address *address)
{
	char hex[2 * ID_BYTES + 1];

	*address = (struct address){.local.sun_family = AF_UNIX};
	sodium_bin2hex(hex, sizeof(hex), id, ID_BYTES);
	int length = snprintf(address->local.sun_path + 1, sizeof(address->local.sun_path) - 1,
			      "kvlane-%s", hex);
	address->size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

/* A link-local address means nothing to another host without a zone of that host's. */
static bool usable_address(const struct ifaddrs *entry, struct address *address)
{
	return entry->ifa_flags & IFF_UP && kvi_address_from(entry->ifa_addr, address) &&
	       !(address->any.sa_family == AF_INET6 &&
		 IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

int kvi_interfaces_list(struct interface **list)
{
	struct ifaddrs *entries;
	size_t most = 1;
	int count = 0;

	if (getifaddrs(&entries) < 0)
		return kvi_fail_errno("can't list the network interfaces");
	for (struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
		most++;
	*list = calloc(most, sizeof(**list));
	/* getifaddrs gives every IPv4 address before the first IPv6 one. */
	for (struct ifaddrs *entry = entries; *list && entry; entry = entry->ifa_next)
		if (usable_address(entry, &(*list)[count].address))
			kvi_text_copy((*list)[count++].name, IF_NAMESIZE, entry->ifa_name);
	freeifaddrs(entries);
	return *list ? count : kvi_fail_memory("the list of network interfaces");
}

struct phrase kvi_interfaces_text(void)
{
	struct phrase phrase = {""};
	struct interface *list = NULL;
	int count = kvi_interfaces_list(&list);

	for (int i = 0; i < count; i++)
		kvi_text_append(phrase.text, sizeof(phrase.text), "%s%s %s", i ? ", " : "",
				list[i].name, kvi_address_host(&list[i].address).text);
	free(list);
	return phrase;
}

int kvi_address_of_interface(const char *name, struct address *address)
{
	struct interface *list = NULL;
	int count = kvi_interfaces_list(&list);
	int found = 0;

	while (found < count && strcmp(list[found].name, name) != 0)
		found++;
	if (found < count)
		*address = list[found].address;
	free(list);
	if (found == count)
		return kvi_fail(-EINVAL, "interface \"%s\" isn't up with an address; there are: %s",
				name, kvi_interfaces_text().text);
	return count < 0 ? count : 0;
}

uint16_t kvi_address_port(const struct address *address)
{
	return ntohs(address->any.sa_family == AF_INET ? address->v4.sin_port
						       : address->v6.sin6_port);
}

void kvi_address_set_port(struct address *address, uint16_t port)
{
	if (address->any.sa_family == AF_INET)
		address->v4.sin_port = htons(port);
	else
		address->v6.sin6_port = htons(port);
}

bool kvi_address_is_loopback(const struct address *address)
{
	if (address->any.sa_family == AF_INET)
		return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
	return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

struct phrase kvi_address_host(const struct address *address)
{
	struct phrase phrase = {"a Unix socket"};

	if (address->any.sa_family != AF_UNIX)
		getnameinfo(&address->any, address->size, phrase.text, sizeof(phrase.text), NULL, 0,
			    NI_NUMERICHOST);
	return phrase;
}

struct phrase kvi_address_text(const struct address *address)
{
	struct phrase phrase = kvi_address_host(address);
	bool v6 = address->any.sa_family == AF_INET6;

	if (address->any.sa_family != AF_UNIX)
		snprintf(phrase.text, sizeof(phrase.text), "%s%s%s:%u", v6 ? "[" : "",
			 kvi_address_host(address).text, v6 ? "]" : "", kvi_address_port(address));
	return phrase;
}
