/*
 * An input is what callers say to a listener, or what a listener says to a caller. It can't guess
 * a proof, so it gives the bits in which its messages differ from the right ones.
 */
#include <poll.h>
#include <sodium.h>
#include <sys/random.h>
#include <unistd.h>

#include "fuzz.h"
#include "net/acceptor.h"

enum { CALLERS = 4, GREETING_BYTES = 20, MOST_STEPS = 24, MOST_IDLERS = 72 };
enum step { CONNECT, SAY, RESPOND, REPLAY, HANG_UP, CROWD, STEP_COUNT };

static const struct preamble preamble = {WIRE_MAGIC, WIRE_VERSION};
static const struct secret secret = {.key = "the job's key", .guards = true};

/* ---- Nonces that differ from each other, and are the same whenever an input is run ----------- */

static uint64_t nonces_drawn;

static void draw_nonce(void *nonce, size_t bytes)
{
	nonces_drawn++;
	memset(nonce, 0, bytes);
	memcpy(nonce, &nonces_drawn, min_u64(bytes, sizeof(nonces_drawn)));
}

static void spoil(void *message, size_t bytes, struct bytes *input)
{
	size_t start = take_byte(input);
	struct bytes bits = take_bytes(input, take_byte(input));

	for (size_t i = 0; i < bits.size; i++)
		((char *)message)[(start + i) % bytes] ^= bits.data[i];
}

/* ---- The listener's side --------------------------------------------------------------------- */

struct caller {
	int fd; /* -1 if it isn't connected */
	struct challenge challenge;
	struct {
		struct response response;
		char greeting[GREETING_BYTES];
	} said;
	size_t said_bytes;
	bool admitted, may_be_evicted;
};

struct scene {
	struct reactor reactor;
	struct acceptor *acceptor;
	struct address address;
	struct caller callers[CALLERS], *speaker;
	struct response recording;
	int idlers[MOST_IDLERS];
	unsigned idler_count;
};

static bool has_proved(const struct caller *caller)
{
	const struct response *response = &caller->said.response;
	uint8_t proof[PROOF_BYTES];

	kvi_auth_proof(&secret, PROVER_CALLER, &caller->challenge, response, proof);
	return caller->said_bytes >= sizeof(*response) &&
	       !memcmp(&response->preamble, &preamble, sizeof(preamble)) &&
	       !memcmp(proof, response->proof, PROOF_BYTES);
}

static void admit(void *owner, int fd, const struct address *from, const void *greeting)
{
	struct caller *caller = ((struct scene *)owner)->speaker;

	(void)from;
	require(caller && !caller->admitted && has_proved(caller));
	require(caller->said_bytes == sizeof(caller->said));
	require(!memcmp(greeting, caller->said.greeting, GREETING_BYTES));
	caller->admitted = true;
	close(fd);
}

static void run_out(void *owner, int status)
{
	(void)owner;
	require(!status);
}

static void run_acceptor(struct scene *scene)
{
	while (kvi_reactor_run(&scene->reactor, 0))
		;
}

static int connect_caller(struct scene *scene)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

	require(!connect(fd, &scene->address.any, scene->address.size));
	run_acceptor(scene);
	return fd;
}

/* Only a caller with the secret gets in, or learns anything. */
static void hang_up(struct caller *caller)
{
	struct verdict verdict = {0}, right = {0};

	if (caller->fd < 0)
		return;

	ssize_t got = read(caller->fd, &verdict, sizeof(verdict));

	if (has_proved(caller) && (got > 0 || !caller->may_be_evicted)) {
		right.accepted = 1;
		kvi_auth_proof(&secret, PROVER_LISTENER, &caller->challenge, &caller->said.response,
			       right.proof);
	}
	require(!memcmp(&verdict, &right, sizeof(right)));
	require(caller->admitted == (right.accepted && caller->said_bytes == sizeof(caller->said)));
	close(caller->fd);
	caller->fd = -1;
}

static void say(struct scene *scene, struct caller *caller, const void *data, size_t bytes)
{
	size_t kept = min_u64(bytes, sizeof(caller->said) - caller->said_bytes);

	memcpy((char *)&caller->said + caller->said_bytes, data, kept);
	caller->said_bytes += kept;
	send(caller->fd, data, bytes, MSG_NOSIGNAL); /* it may have been turned away */
	scene->speaker = caller;
	run_acceptor(scene);
	scene->speaker = NULL;
}

static void respond(struct scene *scene, struct caller *caller, struct bytes *input)
{
	struct response *response = &scene->recording;
	size_t cut = take_byte(input) % sizeof(*response);

	response->preamble = preamble;
	draw_nonce(response->nonce, NONCE_BYTES);
	kvi_auth_proof(&secret, PROVER_CALLER, &caller->challenge, response, response->proof);
	spoil(response, sizeof(*response), input);
	say(scene, caller, response, cut);
	say(scene, caller, (char *)response + cut, sizeof(*response) - cut);
}

