/* libFuzzer's entry points. Limits are in CPU time, so that a busy machine changes no result. */
#include "fuzz.h"

#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/text.h"

enum { HANG_SECONDS = 30 };

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* libFuzzer is told to close standard error, where the library logs. */
static int report_fd;

void report_finding(const char *condition, const char *file, int line)
{
	dprintf(report_fd, "%s:%d: finding: %s\nthe last error: %s\n", file, line, condition,
		kvl_error());
	abort();
}

bool is_explained_failure(int status)
{
	require(status >= 0 || (status > -4096 && kvl_error()[0]));
	return status < 0;
}

bool is_clean_text(const char *text, size_t size)
{
	return !*text || kvi_text_is_name(text, size);
}

void *allocate(size_t size)
{
	void *memory = calloc(1, max_u64(size, 1));

	require(memory);
	return memory;
}

struct bytes take_bytes(struct bytes *input, size_t size)
{
	struct bytes taken = {input->data, min_u64(size, input->size)};

	input->data += taken.size;
	input->size -= taken.size;
	return taken;
}

struct bytes take_until(struct bytes *input, char mark)
{
	const char *end = memchr(input->data, mark, input->size);
	struct bytes taken = take_bytes(input, end ? (size_t)(end - input->data) : input->size);

	take_bytes(input, 1);
	return taken;
}

void take_into(struct bytes *input, void *to, size_t size)
{
	struct bytes taken = take_bytes(input, size);

	memset(to, 0, size);
	memcpy(to, taken.data, taken.size);
}

uint8_t take_byte(struct bytes *input)
{
	uint8_t byte;

	take_into(input, &byte, 1);
	return byte;
}

void add_seed(const void *data, size_t size)
{
	static unsigned count;
	char path[32];

	snprintf(path, sizeof(path), "corpus/seed-%u", count++);

	FILE *file = fopen(path, "we");

	require(file && fwrite(data, 1, size, file) == size && !fclose(file));
}

void add_text_seeds(const char *const *texts, size_t count)
{
	for (size_t i = 0; i < count; i++)
		add_seed(texts[i], strlen(texts[i]));
}

static void on_timer(int number)
{
	/* libFuzzer ends in good order on the first, and saves the input on the second. */
	raise(number == SIGXCPU ? SIGUSR1 : SIGABRT);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	const struct sigaction action = {.sa_handler = on_timer, .sa_flags = SA_RESTART};

	(void)argc;
	(void)argv;
	report_fd = dup(STDERR_FILENO);
	sigaction(SIGXCPU, &action, NULL);
	sigaction(SIGVTALRM, &action, NULL);
	if (access("corpus", W_OK) == 0)
		fuzz_write_seeds();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_sec = HANG_SECONDS}, NULL);
	fuzz_one((struct bytes){(const char *)data, size});
	return 0;
}
