#include "checkpoint/generation.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "checkpoint/manifest.h"

#define GENERATION_PREFIX "checkpoint-"
#define MARKER_PREFIX "draft-"
#define REMOVAL_MARKER MARKER_PREFIX "00000000000000000000000000000000"
#define MAX_GENERATION UINT64_C(999999999999999999)
enum { NONCE_DIGITS = 32, GENERATION_NAME_BYTES = 32 };

struct path kvi_generation_path(const char *folder, uint64_t number)
{
	char name[GENERATION_NAME_BYTES];

	snprintf(name, sizeof(name), GENERATION_PREFIX "%06" PRIu64, number);
	return kvi_path_join(folder, name);
}

bool kvi_generation_parse(const char *name, uint64_t *number)
{
	*number = strtoull(name + strcspn(name, "0123456789"), NULL, 10);
	return *number <= MAX_GENERATION &&
	       !strcmp(name, kvi_generation_path("", *number).text + strlen("/"));
}

static bool is_nonce(const char *text)
{
	return strnlen(text, NONCE_DIGITS + 1) == NONCE_DIGITS &&
	       strspn(text, "0123456789abcdef") == NONCE_DIGITS;
}

static bool is_marker(const char *name)
{
	return !strncmp(name, MARKER_PREFIX, strlen(MARKER_PREFIX)) &&
	       is_nonce(name + strlen(MARKER_PREFIX));
}

static bool is_data_file(const char *name)
{
	struct saved_file file;

	return !strcmp(name, BLOB_NAME) || kvi_server_file_parse(name, &file);
}

/* NULL at the end, with errno 0 unless the listing failed. */
static const char *next_name(DIR *listing)
{
	errno = 0;

	const struct dirent *entry = readdir(listing);

	return entry ? entry->d_name : NULL;
}

/* Other programs also write "checkpoint-100000" and "manifest.json", so the content must tell. */
static enum generation_state state_by_manifest(const char *path)
{
	char opening[sizeof(MANIFEST_OPENING)] = "";
	struct input input;
	int status = kvi_input_open(&input, path, MANIFEST_NAME);

	if (!status)
		status = kvi_input_read(&input, 0, sizeof(opening) - 1, opening);
	kvi_input_close(&input);
	if (status && status != -EBADMSG)
		return GENERATION_UNREADABLE;
	return strcmp(opening, MANIFEST_OPENING) != 0 ? GENERATION_FOREIGN : GENERATION_COMMITTED;
}

static enum generation_state state_of(const char *path)
{
	bool marker = false, manifest = false, blob = false, any_server = false;
	struct saved_file file;
	DIR *listing = opendir(path);

	if (!listing)
		return errno == ENOENT || errno == ENOTDIR || errno == ELOOP
			       ? GENERATION_FOREIGN
			       : GENERATION_UNREADABLE;
	for (const char *name; (name = next_name(listing));) {
		marker |= is_marker(name);
		manifest |= !strcmp(name, MANIFEST_NAME);
		blob |= !strcmp(name, BLOB_NAME);
		any_server |= kvi_server_file_parse(name, &file);
	}

	bool failed = errno;

	closedir(listing);
	if (failed)
		return GENERATION_UNREADABLE;
	if (marker && !manifest)
		return GENERATION_DRAFT;
	/* The blob is written just before the manifest, so a straggling server can't fake this. */
	if (any_server && (manifest || blob))
		return GENERATION_COMMITTED;
	if (manifest)
		return state_by_manifest(path);
	return any_server ? GENERATION_DRAFT : GENERATION_FOREIGN;
}

static int compare_newest_first(const void *left, const void *right)
{
	const struct generation *a = left, *b = right;

	return (a->number < b->number) - (a->number > b->number);
}

