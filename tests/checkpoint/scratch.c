#include "scratch.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"

int scratch_enter(void **state)
{
	const char *temporary = getenv("TMPDIR");
	char *path;

	if (asprintf(&path, "%s/kvlane-checkpoint-XXXXXX", temporary ? temporary : "/tmp") < 0)
		return -1;
	*state = path;
	return mkdtemp(path) ? chdir(path) : -1;
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *walk)
{
	(void)file, (void)type, (void)walk;
	return remove(path);
}

int scratch_leave(void **state)
{
	int failed = chdir("/") || nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);

	free(*state);
	return failed;
}

void check_status(int got, int wanted, const char *part, const char *file, int line)
{
	if (got == wanted && strstr(kvl_error(), part))
		return;
	print_error("wanted %d \"%s\", got %d \"%s\"\n", wanted, part, got, kvl_error());
	_fail(file, line);
}

void *zalloc(size_t bytes)
{
	void *memory = calloc(1, bytes + 1);

	if (!memory)
		abort();
	return memory;
}

size_t file_size(const char *path)
{
	struct stat file;

	assert_int_equal(stat(path, &file), 0);
	return (size_t)file.st_size;
}

struct bytes read_file(const char *path)
{
	struct bytes bytes = {.size = file_size(path)};
	int fd = open(path, O_RDONLY);

	bytes.data = zalloc(bytes.size);
	assert_int_equal(read(fd, bytes.data, bytes.size), bytes.size);
	close(fd);
	return bytes;
}

void write_file(const char *path, const void *data, size_t size)
{
	int fd = open(path, O_WRONLY | O_CREAT, 0666);

	assert_int_equal(write(fd, data, size), size);
	assert_int_equal(ftruncate(fd, (off_t)size), 0);
	close(fd);
}

void flip_byte(const char *path, size_t offset, int mask)
{
	int fd = open(path, O_RDWR);
	unsigned char byte;

	assert_int_equal(pread(fd, &byte, 1, (off_t)offset), 1);
	byte ^= mask;
	assert_int_equal(pwrite(fd, &byte, 1, (off_t)offset), 1);
	close(fd);
}

void assert_listing(const char *folder, const char *names)
{
	struct dirent **entries;
	char found[1024] = "";
	int count = scandir(folder, &entries, NULL, alphasort);

	assert_true(count >= 0);
	for (int i = 0; i < count; i++) {
		if (entries[i]->d_name[0] != '.')
			kvi_text_append(found, sizeof(found), "%s%s", *found ? " " : "",
					entries[i]->d_name);
		free(entries[i]);
	}
	free(entries);
	assert_string_equal(found, names);
}