static void take_step(struct scene *scene, struct bytes *input)
{
	uint8_t choice = take_byte(input);
	struct caller *caller = &scene->callers[choice / STEP_COUNT % CALLERS];
	enum step step = caller->fd < 0 ? CONNECT : choice % STEP_COUNT;

	if (step == CONNECT) {
		hang_up(caller);
		*caller = (struct caller){.fd = connect_caller(scene),
					  .may_be_evicted = scene->idler_count};
		require(read(caller->fd, &caller->challenge, sizeof(struct challenge)) ==
			sizeof(struct challenge));
	} else if (step == SAY) {
		struct bytes words = take_bytes(input, take_byte(input));

		say(scene, caller, words.data, words.size);
	} else if (step == RESPOND) {
		respond(scene, caller, input);
	} else if (step == REPLAY) {
		bool is_first = !caller->said_bytes;

		say(scene, caller, &scene->recording, sizeof(scene->recording));
		require(!is_first || !has_proved(caller));
	} else if (step == HANG_UP) {
		hang_up(caller);
	} else if (take_byte(input) == CROWD) { /* rarely, as it is slow */
		for (size_t i = 0; i < CALLERS; i++)
			scene->callers[i].may_be_evicted = true;
		while (scene->idler_count < MOST_IDLERS)
			scene->idlers[scene->idler_count++] = connect_caller(scene);
	}
}

static void fuzz_listener(struct bytes input)
{
	static const struct logger logger = {LOG_DEBUG, "fuzz"};
	struct scene scene = {0};
	const struct acceptor_config config = {.reactor = &scene.reactor,
					       .secret = &secret,
					       .logger = &logger,
					       .greeting_bytes = GREETING_BYTES,
					       .admit = admit,
					       .failed = run_out,
					       .owner = &scene};
	uint8_t id[ID_BYTES];

	require(getrandom(id, sizeof(id), 0) == sizeof(id));
	kvi_address_unix(id, &scene.address);
	require(!fails(kvi_reactor_open(&scene.reactor)));
	require(!fails(kvi_acceptor_open(&config, &scene.acceptor)));
	require(!fails(kvi_acceptor_listen(scene.acceptor, &scene.address)));
	for (size_t i = 0; i < CALLERS; i++)
		scene.callers[i].fd = -1;
	for (unsigned i = 0; i < MOST_STEPS && input.size; i++)
		take_step(&scene, &input);
	for (size_t i = 0; i < CALLERS; i++)
		hang_up(&scene.callers[i]);
	while (scene.idler_count)
		close(scene.idlers[--scene.idler_count]);
	kvi_acceptor_close(scene.acceptor);
	kvi_reactor_close(&scene.reactor);
}

/* ---- The caller's side ----------------------------------------------------------------------- */

static int sockets[2];

/* The linker puts this in place of kvi_socket_connect_from, so nothing is dialled. */
int __wrap_kvi_socket_connect_from(const struct address *, const struct address *, uint64_t);

int __wrap_kvi_socket_connect_from(const struct address *source, const struct address *address,
				   uint64_t deadline)
{
	(void)source;
	(void)address;
	(void)deadline;
	return sockets[0];
}

static void fuzz_caller(struct bytes input)
{
	static const char greeting[GREETING_BYTES] = "for the job only";
	const struct address address = {.v4.sin_family = AF_INET, .size = sizeof(address.v4)};
	struct {
		struct challenge challenge;
		struct verdict verdict;
	} told = {.challenge.preamble = preamble, .verdict.accepted = 1};
	size_t told_bytes = sizeof(told) - take_byte(&input) % (sizeof(told) + 1);
	struct response response;
	uint8_t proof[PROOF_BYTES];
	char heard[2 * sizeof(response)];
	int fd;

	draw_nonce(response.nonce, NONCE_BYTES);
	nonces_drawn = 0; /* so that the caller draws the same */
	spoil(&told.challenge, sizeof(told.challenge), &input);
	kvi_auth_proof(&secret, PROVER_LISTENER, &told.challenge, &response, proof);
	memcpy(told.verdict.proof, proof, PROOF_BYTES);
	spoil(&told.verdict, sizeof(told.verdict), &input);

	bool is_right = told_bytes == sizeof(told) && told.verdict.accepted &&
			!memcmp(&told.challenge.preamble, &preamble, sizeof(preamble)) &&
			!memcmp(told.verdict.proof, proof, PROOF_BYTES);

	require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets));
	require(write(sockets[1], &told, told_bytes) == (ssize_t)told_bytes);
	if (take_byte(&input) & 1)
		shutdown(sockets[1], SHUT_WR);
	require(fails(fd = kvi_auth_dial(&address, &secret, greeting, sizeof(greeting), 0)) ==
		!is_right);

	ssize_t got = read(sockets[1], heard, sizeof(heard));

	require(is_right ? got == sizeof(response) + sizeof(greeting)
			 : got <= (ssize_t)sizeof(response));
	require(got <= 0 || !memmem(heard, (size_t)got, secret.key, sizeof(secret.key)));
	kvi_socket_close(fd);
	close(sockets[1]);
}

void fuzz_one(struct bytes input)
{
	static randombytes_implementation nonces = {.buf = draw_nonce};

	randombytes_set_implementation(&nonces);
	nonces_drawn = 0;
	if (take_byte(&input) & 1)
		fuzz_caller(input);
	else
		fuzz_listener(input);
}

void fuzz_write_seeds(void)
{
	static const uint8_t seeds[][32] = {
		{1},
		{1, 0, 4, 1, 2},
		{0, CONNECT, RESPOND, 9, 0, 0, SAY, GREETING_BYTES, 'h', 'i'},
		{0, CONNECT, RESPOND, 0, 0, 0, CONNECT, REPLAY, SAY, GREETING_BYTES},
		{0, CONNECT, CROWD, CROWD, CONNECT, RESPOND, 0, 0, 0, SAY, GREETING_BYTES},
	};

	for (size_t i = 0; i < ARRAY_SIZE(seeds); i++)
		add_seed(seeds[i], sizeof(seeds[i]));
}
