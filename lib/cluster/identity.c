#include "cluster/identity.h"

#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"

/* A host is one kernel and one network namespace, which is how far a Unix socket's name reaches. */
void kvi_identity_own(struct identity *identity)
{
	char description[256];
	struct stat file;

	*identity = (struct identity){.pid = (uint32_t)getpid()};
	gethostname(identity->host, sizeof(identity->host) - 1);
	/* As every receiver does, so that all of them see one identity. */
	kvi_text_sanitize(identity->host, sizeof(identity->host));
	if (kvi_file_read_text("file", "/proc/sys/kernel/random/boot_id", description,
			       sizeof(description), &file))
		kvi_text_copy(description, sizeof(description), identity->host);
	if (stat("/proc/thread-self/ns/net", &file) == 0)
		kvi_text_append(description, sizeof(description), "%ju", (uintmax_t)file.st_ino);
	crypto_generichash(identity->host_id, ID_BYTES, (const uint8_t *)description,
			   strlen(description), NULL, 0);
}

uint64_t kvi_identity_digest(const struct identity *identity, const char *text)
{
	uint64_t digest;

	_Static_assert(ID_BYTES == crypto_shorthash_KEYBYTES, "a host's id serves as the key");
	crypto_shorthash((uint8_t *)&digest, (const uint8_t *)text, strlen(text),
			 identity->host_id);
	return digest;
}

struct phrase kvi_process_name(const char *what, const struct identity *identity)
{
	struct phrase name = {""};

	kvi_text_append(name.text, sizeof(name.text), "%s (host %s, pid %u)", what, identity->host,
			identity->pid);
	return name;
}

struct phrase kvi_node_name(enum kvl_role role, int rank, const struct identity *identity)
{
	char what[32];

	if (role == KVL_ROLE_SCHEDULER)
		snprintf(what, sizeof(what), "the scheduler");
	else if (rank < 0)
		snprintf(what, sizeof(what), "a %s", kvi_role_name(role));
	else
		snprintf(what, sizeof(what), "%s %d", kvi_role_name(role), rank);
	return kvi_process_name(what, identity);
}
