/* Uses the header as a caller does. It is compiled both as C and as C++, with -Wpadded. */
#include <kvlane.h>

#include <assert.h>
#include <string.h>

static void check_defaults(const struct kvl_key_spec *spec, const struct kvl_op *op)
{
	assert(spec->size == sizeof(*spec) && op->size == sizeof(*op));
	assert(!spec->flags && !spec->dtype && !spec->mode && !spec->reduce && !spec->update);
	assert(!op->src && !op->offset && !op->priority && !op->root && !op->flags && !op->user);
}

int main(void)
{
	const int32_t stored[] = {3, 5};
	int32_t pulled[] = {0, 0};
	kvl_node *node;

#ifdef __cplusplus
	kvl_key_spec spec = KVL_KEY_INIT;
	kvl_op pull = KVL_OP_INIT;
	const kvl_updater updater = KVL_UPDATER_INIT;
	const kvl_envelope envelope = KVL_ENVELOPE_INIT;

	spec.name = "pair";
	spec.count = 2;
	pull.kind = KVL_OP_PULL;
	pull.dst = pulled;
	pull.bytes = sizeof(pulled);
#else
	struct kvl_key_spec spec = *KVL_KEY(.name = "pair", .count = 2);
	struct kvl_op pull = KVL_OP(.kind = KVL_OP_PULL, .dst = pulled, .bytes = sizeof(pulled));
	const struct kvl_updater updater = *KVL_UPDATER(.flags = 0);
	const struct kvl_envelope envelope = *KVL_ENVELOPE(.tag = 0);
#endif
	assert(updater.size == sizeof(updater) && envelope.size == sizeof(envelope));
	check_defaults(&spec, &pull);
	if (kvl_open(&node, NULL) || kvl_declare(node, &spec, &pull.key) ||
	    kvl_set(pull.key, stored, sizeof(stored), NULL) || kvl_submit(node, &pull, 1, NULL) ||
	    kvl_close(node))
		return 1;
	return memcmp(pulled, stored, sizeof(stored)) != 0;
}
