/*
 * Workers that vote in each step on whether to stop, and save when TERM, USR1 or USR2 has reached
 * them all. They leave the files `running`, `checkpoint`, and the signal in `saved.RANK`. Once they
 * have agreed they leave `agreed`, and put off the save while there is a file `hold`.
 */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "kvlane.h"

static volatile sig_atomic_t caught;

static void catch_signal(int signal_number)
{
	caught = signal_number;
}

static int write_number(const char *path, int number)
{
	FILE *file = fopen(path, "w");

	return !file || fprintf(file, "%d\n", number) < 0 || fclose(file);
}

static int work(kvl_node *node)
{
	static const int signals[] = {SIGTERM, SIGUSR1, SIGUSR2};
	char path[32];
	kvl_key *key;

	for (size_t i = 0; i < sizeof(signals) / sizeof(*signals); i++)
		signal(signals[i], catch_signal);

	int status =
		kvl_declare(node, KVL_KEY(.name = "votes", .count = 1, .dtype = KVL_I32), &key) ||
		kvl_barrier(node) || write_number("running", 0);

	for (int32_t votes = 0; !status && votes < kvl_num_workers(node); usleep(10000)) {
		votes = caught != 0;
		status = kvl_pushpull(key, &votes, &votes, sizeof(votes), NULL);
	}
	status = status || write_number("agreed", 0);
	while (!status && access("hold", F_OK) == 0)
		usleep(10000);
	snprintf(path, sizeof(path), "saved.%d", kvl_rank(node));
	return status || kvl_save(node, "checkpoint", NULL, 0) || puts("saved") < 0 ||
	       fflush(stdout) || write_number(path, caught);
}

int main(void)
{
	kvl_node *node = NULL;
	int failed = kvl_open(&node, NULL) ||
		     (kvl_node_role(node) == KVL_ROLE_WORKER ? work(node) : kvl_serve(node));

	if (failed)
		fprintf(stderr, "%s\n", kvl_error());
	return kvl_close(node) || failed;
}
