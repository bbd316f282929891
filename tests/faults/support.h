/* What the fault tests share, beyond the harness. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#define CHECK_LOGGED(process, part) CHECK_CONTAINS(process_log(process), part)

/* printf into a buffer that lasts for the next 63 calls. */
__attribute__((format(printf, 1, 2))) const char *formatted(const char *format, ...);
/* The first line, without its end; it lasts as long as a result of `formatted`. */
const char *first_line_of(const char *path);
/* Runs a shell command, which must succeed. */
void shell(const char *command);

/* For root. */
void become_nobody(void);

/* As messages have it: "server 0 (host gpu3, pid 812)". */
const char *name_of(const struct process *process);
int times_logged(const struct process *process, const char *part);

enum { MAX_THREADS = 32 };
/* Returns how many. */
int threads_of(const struct process *process, pid_t threads[MAX_THREADS]);

double cpu_ms_of(const struct process *process);

/* Keys of i32, whose values count up in steps: step, 2 * step, 3 * step... */
kvl_key *declare_words(struct process *self, const char *name, size_t bytes, enum kvl_mode mode);
uint32_t *alloc_words(struct process *self, size_t bytes, uint32_t step);
void fill_words(uint32_t *words, size_t bytes, uint32_t step);
void check_words(const uint32_t *words, size_t bytes, uint32_t step);
/* The step of a round in which each worker pushed its rank + 1. */
uint32_t step_of_sum(const struct process *self);

/* One checked round of all the workers. */
void sum_bytes(struct process *self, size_t bytes);
void sum_once(struct process *self);

/* Before kvl_open, a server can be told of a cgroup's limit, in digits or as "max". */
void pretend_cgroup_limit(const char *bytes);
bool can_pretend_cgroup_limit(void);
#define NEED_CGROUP_FILES()                                                                        \
	do {                                                                                       \
		if (!can_pretend_cgroup_limit())                                                   \
			SKIP("making a mount namespace is not permitted");                         \
	} while (0)

/*
 * Network namespaces, which kvlane takes for hosts, joined by the interface "wire" and by
 * nothing else. They last until the test ends.
 */
#define FIRST_HOST "192.0.2.101"
#define SECOND_HOST "192.0.2.102"
#define NEED_HOSTS(count)                                                                          \
	do {                                                                                       \
		if (!hosts_create(count))                                                          \
			SKIP("making network namespaces is not permitted");                        \
	} while (0)
#define NEED_TWO_HOSTS() NEED_HOSTS(2)

enum { MAX_HOSTS = 3 };

bool hosts_create(int count);
void enter_host(int host);
/* For before_open. */
void on_first_host(struct process *self);
void on_second_host(struct process *self);