int kvi_generations_list(const char *folder, struct generation **list, size_t *count)
{
	DIR *listing = opendir(folder);
	size_t capacity = 0;
	uint64_t number;

	*list = NULL;
	*count = 0;
	if (!listing)
		return kvi_fail_errno("can't list %s", folder);
	for (const char *name; (name = next_name(listing));) {
		struct stat file;

		if (!kvi_generation_parse(name, &number))
			continue;
		if (!array_reserve(*list, capacity, *count + 1))
			break;
		(*list)[(*count)++] = (struct generation){
			.number = number,
			.state = state_of(kvi_path_join(folder, name).text),
			.linked = !fstatat(dirfd(listing), name, &file, AT_SYMLINK_NOFOLLOW) &&
				  S_ISLNK(file.st_mode),
		};
	}

	int status = errno ? kvi_fail_errno("can't list %s", folder) : 0;

	closedir(listing);
	if (*count)
		qsort(*list, *count, sizeof(**list), compare_newest_first);
	return status;
}

/* Copies it without trailing slashes, if that leaves `spare` bytes. */
static int tidy_folder(const char *folder, size_t spare, char tidy[PATH_BYTES])
{
	size_t length = strlen(folder);

	while (length > 1 && folder[length - 1] == '/')
		length--;
	if (!length)
		return kvi_fail(-EINVAL, "the checkpoint folder's name is empty");
	if (length + spare >= PATH_BYTES)
		return kvi_fail(-ENAMETOOLONG,
				"the checkpoint folder %.64s... needs a path of at most %zu bytes",
				folder, PATH_BYTES - 1 - spare);
	memcpy(tidy, folder, length);
	tidy[length] = '\0';
	return 0;
}

/* `highest` gets the highest number in use, whatever has it. */
static int find_newest_below(const char *folder, uint64_t limit, struct path *path,
			     uint64_t *highest)
{
	struct generation *list;
	size_t count, i = 0;
	int status = kvi_generations_list(folder, &list, &count);

	*highest = count ? list[0].number : 0;
	while (i < count && !(list[i].number < limit && generation_is_saved(list[i].state)))
		i++;
	if (!status && i < count)
		*path = kvi_generation_path(folder, list[i].number);
	else if (!status || status == -ENOENT)
		status = kvi_fail(-ENOENT, "there is no checkpoint in %s%s", folder,
				  status ? ": the folder doesn't exist" : "");
	free(list);
	return status;
}

int kvi_generation_choose(const char *folder, char path[PATH_BYTES])
{
	uint64_t highest = 0, before;
	struct path newest;
	int status = tidy_folder(folder, 0, path);

	if (status || state_of(path) == GENERATION_COMMITTED)
		return status;
	/* Another job's saves may replace all that were listed before they are looked into. */
	do {
		before = highest;
		status = find_newest_below(path, UINT64_MAX, &newest, &highest);
	} while (status == -ENOENT && highest != before);
	return status ? status : tidy_folder(newest.text, 0, path);
}

static int open_manifest(const char *path, int access)
{
	return open(kvi_path_join(path, MANIFEST_NAME).text, access | O_CLOEXEC | O_NONBLOCK);
}

bool kvi_generation_hold(const char *path, struct file_lock *lock)
{
	int fd = open_manifest(path, O_RDONLY);

	if (fd < 0)
		return true; /* reading it will say why */

	int status = kvi_lock_try(fd, false);

	if (status)
		close(fd);
	else
		kvi_lock_keep(lock, fd);
	return status != -EBUSY;
}

bool kvi_generation_is_gone(const char *path)
{
	return !generation_is_saved(state_of(path));
}

bool kvi_generation_before(const char *path, struct path *earlier)
{
	struct path folder;
	uint64_t number, highest;

	return kvi_generation_parse(kvi_path_split(path, &folder), &number) &&
	       !find_newest_below(folder.text, number, earlier, &highest);
}

/* Whether `other` has that file of the generation at `path`, under any of its names. */
static bool has_link_to(const char *other, const char *path, const char *name)
{
	struct path own = kvi_path_join(path, name);
	struct saved_file file;

	if (!kvi_server_file_parse(name, &file))
		return false;
	for (enum file_kind kind = FILE_KEYS; kind < FILE_BLOB; kind++)
		if (kvi_paths_are_one_file(
			    own.text,
			    kvi_path_join(other, kvi_server_file(file.server, kind).name).text))
			return true;
	return false;
}

