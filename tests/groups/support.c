#include "groups.h"

kvl_group *open_group(struct process *self, const char *name, const char *ranks)
{
	size_t count = ranks ? strlen(ranks) : 0;
	int list[MAX_MEMBERS];
	kvl_group *group;

	for (size_t i = 0; i < count; i++)
		list[i] = ranks[i] - '0';
	CHECK_OK(kvl_group_open(self->node, name, ranks ? list : NULL, count, &group));
	return group;
}

void exercise_each_kind(kvl_group *group, const struct call *call)
{
	struct call each = *call;

	for (each.kind = KVL_OP_ALLREDUCE; each.kind <= KVL_OP_ALLTOALL; each.kind++)
		exercise(group, &each);
}

void exercise_beside_key(struct process *self, kvl_group *group, const struct call *call)
{
	struct exercise one;
	kvl_key *key;

	exercise_open(&one, group, call);

	size_t bytes = one.op.bytes;
	void *value = malloc(bytes);

	CHECK(value);
	CHECK_OK(kvl_declare(
		self->node,
		KVL_KEY(.name = formatted("%zu %u %u", call->count, call->dtype, call->reduce),
			.count = call->count, .dtype = call->dtype, .reduce = call->reduce),
		&key));
	CHECK_OK(kvl_pushpull(key, one.op.src, value, bytes, NULL));
	CHECK_OK(exercise_start(&one, NULL));
	exercise_check(&one);
	CHECK_EQ(memcmp(one.op.dst, value, bytes), 0);
	free(value);
	exercise_close(&one);
}
