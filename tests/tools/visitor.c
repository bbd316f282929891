/*
 * A client of the store that KVL_STORE names. Each argument is a deed, with its own arguments after
 * it; see `deeds`. The first that fails ends it with 1.
 */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "node.h"
#include "worker/modules.h"

static kvl_node *node;

static void must(int status)
{
	if (!status)
		return;
	fprintf(stderr, "%s: %s\n", strerrorname_np(-status), kvl_error());
	_exit(1);
}

static void must_fail(int status, int wanted)
{
	if (status != wanted)
		must(kvi_fail(-EINVAL, "got %d, not %d: %s", status, wanted, kvl_error()));
}

static void say(const char *word)
{
	dprintf(STDOUT_FILENO, "%s\n", word);
}

static size_t number(const char *text)
{
	uint64_t value;

	must(kvi_parse_bytes(text, &value) ? 0 : kvi_fail(-EINVAL, "%s is no number", text));
	return value;
}

static char byte_at(size_t offset, size_t bytes)
{
	return (char)((offset + bytes) % 251);
}

static char *pattern(char *data, size_t bytes)
{
	must(data ? 0 : kvi_fail_memory("an object"));
	for (size_t i = 0; i < bytes; i++)
		data[i] = byte_at(i, bytes);
	return data;
}

/* NAME BYTES */
static void put(char **words)
{
	size_t bytes = number(words[1]);
	char *data = pattern(malloc(bytes), bytes);

	must(kvl_put(node, words[0], &(struct kvl_part){data, bytes}, 1, NULL));
	free(data);
}

/* NAME BYTES */
static void check(char **words)
{
	size_t wanted = number(words[1]), bytes = wanted;
	char *data = calloc(1, bytes);

	must(kvl_get(node, words[0], data, &bytes, NULL));
	for (size_t i = 0; i < wanted; i++)
		if (bytes != wanted || data[i] != byte_at(i, wanted))
			must(kvi_fail(-EBADMSG, "%s differs at byte %zu", words[0], i));
	free(data);
}

/* NAME BYTES: from memory that the servers can reach. */
static void put_in_place(char **words)
{
	size_t bytes = number(words[1]);
	void *data;

	must(kvl_alloc(node, bytes, &data));
	must(kvl_put(node, words[0], &(struct kvl_part){pattern(data, bytes), bytes}, 1, NULL));
}

/* NAME BYTES: leaves a put and a get of that size pending. */
static void begin(char **words)
{
	static size_t bytes;
	static char *source, *room;
	kvl_request request;

	bytes = number(words[1]);
	source = pattern(malloc(bytes), bytes);
	room = malloc(bytes);
	must(kvl_put(node, "begun", &(struct kvl_part){source, bytes}, 1, &request));
	must(kvl_get(node, words[0], room, &bytes, &request));
}

/* Each word of a numbered version has its own place and that number. */
static uint64_t word_at(size_t index, uint64_t serial)
{
	return serial << 32 | index;
}

/* NAME BYTES: puts version after version, and says each one's number once it is complete. */
static void keep_putting(char **words)
{
	size_t bytes = number(words[1]);
	uint64_t *data;

	must(kvl_alloc(node, bytes, (void **)&data));
	for (uint64_t serial = 1;; serial++) {
		for (size_t i = 0; i < bytes / sizeof(*data); i++)
			data[i] = word_at(i, serial);
		must(kvl_put(node, words[0], &(struct kvl_part){data, bytes}, 1, NULL));
		dprintf(STDOUT_FILENO, "%" PRIu64 "\n", serial);
	}
}

/* NAME BYTES LEAST TIMES: each get gives a whole numbered version, no older than the last. */
static void follow(char **words)
{
	size_t wanted = number(words[1]);
	uint64_t least = number(words[2]), *data;

	must(kvl_alloc(node, wanted, (void **)&data));
	for (size_t left = number(words[3]); left; left--) {
		size_t bytes = wanted;

		must(kvl_get(node, words[0], data, &bytes, NULL));
		if (data[0] >> 32 < least)
			must(kvi_fail(-ESTALE, "%s has number %" PRIu64 ", and had %" PRIu64,
				      words[0], data[0] >> 32, least));
		least = data[0] >> 32;
		for (size_t i = 0; i < wanted / sizeof(*data); i++)
			if (bytes != wanted || data[i] != word_at(i, least))
				must(kvi_fail(-EBADMSG, "%s is torn at word %zu", words[0], i));
		dprintf(STDOUT_FILENO, "%" PRIu64 "\n", least);
	}
}

/* NAME */
static void erase(char **words)
{
	must(kvl_delete(node, words[0], NULL));
}

/* NAME */
static void await(char **words)
{
	say("waiting");
	must(kvl_await_version(node, words[0], 0, -1, NULL, NULL));
}

/* NAME */
static void hold(char **words)
{
	static kvl_object *object;

	must(kvl_object_open(node, words[0], &object, NULL, NULL));
}

/* SIGNAL's number */
static void take_signal(char **words)
{
	say("signalled");
	raise((int)number(words[0]));
}

