/* Sends and receives. */
#include "groups.h"

/* One that travels at once, and one that waits for its receive. */
static const size_t sizes[] = {12, 700 * KIB};

static uint32_t *make_words(size_t bytes, uint32_t step)
{
	uint32_t *words = malloc(bytes + 1);

	CHECK(words);
	fill_words(words, bytes, step);
	return words;
}

static void receive_words(kvl_group *group, size_t bytes, int from, uint32_t tag, uint32_t step)
{
	uint32_t *words = make_words(bytes, 0);

	CHECK_OK(kvl_group_receive(group, words, bytes, from, tag, NULL, NULL));
	check_words(words, bytes, step);
	free(words);
}

/* The buffer is spoilt as soon as the send is complete. */
static void send_words(kvl_group *group, size_t bytes, int to, uint32_t tag, uint32_t step)
{
	uint32_t *words = make_words(bytes, step);

	CHECK_OK(kvl_group_send(group, words, bytes, to, tag, NULL));
	fill_words(words, bytes, 0);
	free(words);
}

static void play_ping_pong(struct process *self)
{
	kvl_group *group = open_group(self, "pair", "10");
	int rank = kvl_group_rank(group);
	uint32_t step = 0;

	for (size_t power = 4; power <= scaled(4 * MIB, MIB); power *= 2) {
		for (size_t bytes = power - 4; bytes <= power + 4; bytes += 4) {
			for (int sender = 0; sender < 2; sender++) {
				if (rank == sender)
					send_words(group, bytes, !rank, UINT32_MAX, ++step);
				else
					receive_words(group, bytes, !rank, UINT32_MAX, ++step);
			}
		}
	}
}

TEST(messages_of_every_size_arrive)
{
	run_job(JOB(.workers = 2, .body = play_ping_pong));
	if (test_is_on(ON_HOST))
		run_job(JOB(.workers = 2, .options = "ring_bytes=4K", .body = play_ping_pong));
}

/* Message i has tag i % TAGS, and the large and the small alternate within each tag. */
static void receive_tags_backwards(struct process *self)
{
	enum { TAGS = 3, MESSAGES = 4 * TAGS };
	kvl_group *group = open_group(self, "pair", NULL);
	kvl_request requests[MESSAGES];
	uint32_t *words[MESSAGES];

	if (self->rank) {
		exercise(group, CALL(.count = MANY)); /* no send holds up a collective */
		for (uint32_t tag = TAGS; tag-- > 0;)
			for (uint32_t i = tag; i < MESSAGES; i += TAGS)
				receive_words(group, sizes[i % 2], 0, tag, i + 1);
		return;
	}
	for (uint32_t i = 0; i < MESSAGES; i++) {
		words[i] = make_words(sizes[i % 2], i + 1);
		CHECK_OK(kvl_group_send(group, words[i], sizes[i % 2], 1, i % TAGS, &requests[i]));
	}
	exercise(group, CALL(.count = MANY));
	for (uint32_t i = 0; i < MESSAGES; i++) {
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		free(words[i]);
	}
}

TEST(tags_are_received_in_any_order_and_each_in_the_order_sent)
{
	run_job(JOB(.workers = 2, .body = receive_tags_backwards));
}

static void receive_from_anyone(struct process *self)
{
	enum { EACH = 6, TAG = 7 };
	kvl_group *group = open_group(self, "all", "2031");
	int rank = kvl_group_rank(group);
	uint32_t *words = make_words(sizes[1], 0), next[4] = {0};

	for (uint32_t i = 0; rank && i < EACH; i++)
		send_words(group, sizes[i % 2], 0, TAG, 100 * (uint32_t)rank + i);
	for (int i = 0; !rank && i < 3 * EACH; i++) {
		struct kvl_received received;

		CHECK_OK(kvl_group_receive(group, words, sizes[1], KVL_ANY_MEMBER, TAG, &received,
					   NULL));
		CHECK_BETWEEN(received.from, 1, 3);
		CHECK_EQ(received.bytes, sizes[next[received.from] % 2]);
		check_words(words, received.bytes,
			    100 * (uint32_t)received.from + next[received.from]++);
	}
	free(words);
}

TEST(a_receive_from_any_member_says_who_sent_how_much)
{
	run_job(JOB(.workers = 4, .body = receive_from_anyone));
}

static void post_receives_first(struct process *self)
{
	static const int senders[] = {1, KVL_ANY_MEMBER, 1, KVL_ANY_MEMBER};
	kvl_group *group = open_group(self, "pair", NULL);
	kvl_request requests[4];
	int got[4];

	for (int i = 0; !self->rank && i < 4; i++)
		CHECK_OK(kvl_group_receive(group, &got[i], sizeof(int), senders[i], 0, NULL,
					   &requests[i]));
	CHECK_OK(kvl_group_barrier(group, NULL));
	for (int i = 0; i < 4; i++) {
		if (self->rank) {
			CHECK_OK(kvl_group_send(group, &i, sizeof(i), 0, 0, NULL));
		} else {
			CHECK_OK(kvl_wait(self->node, requests[i], -1));
			CHECK_EQ(got[i], i);
		}
	}
}

