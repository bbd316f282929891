/*
 * Times threads that do nothing but write, around the cache where the CPU can: the least that a
 * large round on shm must do. compare builds it with cc.
 *
 * Usage: writes BYTES BUFFERS THREADS ROUNDS
 *
 * In a round the threads share the writing of every buffer. It prints the median round as JSON.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "timing.h"

enum { HUGE_PAGE = 2 << 20, LINE = 64, MAX_THREADS = 64, MAX_ROUNDS = 1000 };

static struct {
	size_t share; /* of the bytes, for each thread */
	size_t rounds;
	pthread_barrier_t between_rounds;
} work;

static _Noreturn void fail(const char *reason)
{
	fprintf(stderr, "writes: %s\n", reason);
	exit(EXIT_FAILURE);
}

static void fill(char *memory, int64_t value)
{
#ifdef __SSE2__
	for (size_t at = 0; at < work.share; at += LINE)
		for (size_t part = 0; part < LINE; part += sizeof(__m128i))
			_mm_stream_si128((void *)(memory + at + part), _mm_set1_epi64x(value));
	_mm_sfence();
#else
	for (size_t i = 0; i < work.share / sizeof(value); i++)
		((int64_t *)memory)[i] = value;
#endif
	__asm__ volatile("" : : "r"(memory) : "memory"); /* nothing reads it */
}

/* `times` is NULL on all threads but one. The first round, which takes the pages, isn't timed. */
static void *write_rounds(void *times)
{
	char *memory;

	if (posix_memalign((void **)&memory, HUGE_PAGE, work.share))
		fail("out of memory");
	madvise(memory, work.share, MADV_HUGEPAGE);
	for (size_t round = 0; round <= work.rounds; round++) {
		double start = now();

		fill(memory, (int64_t)round + 1);
		pthread_barrier_wait(&work.between_rounds);
		if (times && round)
			((double *)times)[round - 1] = now() - start;
	}
	free(memory);
	return NULL;
}

static size_t read_number(const char *text, size_t high)
{
	char *end;
	size_t number = strtoull(text, &end, 10);

	if (*end || !number || number > high)
		fail("BYTES, BUFFERS, THREADS or ROUNDS is not a number in its range");
	return number;
}

int main(int argc, char **argv)
{
	pthread_t others[MAX_THREADS];
	double times[MAX_ROUNDS];

	if (argc != 5)
		fail("usage: writes BYTES BUFFERS THREADS ROUNDS");

	size_t bytes = read_number(argv[1], 1 << 30) * read_number(argv[2], 64);
	size_t threads = read_number(argv[3], MAX_THREADS);

	work.share = (bytes / threads + LINE - 1) / LINE * LINE;
	work.rounds = read_number(argv[4], MAX_ROUNDS);
	pthread_barrier_init(&work.between_rounds, NULL, (unsigned)threads);
	for (size_t i = 1; i < threads; i++)
		if (pthread_create(&others[i], NULL, write_rounds, NULL))
			fail("can't start a thread");
	write_rounds(times);
	for (size_t i = 1; i < threads; i++)
		pthread_join(others[i], NULL);
	printf("{\"median_us\": %.4f}\n", median_of(times, work.rounds) * 1e6);
	return 0;
}