static void give_up(char **words)
{
	(void)words;
	must(kvl_abort(node, "told to"));
}

static void ask_for_a_job(char **words)
{
	kvl_group *group;
	kvl_key *key;

	(void)words;
	must_fail(kvl_barrier(node), -EPERM);
	must_fail(kvl_save(node, "saved", NULL, 0), -EPERM);
	must_fail(kvl_restore(node, "saved", NULL, NULL), -EPERM);
	must_fail(kvl_declare(node, KVL_KEY(.name = "key", .count = 1), &key), -EPERM);
	must_fail(kvl_drop(node, "key"), -EPERM);
	must_fail(kvl_group_open(node, "group", NULL, 0, &group), -EPERM);
	must_fail(kvl_send(node, KVL_ENVELOPE(.roles = KVL_SERVERS), NULL), -EPERM);
}

/* WHAT: a message that the library would never send, which must cost only this client its place. */
static void blurt(char **words)
{
	static const struct {
		const char *name;
		struct control_message message;
	} mistakes[] = {
		{"barrier", {CONTROL_BARRIER, .barrier.roles = KVL_WORKERS}},
		{"lease", {CONTROL_LEASE, .item.id = 1}},
		{"stop", {CONTROL_STORE, .item.id = STORE_ORDER_STOP}},
		{"accusation", {CONTROL_SUSPECT, .suspect.role = KVL_ROLE_WORKER}},
		{"broken-link", {CONTROL_SUSPECT, .suspect.role = KVL_ROLE_SERVER}},
		{"nonsense", {CONTROL_RANK, .rank.step = UINT32_MAX}},
	};

	for (size_t i = 0; i < ARRAY_SIZE(mistakes); i++)
		if (!strcmp(words[0], mistakes[i].name))
			kvi_control_post(&node->control, &mistakes[i].message);
	must(kvi_control_await_end(&node->control));
}

/* As if the lanes had found no descriptor for the shm links' bounce buffers. */
static void withhold_memory(char **words)
{
	struct routes *routes = &node->worker->routes;

	(void)words;
	worker_lock(node->worker);
	for (size_t lane = 0; lane < routes->count; lane++) {
		struct link *link = routes->to[lane].link;

		kvi_bounce_offer(link);
		kvi_link_withdraw(link, link->bounce.region);
	}
	worker_unlock(node->worker);
}

/* Past the library's own check. */
static void send_to_servers(char **words)
{
	(void)words;
	node->options.store = false;
	must(kvl_send(node, KVL_ENVELOPE(.roles = KVL_SERVERS, .rank = KVL_EVERY_RANK), NULL));
}

/* TIMES: leaves, now and then by an abort with an object open, and comes back. */
static void come_and_go(char **words)
{
	for (size_t left = number(words[0]); left; left--) {
		put((char *[]){"visit", "100"});
		if (left % 3 == 0) {
			hold((char *[]){"visit"});
			give_up(NULL);
		}
		must(kvl_close(node));
		must(kvl_connect(&node, NULL, (const char *[]){"log=off", NULL}));
	}
}

/* Also is a worker of the job that the environment describes. */
static void work(char **words)
{
	kvl_node *worker;

	(void)words;
	must(kvl_open(&worker, NULL));
	must(kvl_barrier(worker));
	dprintf(STDOUT_FILENO, "worker %d of %d, client by %s\n", kvl_rank(worker),
		kvl_num_workers(worker), kvl_transport(node, 0));
	give_up(NULL); /* which is nothing to the job, or to its launcher */
	must(kvl_barrier(worker));
	must(kvl_close(worker));
}

static const struct deed {
	const char *name;
	void (*run)(char **words);
	int words;
} deeds[] = {
	{"put", put, 2},
	{"check", check, 2},
	{"put-in-place", put_in_place, 2},
	{"begin", begin, 2},
	{"keep-putting", keep_putting, 2},
	{"follow", follow, 4},
	{"delete", erase, 1},
	{"await", await, 1},
	{"hold", hold, 1},
	{"signal", take_signal, 1},
	{"abort", give_up, 0},
	{"ask-for-a-job", ask_for_a_job, 0},
	{"blurt", blurt, 1},
	{"withhold-memory", withhold_memory, 0},
	{"send-to-servers", send_to_servers, 0},
	{"come-and-go", come_and_go, 1},
	{"work", work, 0},
};

int main(int argc, char **argv)
{
	must(kvl_connect(&node, NULL, NULL));
	for (int next = 1; next < argc; next++) {
		const struct deed *deed = deeds;

		while (deed < deeds + ARRAY_SIZE(deeds) && strcmp(deed->name, argv[next]) != 0)
			deed++;
		if (deed == deeds + ARRAY_SIZE(deeds) || next + deed->words >= argc)
			must(kvi_fail(-EINVAL, "can't do %s", argv[next]));
		deed->run(argv + next + 1);
		next += deed->words;
	}
	must(kvl_close(node));
	return 0;
}