TEST_ON(ON_HOST, a_message_goes_to_the_oldest_receive_that_fits_its_sender)
{
	run_job(JOB(.workers = 2, .body = post_receives_first));
}

static void send_to_oneself(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		uint32_t *words = make_words(sizes[i], 3);
		kvl_request request;

		CHECK_OK(kvl_group_send(group, words, sizes[i], self->rank, 1, &request));
		receive_words(group, sizes[i], KVL_ANY_MEMBER, 1, 3);
		CHECK_OK(kvl_wait(self->node, request, -1));

		CHECK_OK(kvl_group_receive(group, words, sizes[i], self->rank, 1, NULL, &request));
		send_words(group, sizes[i], self->rank, 1, 5);
		CHECK_OK(kvl_wait(self->node, request, -1));
		check_words(words, sizes[i], 5);
		free(words);
	}
}

TEST_ON(ON_SHM, a_member_may_send_to_itself)
{
	run_job(JOB(.workers = 1, .body = send_to_oneself));
	run_job(JOB(.workers = 2, .body = send_to_oneself));
}

static void receive_wrong_sizes(struct process *self)
{
	kvl_group *group = open_group(self, "pair", NULL);

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		size_t bytes = sizes[i];
		struct kvl_received received = {0};

		if (self->rank) {
			send_words(group, bytes, 0, 0, 9);
			continue;
		}

		uint32_t *words = make_words(bytes + 4, 1);

		CHECK_FAILS(kvl_group_receive(group, words, bytes - 4, 1, 0, &received, NULL),
			    -EINVAL, formatted("%zu", bytes));
		CHECK_EQ(received.from, 1);
		CHECK_EQ(received.bytes, bytes);
		CHECK_FAILS(kvl_group_receive(group, words, bytes + 4, 1, 0, NULL, NULL), -EINVAL,
			    formatted("%zu", bytes + 4));
		check_words(words, bytes + 4, 1);
		CHECK_OK(kvl_group_receive(group, words, bytes + 4, 1, 0, &received, NULL));
		check_words(words, bytes, 9);
		CHECK_EQ(words[bytes / 4], bytes / 4 + 1);
		free(words);
	}
}

TEST_ON(ON_HOST, a_message_of_the_wrong_size_stays_for_the_next_receive)
{
	run_job(JOB(.workers = 2, .body = receive_wrong_sizes));
}

static void mistake_one_group_for_another(struct process *self)
{
	kvl_group *groups[] = {open_group(self, "a", NULL), open_group(self, "b", NULL)};
	kvl_request request;
	uint32_t word = 1;

	if (self->rank) {
		receive_words(groups[1], sizeof(word), 0, 0, 2);
		receive_words(groups[0], sizeof(word), 0, 0, 1);
		return;
	}
	CHECK_OK(kvl_group_send(groups[0], &word, sizeof(word), 1, 0, &request));
	send_words(groups[1], sizeof(word), 1, 0, 2);
	CHECK_OK(kvl_wait(self->node, request, -1));
}

TEST_ON(ON_HOST, a_message_stays_in_its_group)
{
	run_job(JOB(.workers = 2, .body = mistake_one_group_for_another));
}

/*
 * Each message has a tag of its own, and is matched in the order opposite to that of its list. A
 * search through the list would take 4.5e10 steps, and the job would run into its hang limit.
 */
static void match_from_the_far_end(struct process *self)
{
	enum { MESSAGES = 300000 };
	const bool *receives_first = self->argument;
	bool is_first = self->rank == *receives_first;
	kvl_group *group = open_group(self, "pair", NULL);
	struct kvl_op *ops = calloc(MESSAGES, sizeof(*ops));
	uint32_t *words = make_words(MESSAGES * sizeof(*words), !self->rank);
	kvl_request request;

	CHECK(ops);
	for (uint32_t i = 0; i < MESSAGES; i++) {
		uint32_t tag = is_first ? i : MESSAGES - 1 - i;

		ops[i] = KVL_OP(.kind = self->rank ? KVL_OP_GROUP_RECEIVE : KVL_OP_GROUP_SEND,
				.group = group, .src = self->rank ? NULL : &words[tag],
				.dst = self->rank ? &words[tag] : NULL, .bytes = sizeof(*words),
				.peer = !self->rank, .tag = tag);
	}
	if (is_first)
		CHECK_OK(kvl_submit(self->node, ops, MESSAGES, &request));
	CHECK_OK(kvl_group_barrier(group, NULL));
	if (!is_first)
		CHECK_OK(kvl_submit(self->node, ops, MESSAGES, &request));
	CHECK_OK(kvl_wait(self->node, request, -1));
	check_words(words, MESSAGES * sizeof(*words), 1);
	free(words);
	free(ops);
}

TEST_ON(ON_SHM, matching_does_not_search_through_what_waits)
{
	static const bool receives_first[] = {false, true};

	for (int i = 0; i < 2; i++)
		run_job(JOB(.workers = 2, .body = match_from_the_far_end, .hang_seconds = 60,
			    .argument = &receives_first[i]));
}
