#include "origin.h"

#include "commit.h"
#include "stats.h"

const char *bench_commit(void)
{
	static const char commit[] = BENCH_COMMIT;

	return commit[0] ? commit : NULL;
}

json_t *with_origin(json_t *object, const char *label)
{
	return json_merged(object,
			   json_pack("{so ss*}", "label", label ? string_of(label) : json_null(),
				     "commit", bench_commit()));
}
