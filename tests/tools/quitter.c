/*
 * Workers that wait in a barrier while the last of them leaves, in the way that argv[1] names. The
 * rank in argv[2], if any, is an observer.
 */
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kvlane.h"

enum { EXIT_ABORTED = 3, LINGER_US = 100000 };

static int complain(void)
{
	fprintf(stderr, "%s\n", kvl_error());
	return 1;
}

int main(int argc, char **argv)
{
	const char *way = argc > 1 ? argv[1] : "close";
	kvl_node *node;

	const char *rank = getenv("KVLANE_RANK");
	bool observes = argc > 2 && rank && !strcmp(rank, argv[2]);

	if (kvl_open(&node, (const char *[]){observes ? "observer=on" : NULL, NULL}))
		return complain();
	if (kvl_node_role(node) != KVL_ROLE_WORKER)
		_exit(kvl_serve(node) ? complain() : 0);
	puts("joined");

	if (kvl_rank(node) < kvl_num_workers(node) - 1) {
		if (kvl_barrier(node))
			_exit(complain());
	} else if (!strcmp(way, "return")) {
		_exit(0); /* a leak checker would turn a plain return into a failure */
	} else if (!strcmp(way, "die")) {
		raise(SIGKILL);
	} else if (!strcmp(way, "pause")) {
		fflush(stdout);
		pause();
	} else if (!strcmp(way, "linger")) {
		kvl_abort(node, "told to");
		pause();
	} else if (!strcmp(way, "abort")) {
		kvl_abort(node, "told to");
		kvl_close(node);
		usleep(LINGER_US);
		return EXIT_ABORTED;
	}
	return kvl_close(node) ? complain() : 0;
}