bool kvi_generations_share_files(const char *path, const char *other)
{
	DIR *listing = opendir(path);
	bool shared = false;

	if (!listing)
		return true;
	for (const char *name; !shared && (name = next_name(listing));)
		shared = has_link_to(other, path, name);
	closedir(listing);
	return shared;
}

void kvi_generation_advise(const char *path, const char *damaged)
{
	char damage[ERROR_MAX];
	struct path earlier;

	kvi_text_copy(damage, sizeof(damage), kvl_error());

	bool found = kvi_generation_before(path, &earlier);

	while (found && has_link_to(earlier.text, path, damaged))
		found = kvi_generation_before(earlier.text, &earlier);
	if (found)
		kvi_error_set("%s; to go back to the checkpoint before it, load %s", damage,
			      earlier.text);
	else
		kvi_error_set("%s; replace it from a copy, as there is no earlier checkpoint",
			      damage);
}

/* Returns whether none is left. */
static bool remove_matching(DIR *listing, bool (*matches)(const char *name))
{
	bool removed = true;

	rewinddir(listing);
	for (const char *name; (name = next_name(listing));)
		if (matches(name) && unlinkat(dirfd(listing), name, 0) && errno != ENOENT)
			removed = false;
	return removed && !errno;
}

/* After this no commit can succeed. False if one has. */
static bool revoke_markers(DIR *listing)
{
	int fd = dirfd(listing);

	for (const char *name; (name = next_name(listing));)
		if (is_marker(name) && renameat(fd, name, fd, REMOVAL_MARKER) && errno != ENOENT)
			return false;
	return faccessat(fd, MANIFEST_NAME, F_OK, 0) && errno == ENOENT;
}

/* False if it is held. */
static bool revoke_manifest(DIR *listing, const char *path)
{
	int fd = dirfd(listing), manifest = open_manifest(path, O_RDWR);
	bool revoked = (manifest < 0 || kvi_lock_try(manifest, true) != -EBUSY) &&
		       (!renameat(fd, MANIFEST_NAME, fd, REMOVAL_MARKER) || errno == ENOENT);

	if (manifest >= 0)
		close(manifest);
	return revoked;
}

static void remove_generation(const char *path, enum generation_state state)
{
	int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	DIR *listing = fd < 0 ? NULL : fdopendir(fd);

	if (!listing) {
		if (fd >= 0)
			close(fd);
		return;
	}
	/* The syncs keep these steps in order across a loss of power. */
	if (state == GENERATION_DRAFT ? revoke_markers(listing) : revoke_manifest(listing, path)) {
		fsync(fd);
		if (remove_matching(listing, is_data_file)) {
			fsync(fd);
			remove_matching(listing, is_marker);
		}
	}
	closedir(listing);
	rmdir(path);
}

void kvi_generation_remove(const char *path)
{
	remove_generation(path, GENERATION_COMMITTED);
}

static int make_folders(const char *path)
{
	struct path made;

	kvi_text_copy(made.text, sizeof(made.text), path);
	for (size_t end = 0; path[end];) {
		struct path parent;
		int status = 0;

		end += 1 + strcspn(path + end + 1, "/");
		made.text[end] = '\0';
		kvi_path_split(made.text, &parent);
		if (!mkdir(made.text, 0777))
			status = kvi_folder_sync(parent.text);
		else if (errno != EEXIST)
			status = kvi_fail_errno("can't make the folder %s", made.text);
		if (status)
			return status;
		made.text[end] = path[end];
	}
	return 0;
}

int kvi_generations_make_folder(const char *folder, char tidy[PATH_BYTES])
{
	int status = tidy_folder(folder, GENERATION_NAME_BYTES, tidy);

	if (!status && state_of(tidy) == GENERATION_COMMITTED)
		return kvi_fail(-EINVAL, "%s is itself a checkpoint: save to the folder above it",
				tidy);
	return status ? status : make_folders(tidy);
}

