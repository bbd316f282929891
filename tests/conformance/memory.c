/* Allocated, registered and plain memory, and who owns a buffer when. */
#include <sys/mman.h>

#include "support.h"

static void exchange_between_kinds(struct process *self)
{
	static const size_t sizes[] = {1000, 300 * KiB};
	const unsigned pairs = MEMORY_KINDS * MEMORY_KINDS;

	for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
		bool async = i % 2;
		struct model model = model_open(
			self->node, KVL_KEY(.name = formatted("%zu of %d", i, async * self->rank),
					    .count = sizes[i / 2] / sizeof(float),
					    .mode = async ? KVL_MODE_ASYNC : KVL_MODE_SYNC));

		for (unsigned turn = 0; turn < pairs; turn++) {
			unsigned pair = (turn + 4 * (unsigned)self->rank) % pairs;

			model_exchange(&model, EXCHANGE(.seed = turn, .src = pair % MEMORY_KINDS,
							.dst = pair / MEMORY_KINDS));
		}
		for (unsigned turn = 0; turn < MEMORY_KINDS; turn++) {
			enum memory memory = (turn + (unsigned)self->rank) % MEMORY_KINDS;

			model_exchange(&model,
				       EXCHANGE(.seed = turn, .src = memory, .in_place = true));
			model_pull(&model, memory);
		}
		model_close(&model);
	}
}

TEST(kinds_of_memory_mix_between_workers_and_within_an_op)
{
	run_job(JOB(.workers = 3, .servers = 1, .body = exchange_between_kinds));
}

TEST(kinds_of_memory_mix_in_a_joint_job)
{
	run_job(JOB(.workers = 2, .body = exchange_between_kinds));
}

/* More than one pass reads or writes, with only some in their bounce buffers. */
TEST_ON(ON_SHM, kinds_of_memory_mix_between_twelve_workers)
{
	run_job(JOB(.workers = 12, .servers = 1, .options = "lanes=1",
		    .body = exchange_between_kinds));
}

static void *map_pages(void *address, size_t bytes)
{
	void *pages = mmap(address, bytes, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);

	CHECK(pages != MAP_FAILED);
	return pages;
}

static void push_read_only(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("constants", STRIPED_BYTES));
	int32_t *constants = map_pages(NULL, STRIPED_BYTES);
	int32_t *sum = alloc_ints(self->node, STRIPED_BYTES, 0);

	fill_ints(constants, STRIPED_BYTES, 20 + self->rank);
	CHECK_OK(mprotect(constants, STRIPED_BYTES, PROT_READ));
	if (self->rank == 0)
		CHECK_OK(kvl_register(self->node, constants, STRIPED_BYTES, 0));
	CHECK_OK(kvl_pushpull(key, constants, sum, STRIPED_BYTES, NULL));
	CHECK_INTS(sum, STRIPED_BYTES, 41);
}

TEST(read_only_memory_can_be_registered_and_pushed)
{
	struct job *job = run_job(JOB(.workers = 2, .servers = 1, .body = push_read_only));

	/* It would have warned, had the memory gone the slow way. */
	CHECK(!strstr(process_log(job_process(job, KVL_ROLE_WORKER, 0)), "copied by the CPUs"));
}

static void remap_between_pushes(struct process *self)
{
	const size_t bytes = 256 * KiB;
	kvl_key *key = declare(self->node, INT_KEY("remapped", bytes, .update = KVL_UPDATE_ADD));
	int32_t *pages = map_pages(NULL, bytes);
	int32_t total = 0;

	for (int32_t turn = 1; turn <= 20; turn++) {
		bool registers = turn % 4 < 2;

		/*
		 * Mapping over the old pages unmaps them, and lets nothing else take the address.
		 */
		map_pages(pages, bytes);
		fill_ints(pages, bytes, turn);
		if (registers)
			CHECK_OK(kvl_register(self->node, pages, bytes, 0));
		CHECK_OK(kvl_pushpull(key, pages, pages, bytes, NULL));
		total += turn;
		CHECK_INTS(pages, bytes, total);
		if (registers)
			CHECK_OK(kvl_unregister(self->node, pages));
	}
}

TEST(new_pages_at_an_old_address_bring_new_data)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = remap_between_pushes));
}

