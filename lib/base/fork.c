#include "base/fork.h"

#include <sys/mman.h>

void kvi_fork_guard_open(struct fork_guard *guard)
{
	char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	*guard = (struct fork_guard){.pid = getpid()};
	if (page == MAP_FAILED)
		return;
	if (madvise(page, 1, MADV_WIPEONFORK) < 0) {
		munmap(page, 1);
		return;
	}
	*page = 1;
	guard->page = page;
}

void kvi_fork_guard_close(struct fork_guard *guard)
{
	if (guard->page)
		munmap((char *)guard->page, 1);
}
