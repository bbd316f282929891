/* What the harness's files share. */
#pragma once

#include "harness.h"

/* job.c */
bool in_test_process(void);
void jobs_print_logs(void);
void jobs_destroy(void);
/* In a child. */
void jobs_close_descriptors(void);
/* Collects the processes that have ended, and fails the test if one ended badly. */
void jobs_check_processes(void);

/* child.c */
__attribute__((noreturn)) void child_main(struct process *self);
const char *role_name(enum kvl_role role);

/* wait.c */
enum { MAX_COUNTERS = 256 };

struct counter {
	_Atomic uint64_t name_hash; /* 0 while unused */
	_Atomic int value;
};
