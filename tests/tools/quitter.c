/* Workers that wait in a barrier while the last of them leaves, in the way that argv[1] names. */
#include <signal.h>
#include <stdio.h>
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

	if (kvl_open(&node, NULL))
		return complain();
	puts("joined");

	if (kvl_rank(node) < kvl_num_workers(node) - 1) {
		if (kvl_barrier(node))
			_exit(complain());
	} else if (!strcmp(way, "return")) {
		_exit(0); /* a leak checker would turn a plain return into a failure */
	} else if (!strcmp(way, "die")) {
		raise(SIGKILL);
	} else if (!strcmp(way, "abort")) {
		kvl_abort(node, "told to");
		kvl_close(node);
		usleep(LINGER_US);
		return EXIT_ABORTED;
	}
	return kvl_close(node) ? complain() : 0;
}
