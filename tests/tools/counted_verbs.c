/*
 * Linked into a copy of a program with --wrap=kvi_rdma_load_verbs, this counts the bytes of the
 * READs and the plain WRITEs that a process posts, and prints them as it ends.
 */
#include <pthread.h>
#include <stdio.h>

#include "link/rdma/library.h"

int __real_kvi_rdma_load_verbs(void);
int __wrap_kvi_rdma_load_verbs(void);

typedef int post_send_fn(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad);

static post_send_fn *_Atomic providers_post;
static __typeof__(ibv_alloc_pd) *_Atomic librarys_alloc_pd;
static atomic_ullong read_bytes, written_bytes;
static int load_status;

static int count_and_post(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	for (const struct ibv_send_wr *request = first; request; request = request->next) {
		for (int i = 0; i < request->num_sge; i++) {
			if (request->opcode == IBV_WR_RDMA_READ)
				read_bytes += request->sg_list[i].length;
			if (request->opcode == IBV_WR_RDMA_WRITE)
				written_bytes += request->sg_list[i].length;
		}
	}
	return providers_post(qp, first, bad);
}

/* ibv_post_send is inline, and calls through the context. */
static struct ibv_pd *alloc_pd(struct ibv_context *context)
{
	if (context->ops.post_send != count_and_post) {
		providers_post = context->ops.post_send;
		context->ops.post_send = count_and_post;
	}
	return atomic_load(&librarys_alloc_pd)(context);
}

/* Loading again would undo the change, for a moment, under another thread. */
static void load(void)
{
	load_status = __real_kvi_rdma_load_verbs();
	librarys_alloc_pd = atomic_exchange(&kvi_rdma_core.call_ibv_alloc_pd, alloc_pd);
}

int __wrap_kvi_rdma_load_verbs(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load);
	return load_status;
}

__attribute__((destructor)) static void print_counts(void)
{
	if (providers_post)
		fprintf(stderr, "READ %llu MiB, WRITE %llu MiB\n", read_bytes >> 20,
			written_bytes >> 20);
}
