#include "checkpoint/base.h"

#include <fcntl.h>
#include <unistd.h>

#include "checkpoint/generation.h"
#include "checkpoint/manifest.h"

struct base kvi_base_of(const struct saved_file *written)
{
	struct base base = {.file = kvi_server_file(written->server, FILE_BASE)};

	base.file.bytes = written->bytes;
	base.file.data_bytes = written->data_bytes;
	base.file.checksum = written->checksum;
	return base;
}

/* The checksum also tells it from another job's file, or from one of another save. */
static bool is_sound(struct base *base, const char *generation)
{
	struct checksum found;
	struct input input;
	bool sound = !kvi_input_open(&input, generation, base->file.name) &&
		     input.bytes == base->file.bytes &&
		     (kvi_file_versions_match(&base->verified, &input.version) ||
		      (!kvi_input_checksum(&input, &found) &&
		       !strcmp(found.hex, base->file.checksum.hex)));

	base->verified = sound ? input.version : (struct file_version){0};
	kvi_input_close(&input);
	return sound;
}

static bool link_from(const struct base *base, const char *earlier, enum file_kind kind,
		      int draft_fd)
{
	struct path path = kvi_path_join(earlier, kvi_server_file(base->file.server, kind).name);

	return !linkat(AT_FDCWD, path.text, draft_fd, base->file.name, AT_SYMLINK_FOLLOW);
}

bool kvi_base_link(struct base *base, const struct draft *draft)
{
	struct marker marker;
	struct path earlier;

	if (base->file.kind != FILE_BASE || !kvi_generation_before(draft->path, &earlier))
		return false;

	int fd = kvi_draft_open(draft, &marker);

	if (fd < 0)
		return false;

	bool linked = link_from(base, earlier.text, FILE_BASE, fd) ||
		      link_from(base, earlier.text, FILE_KEYS, fd);
	/* The link is synced here, as the commit may be made on another host. */
	bool usable = linked && is_sound(base, draft->path) && !kvi_folder_sync(draft->path);

	if (linked && !usable)
		unlinkat(fd, base->file.name, 0);
	close(fd);
	return usable;
}
