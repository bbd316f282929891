/*
 * Workers that sum, while the last of them closes instead, or with `deadlock` waits in a barrier.
 * That one exits with 0. A worker whose call fails goes on as argv[1] says: close, abort or crash.
 */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "kvlane.h"

int main(int argc, char **argv)
{
	const char *way = argc > 1 ? argv[1] : "close";
	kvl_node *node = NULL;
	kvl_key *key;
	int32_t value = 1;
	int failed =
		kvl_open(&node, NULL) ||
		kvl_declare(node, KVL_KEY(.name = "sum", .count = 1, .dtype = KVL_I32), &key) ||
		kvl_barrier(node);

	if (!failed && kvl_rank(node) < kvl_num_workers(node) - 1)
		failed = kvl_pushpull(key, &value, &value, sizeof(value), NULL);
	else if (!failed && argc > 2 && !strcmp(argv[2], "deadlock"))
		failed = kvl_barrier(node);

	if (failed && !strcmp(way, "crash"))
		raise(SIGKILL);
	if (failed && !strcmp(way, "abort"))
		kvl_abort(node, "a call failed");
	kvl_close(node);
	return failed != 0;
}
