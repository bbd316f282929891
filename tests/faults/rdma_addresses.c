/* Which addresses and ports rdma_cm uses, as the kernel lists them. Part of big_guest.c's program.
 */
#include <ifaddrs.h>
#include <netdb.h>

#include "support.h"

#define SECOND_IPV4 "198.18.1.1"
#define FIRST_IPV6 "2001:db8::1"

/* The IPv4 address that the guest has given to the interface of rxeN. */
static const char *address_of(const char *interface)
{
	struct ifaddrs *entries;
	char text[64] = "";

	CHECK_OK(getifaddrs(&entries));
	for (struct ifaddrs *at = entries; at && !*text; at = at->ifa_next)
		if (strcmp(at->ifa_name, interface) == 0 && at->ifa_addr &&
		    at->ifa_addr->sa_family == AF_INET)
			CHECK_OK(getnameinfo(at->ifa_addr, sizeof(struct sockaddr_in), text,
					     sizeof(text), NULL, 0, NI_NUMERICHOST));
	freeifaddrs(entries);
	return formatted("%s", text);
}

static void sum_and_stay(struct process *self)
{
	CHECK_CONTAINS(kvl_transport(self->node, 0), "rdma");
	sum_bytes(self, 64 * KIB);
	job_post(self->job, "summed");
	job_await(self->job, "inspected", 1);
}

static struct job *start_with(const char *everyones, const char *servers)
{
	struct job *job = job_create(
		JOB(.workers = 1, .servers = 1, .options = everyones, .body = sum_and_stay));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .options = servers));
	job_spawn(job, PROCESS(.rank = 0));
	job_await(job, "summed", 1);
	return job;
}

/* That many of rdma_cm's listeners, and no others, have this in their address. */
static void finish_with_listeners(struct job *job, int count, const char *part)
{
	shell(formatted("listeners=$(rdma resource show cm_id | grep LISTEN); "
			"[ $(echo \"$listeners\" | wc -l) = %d ] && "
			"[ $(echo \"$listeners\" | grep -c -e 'src-addr .*%s') = %d ] || ! echo "
			"\"$listeners\" >&2",
			count, part, count));
	job_post(job, "inspected");
	job_finish(job);
}

static void change_addresses(const char *verb)
{
	CHECK(getenv("SOFT_ROCE_GUEST")); /* never change a real host's interfaces */
	shell(formatted("ip address %s " SECOND_IPV4 "/24 dev eth1 && ip address %s " FIRST_IPV6
			"/64 dev eth1 nodad",
			verb, verb));
}

TEST(rdma_listens_on_the_given_interface_and_ports)
{
	finish_with_listeners(start_with("interface=eth1", "lanes=2 ports=7400-7401"), 2,
			      formatted("%s:740[01] ", address_of("eth1")));
}

TEST(rdma_listens_on_the_advertised_address)
{
	change_addresses("add");
	finish_with_listeners(start_with(NULL, "lanes=2 advertise=" SECOND_IPV4), 2,
			      SECOND_IPV4 ":");
	/* The worker's device has IPv4 first, and must still find its own IPv6 address. */
	finish_with_listeners(start_with(NULL, "lanes=1 advertise=" FIRST_IPV6), 1, FIRST_IPV6);
	change_addresses("delete");
}

TEST(rdma_follows_a_scheduler_in_ipv6)
{
	change_addresses("add");
	finish_with_listeners(start_with("scheduler=[" FIRST_IPV6 "]:7402 device=rxe1", "lanes=1"),
			      1, FIRST_IPV6);
	change_addresses("delete");
}

TEST(rdma_follows_an_advertised_name)
{
	change_addresses("add");
	shell("cp /etc/hosts /run/hosts && echo '" SECOND_IPV4
	      " fabric' >>/run/hosts && mount --bind /run/hosts /etc/hosts");
	finish_with_listeners(start_with(NULL, "lanes=1 advertise=fabric"), 1, SECOND_IPV4 ":");
	shell("umount /etc/hosts");
	change_addresses("delete");
}
