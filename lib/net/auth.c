#include "net/auth.h"

#include <sodium.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"

#define DEFAULT_TOKEN_FILE ".config/kvlane/token"
#define TOKEN_REMEDY                                                                               \
	"Make one with `umask 077; mkdir -p ~/.config/kvlane; head -c 32 /dev/urandom | base64 > " \
	"~/" DEFAULT_TOKEN_FILE "` and copy it to every host, or set KVLANE_TOKEN; "               \
	"on a network that you trust, set KVLANE_AUTH=off"

int kvi_token_path(const struct options *options, char path[PATH_BYTES])
{
	const char *home = getenv("HOME");
	const char *name = options->token_file[0] ? options->token_file : "~/" DEFAULT_TOKEN_FILE;
	bool is_at_home = strncmp(name, "~/", 2) == 0;

	if (is_at_home && !home)
		return kvi_fail(-ENOENT, "can't find token file %s, since HOME isn't set", name);
	snprintf(path, PATH_BYTES, "%s%s", is_at_home ? home : "", name + is_at_home);
	return 0;
}

int kvi_token_load(struct options *options, const struct logger *logger)
{
	char path[PATH_BYTES];
	char text[4 * TOKEN_MAX];
	struct stat file;

	if (!options->auth || options->token[0])
		return 0;

	int status = kvi_token_path(options, path);

	if (!status)
		status = kvi_file_read_text("token file", path, text, sizeof(text), &file);
	if (status == -ENOENT && options->store)
		return kvi_fail(-EACCES,
				"%s. Copy the file that kvlane store names, or give the token by "
				"token, token_file, " STORE_PREFIX "TOKEN or " STORE_PREFIX
				"TOKEN_FILE",
				kvl_error());
	if (!options->token_file[0] &&
	    (status == -ENOENT || status == -ENOTDIR || status == -EACCES))
		return 0;
	if (!status && (!kvi_text_trim(options->token, sizeof(options->token), text) ||
			!options->token[0] || strpbrk(options->token, "\r\n")))
		status = kvi_fail(-EINVAL, "token file %s must hold one line of 1 to %d bytes",
				  path, TOKEN_MAX - 1);
	if (!status && file.st_mode & S_IROTH)
		kvi_log(logger, LOG_WARN, "every user can read token file %s: chmod 600 it", path);
	sodium_memzero(text, sizeof(text));
	return status;
}

void kvi_token_invent(char token[TOKEN_MAX])
{
	uint8_t random[32];

	randombytes_buf(random, sizeof(random));
	sodium_bin2hex(token, TOKEN_MAX, random, sizeof(random));
}

void kvi_secret_from_token(const struct options *options, struct secret *secret)
{
	const char *token = options->auth ? options->token : "";

	crypto_generichash(secret->key, sizeof(secret->key), (const uint8_t *)token, strlen(token),
			   NULL, 0);
	secret->guards = *token;
}

void kvi_secret_for_job(const struct secret *secret, const uint8_t job_id[ID_BYTES],
			struct secret *derived)
{
	crypto_generichash(derived->key, sizeof(derived->key), job_id, ID_BYTES, secret->key,
			   sizeof(secret->key));
	derived->guards = secret->guards;
}

int kvi_auth_check_listener(const struct options *options, const struct secret *secret,
			    const struct address *address)
{
	if (secret->guards || !options->auth || kvi_address_is_loopback(address))
		return 0;
	return kvi_fail(-EACCES,
			"there is no token, so anyone could join by way of %s. " TOKEN_REMEDY,
			kvi_address_host(address).text);
}

int kvi_auth_check_hosts(const struct options *options)
{
	if (!options->several_hosts || options->token[0] || !options->auth ||
	    options->rendezvous[0])
		return 0;
	return kvi_fail(-EACCES,
			"%s describes a job on several hosts, which needs a token. " TOKEN_REMEDY
			". If the hosts share a disk, KVLANE_RENDEZVOUS=FILE is enough",
			options->origin);
}

void kvi_auth_proof(const struct secret *secret, enum prover prover,
		    const struct challenge *challenge, const struct response *response,
		    uint8_t proof[PROOF_BYTES])
{
	uint8_t transcript[1 + 2 * NONCE_BYTES] = {prover};

	memcpy(transcript + 1, challenge->nonce, NONCE_BYTES);
	memcpy(transcript + 1 + NONCE_BYTES, response->nonce, NONCE_BYTES);
	crypto_generichash(proof, PROOF_BYTES, transcript, sizeof(transcript), secret->key,
			   sizeof(secret->key));
}

static int receive_challenge(int fd, struct challenge *challenge, uint64_t deadline)
{
	const struct preamble own = {WIRE_MAGIC, WIRE_VERSION};
	int status = kvi_socket_receive(fd, &challenge->preamble, sizeof(own), deadline);

	if (status)
		return status;
	if (challenge->preamble.magic != WIRE_MAGIC)
		return kvi_fail(-EPROTO, "what listens there is not kvlane");
	if (challenge->preamble.version == WIRE_VERSION)
		return kvi_socket_receive(fd, challenge->nonce, NONCE_BYTES, deadline);
	kvi_socket_send(fd, &own, sizeof(own), deadline); /* for its log */
	return kvi_fail(
		-EPROTO,
		"it speaks protocol version %u, and this node %d: use one release of kvlane",
		challenge->preamble.version, WIRE_VERSION);
}

static int shake_hands(int fd, const struct secret *secret, uint64_t deadline)
{
	struct challenge challenge;
	struct response response = {.preamble = {WIRE_MAGIC, WIRE_VERSION}};
	struct verdict verdict;
	uint8_t expected[PROOF_BYTES];
	int status = receive_challenge(fd, &challenge, deadline);

	if (status)
		return status;
	randombytes_buf(response.nonce, NONCE_BYTES);
	kvi_auth_proof(secret, PROVER_CALLER, &challenge, &response, response.proof);
	status = kvi_socket_send(fd, &response, sizeof(response), deadline);
	if (!status)
		status = kvi_socket_receive(fd, &verdict, sizeof(verdict), deadline);
	if (status)
		return status;

	kvi_auth_proof(secret, PROVER_LISTENER, &challenge, &response, expected);
	if (verdict.accepted && sodium_memcmp(expected, verdict.proof, PROOF_BYTES) == 0)
		return 0;
	return kvi_fail(-EACCES, "%s: give every node the same token, token_file and auth",
			secret->guards ? "its token is not this node's"
				       : "it wants a token, and this node has none");
}

int kvi_auth_dial_from(const struct address *source, const struct address *address,
		       const struct secret *secret, const void *greeting, size_t greeting_bytes,
		       uint64_t deadline)
{
	int fd = kvi_socket_connect_from(source, address, deadline);

	if (fd < 0)
		return fd;

	int status = shake_hands(fd, secret, deadline);

	if (!status)
		status = kvi_socket_send(fd, greeting, greeting_bytes, deadline);
	if (!status)
		return fd;
	kvi_socket_close(fd);
	return kvi_fail(status, "at %s, %s", kvi_address_text(address).text, kvl_error());
}
