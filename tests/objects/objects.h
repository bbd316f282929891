/* What the tests of objects share: contents that follow from a seed, in any kind of memory. */
#pragma once

#include "support.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

enum memory { PLAIN, ALLOCATED, REGISTERED, MEMORY_KINDS };

/* It starts as a filler, and is followed by guard bytes, which closing checks. */
struct buffer {
	kvl_node *node;
	enum memory memory;
	char *data;
	size_t bytes;
};

struct buffer buffer_open(kvl_node *node, enum memory memory, size_t bytes);
void buffer_close(struct buffer *buffer);
void check_untouched(const char *data, size_t bytes);

/* The bytes from `offset` on of the contents with this seed. */
void fill_contents(char *data, size_t bytes, uint64_t seed, uint64_t offset);
void check_contents(const char *data, size_t bytes, uint64_t seed, uint64_t offset);

/* From plain memory. The second also checks its length. */
int try_put(kvl_node *node, const char *name, size_t bytes, uint64_t seed);
void check_object(kvl_node *node, const char *name, size_t bytes, uint64_t seed);
#define PUT(...) CHECK_OK(try_put(__VA_ARGS__))

struct kvl_object_usage usage_of(kvl_node *node);
/* Polls until the servers hold so many bytes. */
void await_held_bytes(struct process *self, uint64_t bytes);
void await_no_memory(struct process *self);

/* One worker. Each server has 48 MiB, of which its data may have a little over 44. May skip. */
void run_in_cgroups(int servers, process_function *body, const void *argument);
/* Puts PREFIX0, PREFIX1 and so on, each with its number for a seed. Returns how many fitted. */
int fill_up(kvl_node *node, const char *prefix, size_t bytes);

/* Four lanes, so that an object of 4 MiB has four stripes. */
#define ON_FOUR_LANES(...) JOB(.servers = 2, .options = "lanes=2", __VA_ARGS__)
