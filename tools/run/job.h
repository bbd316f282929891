/* The processes of a local job, and what each is given. */
#pragma once

#include <limits.h>
#include <sys/resource.h>
#include <sys/types.h>

#include "launch.h"

/* As in a shell. */
enum { EXIT_CANT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNALLED = 128 };

enum channel { CHANNEL_OUT, CHANNEL_ERR, CHANNEL_COUNT };

/* The built-in scheduler's descriptor for saying that every node has joined. */
#define READY_FD 3

struct process {
	enum kvl_role role;
	int rank;
	char name[24]; /* as the library's messages have it: "worker 0", "scheduler" */
	bool built_in;
	int read_fds[CHANNEL_COUNT], write_fds[CHANNEL_COUNT];

	/* Written on the supervisor's side, and read by the launcher once that has ended. */
	pid_t pid;
	int start_errno; /* why it couldn't be run */
	bool ended;
	int wait_status;
	int failure_order; /* from 1; 0 if it succeeded, or ended after it was told to */
};

struct job {
	const struct plan *plan;
	struct process *processes; /* scheduler, servers, workers; in memory that forks share */
	int count;
	int port_fd; /* keeps the scheduler's port from being given to anyone else */
	uint16_t port;
	char token[65];
	char self[PATH_MAX];
	struct rlimit file_limit; /* as we found it */
};

/* job_destroy follows, whatever these return. */
int job_init(struct job *job, const struct plan *plan);
int job_open_outputs(struct job *job);
void job_destroy(struct job *job);

void job_close_read_ends(const struct job *job);
void job_close_write_ends(const struct job *job);

/* Gives this process the environment of one of the job's. */
int job_export(const struct job *job, const struct process *process);

/* The process's arguments, ending in NULL. */
char *const *job_command(const struct job *job, const struct process *process);

/* Prints each process's variables, less the token, and its command, quoted as for a shell. */
int job_print(const struct job *job);

/* This executable's path. */
int find_self(char path[PATH_MAX]);
