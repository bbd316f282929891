#include "folder.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "harness.h"

static char scratch[PATH_MAX];
static pid_t scratch_owner;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	(void)status, (void)type, (void)walk;
	return remove(path);
}

static void remove_scratch(void)
{
	if (getpid() == scratch_owner)
		nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

void make_scratch(void)
{
	const char *parent = getenv("TMPDIR");

	if (!scratch_owner)
		CHECK_OK(atexit(remove_scratch));
	remove_scratch();
	snprintf(scratch, sizeof(scratch), "%s/kvlane-test.XXXXXX", parent ? parent : "/tmp");
	CHECK(mkdtemp(scratch));
	scratch_owner = getpid();
}

const char *in_scratch(const char *name)
{
	static char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", scratch, name);
	return path;
}