static void reallocate_between_pushes(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("reallocated", BULK_BYTES));
	int32_t *sum = alloc_ints(self->node, BULK_BYTES, 0);

	for (int32_t turn = 1; turn <= 20; turn++) {
		void *region; /* too large to share one */

		CHECK_OK(kvl_alloc(self->node, 3 * MiB, &region));
		fill_ints(region, BULK_BYTES, turn);
		CHECK_OK(kvl_pushpull(key, region, sum, BULK_BYTES, NULL));
		CHECK_INTS(sum, BULK_BYTES, turn);
		CHECK_OK(kvl_free(self->node, region));
	}
}

TEST(a_freed_region_gives_way_to_the_next)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = reallocate_between_pushes));
}

static void allocate_many(struct process *self)
{
	int32_t *arrays[100];
	size_t sizes[ARRAY_SIZE(arrays)];
	uint64_t state = 1;

	for (size_t turn = 0; turn < 3 * ARRAY_SIZE(arrays); turn++) {
		bool replaces = turn >= ARRAY_SIZE(arrays);
		size_t i = replaces ? next_random(&state) % ARRAY_SIZE(arrays) : turn;

		if (replaces)
			CHECK_OK(kvl_free(self->node, arrays[i]));
		sizes[i] = 1 + next_random(&state) % (100 * KiB);
		arrays[i] = alloc_ints(self->node, sizes[i], (int32_t)i);
		CHECK_EQ((uintptr_t)arrays[i] % 64, 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(arrays); i++)
		CHECK_INTS(arrays[i], sizes[i], (int32_t)i);
}

TEST(allocations_are_aligned_and_apart)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = allocate_many));
}

static void release_too_early(struct process *self)
{
	static int32_t registered[BULK_BYTES / sizeof(int32_t)];
	kvl_key *key = declare(self->node, INT_KEY("busy", BULK_BYTES));
	int32_t *allocated = alloc_ints(self->node, 2 * BULK_BYTES, 1);
	int32_t *second_half = allocated + ARRAY_SIZE(registered);
	kvl_request request;

	CHECK_OK(kvl_register(self->node, registered, BULK_BYTES, 0));
	if (self->rank == 1)
		job_await(self->job, "refused", 1);
	CHECK_OK(kvl_pushpull(key, second_half, registered, BULK_BYTES, &request));
	if (self->rank == 0) {
		CHECK_FAILS(kvl_free(self->node, allocated), -EBUSY, "pending");
		CHECK_FAILS(kvl_unregister(self->node, registered), -EBUSY, "pending");
		CHECK_FAILS(kvl_undeclare(key), -EBUSY, "\"busy\"");
		job_post(self->job, "refused");
	}
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_INTS(registered, BULK_BYTES, 2);
	CHECK_OK(kvl_free(self->node, allocated));
	CHECK_OK(kvl_unregister(self->node, registered));
	CHECK_OK(kvl_undeclare(key));
}

TEST(a_pending_request_keeps_its_buffers_and_its_key)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = release_too_early));
}

static void use_odd_addresses(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("unaligned", BULK_BYTES));
	int32_t *aligned = alloc_ints(self->node, BULK_BYTES, 0);

	for (enum memory memory = 0; memory < MEMORY_KINDS; memory++) {
		struct buffer buffer = buffer_open(self->node, memory, BULK_BYTES + 3);
		char *odd = (char *)buffer.data + 3;

		fill_ints(aligned, BULK_BYTES, 1000 + (int32_t)memory);
		memcpy(odd, aligned, BULK_BYTES);
		CHECK_OK(kvl_pushpull(key, odd, odd, BULK_BYTES, NULL));
		memcpy(aligned, odd, BULK_BYTES);
		CHECK_INTS(aligned, BULK_BYTES, 2 * (1000 + (int32_t)memory));
		buffer_close(&buffer);
	}
}

TEST(buffers_need_no_alignment)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = use_odd_addresses));
}

static void overrun_a_registration(struct process *self)
{
	static int32_t array[2 * BULK_BYTES / sizeof(int32_t)];
	kvl_key *key = declare(self->node, INT_KEY("straddling", sizeof(array)));

	fill_ints(array, sizeof(array), 3);
	CHECK_OK(kvl_register(self->node, (char *)array + self->rank * BULK_BYTES, BULK_BYTES, 0));
	CHECK_OK(kvl_pushpull(key, array, array, sizeof(array), NULL));
	CHECK_INTS(array, sizeof(array), 6);
}

TEST(a_buffer_may_be_registered_only_in_part)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = overrun_a_registration));
}
