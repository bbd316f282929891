/* A region's lkey is its offset in the fabric, and its rkey is one more. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fabric.h"

#undef ibv_reg_mr

enum {
	KNOWN_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		       IBV_ACCESS_RELAXED_ORDERING
};

struct pages {
	char *start;
	size_t bytes, page;
};

static struct pages pages_under(void *address, size_t bytes)
{
	size_t page = (size_t)sysconf(_SC_PAGESIZE), slack = (uintptr_t)address % page;

	return (struct pages){(char *)address - slack, round_up(slack + bytes, page), page};
}

static bool is_mapped(struct pages pages)
{
	return msync(pages.start, pages.bytes, MS_ASYNC) == 0;
}

/* Only its ends are tried, since touching every page would be most of a small job's work. */
static bool can_pin(struct pages pages, bool writable)
{
	int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;

	return is_mapped(pages) && madvise(pages.start, pages.page, advice) == 0 &&
	       madvise(pages.start + pages.bytes - pages.page, pages.page, advice) == 0;
}

bool lock_memory(struct object *object, uint64_t bytes)
{
	struct rlimit limit;

	object->locked_bytes = pages_under(NULL, bytes).bytes;

	uint64_t total = atomic_fetch_add(&object->host->locked_bytes, object->locked_bytes) +
			 object->locked_bytes;

	CHECK_OK(getrlimit(RLIMIT_MEMLOCK, &limit));
	if (!fabric->profile.limits_memlock || total <= limit.rlim_cur)
		return true;
	fabric->counters.memlock_refusals++;
	errno = limit.rlim_cur ? ENOMEM : EPERM;
	return false;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	if (!fabric->profile.old_kernel)
		return IBV_FORK_UNNEEDED;
	return this_host()->fork_safe ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void)
{
	if (!this_host()->fork_safe && this_host()->has_registered)
		return EINVAL;
	this_host()->fork_safe = true;
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	if (device_refuses(context, FAULT_ALLOC_PD))
		return NULL;

	struct pd *pd = object_new(this_host(), PD, sizeof(*pd));

	pd->verbs.context = context;
	context_of(context)->object.users++;
	return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	object_check_unused(&pd_of(pd)->object, __func__);
	context_of(pd->context)->object.users--;
	object_end(&pd_of(pd)->object);
	return release_status();
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	struct pages pages = pages_under(addr, length);

	object_check(&pd_of(pd)->object, __func__);
	REQUIRE(length, "a region of 0 bytes");
	REQUIRE(access & IBV_ACCESS_LOCAL_WRITE || !(access & IBV_ACCESS_REMOTE_WRITE),
		"REMOTE_WRITE without LOCAL_WRITE");
	REQUIRE(ibv_is_fork_initialized() != IBV_FORK_DISABLED,
		"memory is registered before ibv_fork_init, on a kernel that needs it");
	if (access & ~KNOWN_ACCESS)
		UNMODELLED("access beyond reading and writing");
	if (device_refuses(pd->context, FAULT_REG_MR))
		return NULL;
	if (!can_pin(pages, access & IBV_ACCESS_LOCAL_WRITE)) {
		errno = EFAULT;
		return NULL;
	}

	struct mr *mr = object_new(this_host(), MR, sizeof(*mr));
	uint32_t key = (uint32_t)((char *)mr - (char *)fabric);

	if (!lock_memory(&mr->object, pages.bytes)) {
		object_end(&mr->object);
		return NULL;
	}
	mr->verbs = (struct ibv_mr){pd->context, pd, addr, length, .lkey = key, .rkey = key + 1};
	mr->access = (unsigned)access;
	mr->object.host->has_registered = true;
	fabric->counters.relaxed_regions += (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
	pd_of(pd)->object.users++;
	return &mr->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned int access)
{
	if (iova != (uintptr_t)addr)
		UNMODELLED("regions at another address");
	return ibv_reg_mr(pd, addr, length, (int)access);
}

static bool will_use(const struct qp *qp, const struct mr *mr)
{
	if (qp->state != IBV_QPS_RTS)
		return false;
	for (uint64_t number = qp->sends_completed; number < qp->sends_posted; number++) {
		const struct send *send = send_at(qp, number);

		if (send->local.length && !send->inline_copy && send->local.lkey == mr->verbs.lkey)
			return true;
		/* If it is sent again, the peer only acknowledges the duplicate. */
		if (send->finished && send->opcode != IBV_WR_RDMA_READ)
			continue;
		if (send->local.length && send->rkey == mr->verbs.rkey && can_receive(qp->peer) &&
		    path_carries(qp, send->local.length))
			return true;
	}
	return false;
}

static intptr_t end_region(void *subject)
{
	struct mr *mr = subject;

	list_for_each(struct qp, qp, &fabric->queue_pairs, node)
		REQUIRE(!will_use(qp, mr), "a region is deregistered under a request in flight");
	object_end(&mr->object);
	return 0;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct mr *own = container_of(mr, struct mr, verbs);

	object_check(&own->object, __func__);
	REQUIRE(is_mapped(pages_under(mr->addr, mr->length)),
		"memory was unmapped while it was registered");
	on_card(end_region, own);
	pd_of(mr->pd)->object.users--;
	return release_status();
}

static const struct mr *find_region(uint32_t key)
{
	const struct mr *mr = (const struct mr *)((char *)fabric + key - key % CACHE_LINE);

	if (key < sizeof(*fabric) || key >= fabric->used_bytes || mr->object.kind != MR)
		return NULL;
	return mr->object.alive ? mr : NULL;
}

bool key_is_alive(uint32_t key)
{
	return find_region(key);
}

bool key_is_relaxed(uint32_t key)
{
	const struct mr *mr = find_region(key);

	return mr && mr->access & IBV_ACCESS_RELAXED_ORDERING;
}

void check_mr(const struct qp *qp, uint32_t key, bool remote, uint64_t address, uint64_t bytes,
	      unsigned access)
{
	const struct mr *mr = find_region(key);
	const char *name = remote ? "rkey" : "lkey";

	REQUIRE(mr && key == (remote ? mr->verbs.rkey : mr->verbs.lkey),
		"%#x is no live region's %s", key, name);
	REQUIRE(mr->verbs.pd == qp->verbs.pd, "an %s is of another protection domain", name);
	REQUIRE(range_fits(address - (uintptr_t)mr->verbs.addr, bytes, mr->verbs.length),
		"%" PRIu64 " bytes at %#" PRIx64 " are outside their %s's region", bytes, address,
		name);
	REQUIRE((mr->access & access) == access, "a region lacks the access %s",
		access == IBV_ACCESS_LOCAL_WRITE    ? "LOCAL_WRITE"
		: access == IBV_ACCESS_REMOTE_WRITE ? "REMOTE_WRITE"
						    : "REMOTE_READ");
}
