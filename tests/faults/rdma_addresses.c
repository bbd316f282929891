/* Which addresses an RDMA link uses. Part of big_guest.c's program. */
#include "support.h"

#define FIRST_IPV4 "198.51.100.1" /* which the guest has given to eth1 */
#define SECOND_IPV4 "198.18.1.1"
#define FIRST_IPV6 "2001:db8::1"

static void check_lanes_addresses(struct process *self)
{
	struct kvl_link_end own = {.size = sizeof(own)}, lane = own;
	const char *address = self->argument;
	const char *gid = formatted("%s%s", strchr(address, ':') ? "" : "::ffff:", address);

	sum_bytes(self, 64 * KIB);
	for (size_t link = 0; link < 2; link++) {
		CHECK_OK(kvl_link_ends(self->node, link, &own, &lane));
		CHECK_CONTAINS(own.device, "rxe1");
		if (strcmp(lane.gid, gid) != 0)
			FAIL("lane %zu sends from %s, and not from %s", link, lane.gid, gid);
	}
}

static void check_lanes_use(const char *address, const char *everyones, const char *servers)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = everyones,
					 .body = check_lanes_addresses, .argument = address));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job,
		  PROCESS(.role = KVL_ROLE_SERVER, .options = formatted("lanes=2 %s", servers)));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

static void change_addresses(const char *verb)
{
	CHECK(getenv("SOFT_ROCE_GUEST")); /* never change a real host's interfaces */
	shell(formatted("ip address %s " SECOND_IPV4 "/24 dev eth1 && ip address %s " FIRST_IPV6
			"/64 dev eth1 nodad",
			verb, verb));
}

TEST(rdma_uses_the_given_interface)
{
	check_lanes_use(FIRST_IPV4, "interface=eth1", "");
}

TEST(rdma_uses_the_advertised_address)
{
	change_addresses("add");
	check_lanes_use(SECOND_IPV4, NULL, "advertise=" SECOND_IPV4);
	/* The worker's device has IPv4 first, and must still find its own IPv6 address. */
	check_lanes_use(FIRST_IPV6, NULL, "advertise=" FIRST_IPV6);
	change_addresses("delete");
}

TEST(rdma_follows_a_scheduler_in_ipv6)
{
	change_addresses("add");
	check_lanes_use(FIRST_IPV6, "scheduler=[" FIRST_IPV6 "]:7402 device=rxe1", "");
	change_addresses("delete");
}

TEST(rdma_follows_an_advertised_name)
{
	change_addresses("add");
	shell("cp /etc/hosts /run/hosts && echo '" SECOND_IPV4
	      " fabric' >>/run/hosts && mount --bind /run/hosts /etc/hosts");
	check_lanes_use(SECOND_IPV4, NULL, "advertise=fabric");
	shell("umount /etc/hosts");
	change_addresses("delete");
}
