#include "checkpoint/io.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

/* Small enough to stay in cache between the hash and the system call. */
#define BLOCK_BYTES (256 * KiB)

static void start_hash(crypto_generichash_state *hash)
{
	/* This only picks the fastest code; the portable one needs no setting up. */
	int unused = sodium_init();

	(void)unused;
	crypto_generichash_init(hash, NULL, 0, CHECKSUM_DIGITS / 2);
}

static struct checksum finish_hash(crypto_generichash_state *hash)
{
	unsigned char digest[CHECKSUM_DIGITS / 2];
	struct checksum checksum;

	crypto_generichash_final(hash, digest, sizeof(digest));
	sodium_bin2hex(checksum.hex, sizeof(checksum.hex), digest, sizeof(digest));
	return checksum;
}

struct checksum kvi_checksum_of(const void *data, size_t bytes)
{
	crypto_generichash_state hash;

	start_hash(&hash);
	crypto_generichash_update(&hash, data, bytes);
	return finish_hash(&hash);
}

struct path kvi_path_join(const char *folder, const char *name)
{
	struct path path;

	snprintf(path.text, sizeof(path.text), "%s/%s", strcmp(folder, "/") != 0 ? folder : "",
		 name);
	return path;
}

const char *kvi_path_split(const char *path, struct path *folder)
{
	const char *slash = strrchr(path, '/');

	if (!slash) {
		*folder = (struct path){"."};
		return path;
	}
	snprintf(folder->text, sizeof(folder->text), "%.*s", (int)max_u64(slash - path, 1), path);
	return slash + 1;
}

int kvi_folder_open(const char *path)
{
	int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	return fd < 0 ? kvi_fail_errno("can't open the folder %s", path) : fd;
}

int kvi_folder_sync(const char *path)
{
	int fd = kvi_folder_open(path);

	if (fd < 0)
		return fd;

	/* EINVAL comes from file systems on which names need no syncing. */
	int status = fsync(fd) && errno != EINVAL ? kvi_fail_errno("can't sync %s", path) : 0;

	close(fd);
	return status;
}

bool kvi_file_versions_match(const struct file_version *a, const struct file_version *b)
{
	return a->inode && a->device == b->device && a->inode == b->inode &&
	       a->modified.tv_sec == b->modified.tv_sec &&
	       a->modified.tv_nsec == b->modified.tv_nsec;
}

bool kvi_paths_are_one_file(const char *a, const char *b)
{
	struct stat first, second;

	return !stat(a, &first) && !stat(b, &second) && first.st_dev == second.st_dev &&
	       first.st_ino == second.st_ino;
}

int kvi_input_open(struct input *input, const char *folder, const char *name)
{
	const char *path = input->path.text;
	struct stat file = {0};
	int status = 0;

	input->path = kvi_path_join(folder, name);
	/* Opening a FIFO would otherwise wait for a writer. */
	input->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	if (input->fd < 0 && errno == ENOENT)
		status = kvi_fail(-EBADMSG, "%s is missing", path);
	else if (input->fd < 0 || fstat(input->fd, &file))
		status = kvi_fail_errno("can't open %s", path);
	else if (!S_ISREG(file.st_mode))
		status = kvi_fail(-EBADMSG, "%s is not a regular file", path);
	input->bytes = (uint64_t)file.st_size;
	input->version = (struct file_version){file.st_dev, file.st_ino, file.st_mtim};
	if (status)
		kvi_input_close(input);
	return status;
}

int kvi_input_read(const struct input *input, uint64_t offset, uint64_t bytes, void *to)
{
	for (uint64_t done = 0; done < bytes;) {
		ssize_t got = pread(input->fd, (char *)to + done, min_u64(bytes - done, GiB),
				    (off_t)(offset + done));

		if (got > 0)
			done += (size_t)got;
		else if (got == 0)
			return kvi_fail(-EBADMSG, "%s is damaged: it ends early", input->path.text);
		else if (errno != EINTR)
			return kvi_fail_errno("can't read %s", input->path.text);
	}
	return 0;
}