/* Before a save rather than after it, since they may be what has filled the disk. */
static int clear_leftovers(const char *folder, uint64_t *last_number)
{
	struct generation *list;
	size_t count;
	int status = kvi_generations_list(folder, &list, &count);

	*last_number = count ? list[0].number : 0;
	for (size_t i = 0; i < count; i++) {
		struct path path = kvi_generation_path(folder, list[i].number);

		if (list[i].state == GENERATION_DRAFT)
			remove_generation(path.text, GENERATION_DRAFT);
		else if (list[i].state == GENERATION_FOREIGN)
			rmdir(path.text); /* empty, if a save died before making its marker */
	}
	free(list);
	return status;
}

static struct marker marker_of(const struct draft *draft)
{
	struct marker marker;

	snprintf(marker.name, sizeof(marker.name), MARKER_PREFIX "%s", draft->nonce);
	return marker;
}

static int mark_draft(struct draft *draft)
{
	unsigned char random[NONCE_DIGITS / 2];
	struct output output;
	int fd = kvi_folder_open(draft->path);

	if (fd < 0)
		return fd;
	randombytes_buf(random, sizeof(random));
	sodium_bin2hex(draft->nonce, sizeof(draft->nonce), random, sizeof(random));
	kvi_output_open(&output, fd, draft->path, marker_of(draft).name, 0);
	close(fd);

	int status = kvi_output_close(&output, NULL);

	return status ? status : kvi_folder_sync(draft->path);
}

int kvi_checkpoint_begin(const char *folder, struct draft *draft)
{
	char tidy[PATH_BYTES];
	uint64_t last;
	int status = kvi_generations_make_folder(folder, tidy);

	*draft = (struct draft){0};
	if (status)
		return status;
	if (sodium_init() < 0)
		return kvi_fail(-EIO, "can't save to %s: libsodium failed to start", tidy);
	status = clear_leftovers(tidy, &last);
	if (status)
		return status;
	if (last == MAX_GENERATION)
		return kvi_fail(-EOVERFLOW, "no number follows %s: save to another folder",
				kvi_generation_path(tidy, last).text);
	kvi_text_copy(draft->path, sizeof(draft->path), kvi_generation_path(tidy, last + 1).text);
	if (mkdir(draft->path, 0777))
		return kvi_fail_errno("can't make the folder %s", draft->path);
	status = mark_draft(draft);
	if (status)
		remove_generation(draft->path, GENERATION_DRAFT);
	return status;
}

int kvi_draft_open(const struct draft *draft, struct marker *marker)
{
	if (!memchr(draft->path, 0, sizeof(draft->path)) || !is_nonce(draft->nonce))
		return kvi_fail(-EINVAL, "the draft of a checkpoint is malformed");
	*marker = marker_of(draft);

	int fd = kvi_folder_open(draft->path);
	int status = fd < 0 ? fd : 0;

	if (!status && faccessat(fd, marker->name, F_OK, 0)) {
		status = kvi_fail_errno("can't look into %s", draft->path);
		close(fd);
	}
	if (status == -ENOENT || status == -ENOTDIR)
		return kvi_fail(-EXDEV,
				"the new checkpoint %s can't be seen from every server: the "
				"servers share no disk there, or it was removed; save to a folder "
				"that all of them mount under one path",
				draft->path);
	return status ? status : fd;
}

void kvi_checkpoint_discard(const struct draft *draft)
{
	char cause[ERROR_MAX];
	struct marker marker;

	/* The caller is likely to be holding the message of why the save failed. */
	kvi_text_copy(cause, sizeof(cause), kvl_error());

	int fd = kvi_draft_open(draft, &marker);

	if (fd >= 0) {
		close(fd);
		remove_generation(draft->path, GENERATION_DRAFT);
	}
	kvi_error_set("%s", cause);
}
