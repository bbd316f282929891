/*
 * Linked into a copy of kvlane-bench with --wrap=ibv_alloc_pd, this counts the bytes of the READs
 * and the plain WRITEs that a process posts, and prints them as it ends.
 */
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>

struct ibv_pd *__real_ibv_alloc_pd(struct ibv_context *context);
struct ibv_pd *__wrap_ibv_alloc_pd(struct ibv_context *context);

typedef int post_send_fn(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad);

static post_send_fn *_Atomic providers_post;
static atomic_ullong read_bytes, written_bytes;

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
struct ibv_pd *__wrap_ibv_alloc_pd(struct ibv_context *context)
{
	if (context->ops.post_send != count_and_post) {
		providers_post = context->ops.post_send;
		context->ops.post_send = count_and_post;
	}
	return __real_ibv_alloc_pd(context);
}

__attribute__((destructor)) static void print_counts(void)
{
	if (providers_post)
		fprintf(stderr, "READ %llu MiB, WRITE %llu MiB\n", read_bytes >> 20,
			written_bytes >> 20);
}
