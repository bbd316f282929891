#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netdb.h>
#include <netpacket/packet.h>
#include <sodium.h>
#include <stdio.h>

#include "base/error.h"
#include "net/socket.h"

enum { IPOIB_BYTES = 20 };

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

static uint8_t prefix_bits(const struct ifaddrs *entry)
{
	struct address mask;

	if (!kvi_address_from(entry->ifa_netmask, &mask))
		return 8 * GID_BYTES;

	struct ip ip = kvi_ip_of(&mask);
	bool v4 = mask.any.sa_family == AF_INET;
	int bits = v4 ? 96 : 0;

	for (int i = bits / 8; i < GID_BYTES; i++)
		bits += __builtin_popcount(ip.bytes[i]);
	return (uint8_t)bits;
}

/* Its 20 bytes run past the end of the struct, for which getifaddrs leaves room. */
static const uint8_t *ipoib_bytes(const struct sockaddr *address)
{
	const struct sockaddr_ll *hardware = (const struct sockaddr_ll *)(const void *)address;

	if (!address || address->sa_family != AF_PACKET ||
	    hardware->sll_hatype != ARPHRD_INFINIBAND || hardware->sll_halen != IPOIB_BYTES)
		return NULL;
	return (const uint8_t *)address + offsetof(struct sockaddr_ll, sll_addr);
}

/* The hardware address ends in the port's GUID, and the broadcast address holds the partition. */
static void describe_ipoib(const struct ifaddrs *entries, struct interface *interface)
{
	size_t length = strcspn(interface->name, ":"); /* an alias has its parent's */

	for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
		const uint8_t *own = ipoib_bytes(entry->ifa_addr);
		const uint8_t *broadcast = own ? ipoib_bytes(entry->ifa_broadaddr) : NULL;

		if (!broadcast || strlen(entry->ifa_name) != length ||
		    strncmp(entry->ifa_name, interface->name, length) != 0)
			continue;
		memcpy(interface->port_guid, own + IPOIB_BYTES - GUID_BYTES, GUID_BYTES);
		interface->partition = (uint16_t)(broadcast[8] << 8 | broadcast[9]);
	}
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
	for (struct ifaddrs *entry = entries; *list && entry; entry = entry->ifa_next) {
		if (!usable_address(entry, &(*list)[count].address))
			continue;
		(*list)[count].prefix_bits = prefix_bits(entry);
		kvi_text_copy((*list)[count].name, IF_NAMESIZE, entry->ifa_name);
		describe_ipoib(entries, &(*list)[count++]);
	}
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

bool kvi_address_same_host(const struct address *a, const struct address *b)
{
	if (a->any.sa_family != b->any.sa_family)
		return false;
	if (a->any.sa_family == AF_INET)
		return a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
	return IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

static int likeness(const struct address *address, const struct address *like)
{
	if (!like || address->any.sa_family != like->any.sa_family)
		return 0;
	return 1 + kvi_address_same_host(address, like);
}

int kvi_address_of_interface_like(const char *name, const struct address *like,
				  struct address *address)
{
	struct interface *list = NULL;
	int count = kvi_interfaces_list(&list);
	int best = -1, best_score = 0;

	for (int i = 0; i < count; i++) {
		int place = kvi_list_place(name, list[i].name);
		int score = likeness(&list[i].address, like) - 3 * place;

		if (place >= 0 && (best < 0 || score > best_score)) {
			best = i;
			best_score = score;
		}
	}
	if (best >= 0)
		*address = list[best].address;
	free(list);
	if (count < 0)
		return count;
	if (best < 0)
		return kvi_fail(-EINVAL, "interface \"%s\" isn't up with an address; there are: %s",
				name, kvi_interfaces_text().text);
	return 0;
}

int kvi_address_of_interface(const char *name, struct address *address)
{
	return kvi_address_of_interface_like(name, NULL, address);
}

bool kvi_address_advertised(const struct options *options, struct address *address)
{
	struct address_list advertised = {.count = 0};
	struct interface *list = NULL;
	bool found = false;

	/* The name may mean something only to the other hosts. */
	if (!options->advertise.host[0] ||
	    kvi_address_resolve(options->advertise.host, 0, &advertised))
		return false;

	int count = kvi_interfaces_list(&list);

	for (unsigned a = 0; a < advertised.count && !found; a++) {
		for (int i = 0; i < count && !found; i++) {
			found = kvi_address_same_host(&list[i].address, &advertised.items[a]) &&
				!kvi_address_is_loopback(&list[i].address) &&
				(!options->interface[0] ||
				 kvi_list_place(options->interface, list[i].name) >= 0);
			if (found)
				*address = list[i].address;
		}
	}
	free(list);
	return found;
}

int kvi_address_for_lanes(const struct options *options, const struct address *to_scheduler,
			  struct address *address)
{
	*address = *to_scheduler;
	if (options->alone || kvi_address_advertised(options, address) || !options->interface[0])
		return 0;
	return kvi_address_of_interface_like(options->interface, to_scheduler, address);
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

struct ip kvi_ip_of(const struct address *address)
{
	struct ip ip = {{[10] = 0xff, 0xff}};

	if (address->any.sa_family == AF_INET)
		memcpy(&ip.bytes[12], &address->v4.sin_addr, sizeof(address->v4.sin_addr));
	else
		memcpy(&ip, &address->v6.sin6_addr, sizeof(ip));
	return ip;
}

struct address kvi_ip_address(const struct ip *ip)
{
	struct address address = {.v6.sin6_family = AF_INET6, .size = sizeof(address.v6)};

	if (ip_is_v4(ip)) {
		address = (struct address){.v4.sin_family = AF_INET, .size = sizeof(address.v4)};
		memcpy(&address.v4.sin_addr, &ip->bytes[12], sizeof(address.v4.sin_addr));
	} else {
		memcpy(&address.v6.sin6_addr, ip, sizeof(*ip));
	}
	return address;
}

struct phrase kvi_ip_text(const struct ip *ip)
{
	struct address address = kvi_ip_address(ip);

	return kvi_address_host(&address);
}
