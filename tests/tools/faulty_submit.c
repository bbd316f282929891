/*
 * Linked into a copy of kvlane-bench with --wrap=kvl_submit, this spoils the end of what worker 1
 * receives last: FAULT=flip changes a bit, and FAULT=stale repeats the first value that came.
 */
#include "base/util.h"

int __real_kvl_submit(kvl_node *node, const struct kvl_op *ops, size_t count, kvl_request *request);
int __wrap_kvl_submit(kvl_node *node, const struct kvl_op *ops, size_t count, kvl_request *request);

int __wrap_kvl_submit(kvl_node *node, const struct kvl_op *ops, size_t count, kvl_request *request)
{
	static unsigned char first[sizeof(float)];
	static bool have_first;
	const struct kvl_op *op = &ops[count - 1];
	const char *fault = getenv("FAULT");
	int status = __real_kvl_submit(node, ops, count, request);

	if (status || !fault || !op->dst || kvl_rank(node) != 1)
		return status;

	struct kvl_room room = {op->dst, op->bytes};
	if (op->kind == KVL_OP_ALLTOALL)
		room = ((const struct kvl_room *)op->dst)[0];

	unsigned char *element = (unsigned char *)room.data + room.bytes - sizeof(first);
	if (!strcmp(fault, "flip"))
		*element ^= 1;
	else if (have_first)
		memcpy(element, first, sizeof(first));
	else
		memcpy(first, element, sizeof(first));
	have_first = true;
	return 0;
}