int kvi_input_load(const struct input *input, uint64_t offset, uint64_t bytes, char **text)
{
	*text = malloc(bytes + 1);
	if (!*text)
		return kvi_fail_memory(input->path.text);
	return kvi_input_read(input, offset, bytes, *text);
}

int kvi_input_checksum(const struct input *input, struct checksum *checksum)
{
	unsigned char *block = malloc(BLOCK_BYTES);
	crypto_generichash_state hash;
	int status = block ? 0 : kvi_fail_memory(input->path.text);

	start_hash(&hash);
	for (uint64_t offset = 0; offset < input->bytes && !status; offset += BLOCK_BYTES) {
		size_t bytes = min_u64(input->bytes - offset, BLOCK_BYTES);

		status = kvi_input_read(input, offset, bytes, block);
		if (!status)
			crypto_generichash_update(&hash, block, bytes);
	}
	*checksum = finish_hash(&hash);
	free(block);
	return status;
}

void kvi_input_close(struct input *input)
{
	if (input->fd >= 0)
		close(input->fd);
	input->fd = -1;
}

static void fail_output(struct output *output, int cause)
{
	const char *remedy = cause == ENOSPC || cause == EDQUOT ? "; make room, or write elsewhere"
			     : cause == EFBIG ? "; raise ulimit -f, or use another file system"
					      : "";

	errno = cause;

	int status = kvi_fail_errno("can't write %s", output->path.text);

	kvi_failure_set(&output->failure, status, "%s%s", kvl_error(), remedy);
}

void kvi_output_adopt(struct output *output, int fd, struct path path, unsigned flags)
{
	int error = errno;

	*output = (struct output){
		.hashed = flags & OUTPUT_HASHED,
		.fd = fd,
		.buffer = malloc(BLOCK_BYTES),
		.path = path,
	};
	start_hash(&output->hash);
	if (fd < 0)
		fail_output(output, error);
	else if (!output->buffer)
		fail_output(output, ENOMEM);
}

void kvi_output_open(struct output *output, int folder_fd, const char *folder, const char *name,
		     unsigned flags)
{
	int how = flags & OUTPUT_EXISTING ? O_TRUNC : O_CREAT | O_EXCL;
	const struct path path = kvi_path_join(folder, name);

	kvi_output_adopt(output,
			 openat(folder_fd, name, how | O_WRONLY | O_CLOEXEC | O_NOFOLLOW, 0666),
			 path, flags);
}

static void put_block(struct output *output, const char *data, size_t bytes)
{
	if (output->hashed)
		crypto_generichash_update(&output->hash, (const unsigned char *)data, bytes);
	while (bytes && !output->failure.status) {
		ssize_t put = kvi_file_write_at(output->fd, data, bytes, output->offset);

		if (put > 0) {
			data += put;
			bytes -= (size_t)put;
			output->offset += (size_t)put;
		} else if (put == 0 || errno != EINTR) {
			fail_output(output, put ? errno : EIO);
		}
	}
}

static void flush(struct output *output)
{
	if (output->buffered)
		put_block(output, output->buffer, output->buffered);
	output->buffered = 0;
}

void kvi_output_write(struct output *output, const void *data, size_t bytes)
{
	for (size_t done = 0, part; done < bytes && !output->failure.status; done += part) {
		const char *from = (const char *)data + done;

		part = min_u64(bytes - done, BLOCK_BYTES - output->buffered);
		if (part == BLOCK_BYTES) {
			put_block(output, from, part);
			continue;
		}
		memcpy(output->buffer + output->buffered, from, part);
		output->buffered += part;
		if (output->buffered == BLOCK_BYTES)
			flush(output);
	}
}

void kvi_output_seek(struct output *output, uint64_t offset)
{
	if (offset == output->offset + output->buffered)
		return;
	flush(output);
	output->offset = offset;
}

int kvi_output_close(struct output *output, struct checksum *checksum)
{
	flush(output);
	if (!output->failure.status && fsync(output->fd))
		fail_output(output, errno);
	if (output->fd >= 0 && close(output->fd) && errno != EINTR)
		fail_output(output, errno);
	if (checksum)
		*checksum = finish_hash(&output->hash);
	free(output->buffer);
	return kvi_failure_raise(&output->failure);
}
