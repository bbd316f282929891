/* The calls of kvlane/network.h. */
#include "support.h"

enum { SERVERS = 2, LANES = 2, LINKS = SERVERS * LANES };

static struct kvl_host host_of(struct process *self, int server)
{
	struct kvl_host host = {.size = sizeof(host)};

	CHECK_OK(kvl_get_host(self->node, server, &host));
	return host;
}

static void look_at_hosts(struct process *self)
{
	struct kvl_host own = host_of(self, KVL_THIS_NODE), last = host_of(self, SERVERS - 1);
	char name[sizeof(own.name)] = "";

	CHECK_OK(gethostname(name, sizeof(name) - 1));
	CHECK(!strcmp(own.name, name) && !strcmp(last.name, name));
	CHECK(!memcmp(own.id, last.id, sizeof(own.id)));
	CHECK(own.address[0] && !strcmp(own.address, last.address));
	CHECK_FAILS(kvl_get_host(self->node, SERVERS, &own), -EINVAL, "no server 2");
	CHECK_FAILS(kvl_get_host(self->node, -2, &own), -EINVAL, "no server -2");
	CHECK_FAILS(kvl_get_host(self->node, 0, NULL), -EINVAL, "host is NULL");
	own.size = 0;
	CHECK_FAILS(kvl_get_host(self->node, 0, &own), -EINVAL, "size field");
}

TEST(a_worker_knows_its_own_host_and_its_servers)
{
	run_job(JOB(.workers = 1, .servers = SERVERS, .body = look_at_hosts));
}

static void look_at_links(struct process *self)
{
	struct kvl_link_end own = {.size = sizeof(own)}, lane = own;
	bool is_tcp = !strcmp(test_transport(), "tcp");

	for (size_t link = 0; link < LINKS; link++) {
		CHECK_OK(kvl_link_ends(self->node, link, &own, &lane));
		CHECK(!strcmp(own.host, host_of(self, KVL_THIS_NODE).name));
		CHECK(!strcmp(lane.host, own.host));
		CHECK_EQ(lane.mtu > 0, !test_is_on(ON_SHM));
		if (test_is_on(ON_RDMA)) {
			CHECK_CONTAINS(lane.device, ":"); /* before the port */
			CHECK(strlen(own.gid) > strlen("::") && strlen(lane.gid) > strlen("::"));
			continue;
		}
		CHECK(!strcmp(lane.device, is_tcp ? "lo" : ""));
		CHECK_EQ(own.counter_count, is_tcp);
		CHECK_EQ(own.counters[0].is_retry, is_tcp);
	}
	CHECK_OK(kvl_link_ends(self->node, 0, &own, NULL));
	CHECK_FAILS(kvl_link_ends(self->node, LINKS, &own, NULL), -ENOENT, "has 4 links");
	CHECK_FAILS(kvl_link_ends(self->node, 0, NULL, &lane), -EINVAL, "own is NULL");
	lane.size = 0;
	CHECK_FAILS(kvl_link_ends(self->node, 0, &own, &lane), -EINVAL, "size field");
}

TEST(both_ends_of_each_link_are_described)
{
	run_job(JOB(.workers = 1, .servers = SERVERS, .options = "lanes=2", .body = look_at_links));
}

static void look_at_a_peers_link(struct process *self)
{
	struct kvl_link_end own = {.size = sizeof(own)}, lane = own;
	kvl_group *group;

	CHECK_OK(kvl_group_open(self->node, "pair", NULL, 0, &group));
	CHECK_OK(kvl_group_barrier(group, NULL));
	CHECK_OK(kvl_link_ends(self->node, 1, &own, NULL));
	CHECK(!strcmp(own.host, host_of(self, KVL_THIS_NODE).name));
	CHECK_EQ(own.mtu > 0, !test_is_on(ON_SHM));
	CHECK_FAILS(kvl_link_ends(self->node, 1, &own, &lane), -ENOENT, "links to lanes");
	CHECK_FAILS(kvl_link_ends(self->node, 2, &own, NULL), -ENOENT, "no link 2");
	/* Or the other might hang up first. */
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_group_close(group));
}

TEST(a_worker_describes_its_own_end_of_a_groups_link)
{
	run_job(JOB(.workers = 2, .servers = 1, .options = "lanes=1",
		    .body = look_at_a_peers_link));
}

static void follow_keys(struct process *self)
{
	kvl_key *large = declare_words(self, "large", LINKS * MIB, KVL_MODE_ASYNC);
	uint32_t *words = alloc_words(self, 64, 1);
	unsigned seen = 0;

	for (int i = 0; i < LINKS; i++) {
		kvl_key *small = declare_words(self, formatted("small%d", i), 64, KVL_MODE_ASYNC);
		struct kvl_link_counters before = {.size = sizeof(before)}, after = before;
		int link = kvl_key_link(small, 0);

		CHECK_OK(kvl_counters(self->node, link, &before));
		CHECK_OK(kvl_push(small, words, 64, NULL));
		CHECK_OK(kvl_counters(self->node, link, &after));
		CHECK_EQ(after.bytes_sent - before.bytes_sent, 64);
		CHECK_FAILS(kvl_key_link(small, 1), -ENOENT, "has no stripe 1");
		CHECK_BETWEEN(kvl_key_link(large, i), 0, LINKS - 1);
		seen |= 1U << kvl_key_link(large, i);
	}
	CHECK_EQ(seen, (1U << LINKS) - 1);
	CHECK_FAILS(kvl_key_link(NULL, 0), -EINVAL, "the key is NULL");
}

TEST(a_keys_stripes_travel_on_the_links_that_it_names)
{
	run_job(JOB(.workers = 1, .servers = SERVERS, .options = "lanes=2", .body = follow_keys));
}

struct secrets {
	char of_rank[2][KVL_SECRET_TEXT];
};

static void derive_secrets(struct process *self)
{
	char *own = ((struct secrets *)self->job->shared)->of_rank[self->rank];
	char other[KVL_SECRET_TEXT];

	CHECK_OK(kvl_derive_secret(self->node, "store", own));
	CHECK_OK(kvl_derive_secret(self->node, "stored", other));
	CHECK_EQ(strlen(own), KVL_SECRET_TEXT - 1);
	CHECK(strcmp(own, other) != 0);
	CHECK_FAILS(kvl_derive_secret(self->node, NULL, other), -EINVAL, "purpose is NULL");
	CHECK_FAILS(kvl_derive_secret(self->node, "", NULL), -EINVAL, "secret is NULL");
}

TEST(a_derived_secret_is_shared_by_one_jobs_workers_only)
{
	const struct job_plan *plan =
		JOB(.workers = 2, .options = "token=the-same", .body = derive_secrets);
	const struct secrets *first = run_job(plan)->shared, *second = run_job(plan)->shared;

	CHECK(!strcmp(first->of_rank[0], first->of_rank[1]));
	CHECK(strcmp(first->of_rank[0], second->of_rank[0]) != 0);
}
