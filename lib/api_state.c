/* The calls on a key's step count. */
#include "node.h"

static int run(struct kvl_op op, const char *call)
{
	int status = check_key(op.key, call);

	return status ? status
		      : kvi_submit(kvi_key_node(op.key)->worker, &op, 1, FORM_GENERAL, NULL);
}

int kvl_get_steps(kvl_key *key, uint64_t *steps)
{
	int status = check_given(steps, "steps", __func__);

	return status ? status
		      : run(KVL_OP(.kind = KVL_OP_GET_STEPS, .key = key, .dst = steps), __func__);
}

int kvl_set_steps(kvl_key *key, uint64_t steps)
{
	return run(KVL_OP(.kind = KVL_OP_SET_STEPS, .key = key, .src = &steps), __func__);
}
