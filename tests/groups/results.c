/* Every collective gives the right bits, for every type, size and number of members. */
#include <fenv.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "groups.h"

static void show_the_basics(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);
	float numbers[] = {1, (float)self->rank};

	CHECK_EQ(kvl_group_rank(group), self->rank);
	CHECK_EQ(kvl_group_size(group), 3);
	CHECK_OK(kvl_allreduce(group, numbers, numbers, 2, KVL_F32, KVL_REDUCE_SUM, NULL));
	CHECK(numbers[0] == 3 && numbers[1] == 3);
	/* Workers 1 and 2 run no server, which might be reached in another way. */
	if (self->rank)
		CHECK_CONTAINS(kvl_group_transport(group, 3 - self->rank), test_transport());
	CHECK_OK(kvl_group_barrier(group, NULL));
	CHECK_OK(kvl_group_close(group));
}

TEST(members_are_linked_by_the_jobs_transport)
{
	run_job(JOB(.workers = 3, .body = show_the_basics));
	if (test_is_on(ON_HOST))
		run_job(JOB(.workers = 3, .servers = 1, .body = show_the_basics));
}

static void try_every_reduction(struct process *self)
{
	const size_t sizes[] = {296, scaled(70008, 20008)};
	kvl_group *group = open_group(self, "all", NULL);
	struct call call = {0};

	for (call.dtype = KVL_F32; call.dtype <= KVL_U8; call.dtype++) {
		uint32_t last = dtype_is_float(call.dtype) ? KVL_REDUCE_PRODUCT : KVL_REDUCE_XOR;

		for (call.reduce = KVL_REDUCE_SUM; call.reduce <= last; call.reduce++) {
			for (unsigned variant = 0; variant < 4; variant++) {
				call.kind = variant & 1 ? KVL_OP_REDUCE_SCATTER : KVL_OP_ALLREDUCE;
				call.count = sizes[variant / 2] / dtype_size(call.dtype);
				call.in_place = scramble(++call.seed + self->rank) % 2;
				exercise(group, &call);
			}
		}
		exercise_each_kind(group, CALL(.dtype = call.dtype, .count = 1001));
	}
}

TEST(every_type_and_reduction)
{
	run_job(JOB(.workers = 3, .body = try_every_reduction));
}

TEST_ON(ON_SHM, every_type_and_reduction_alone_and_in_a_pair)
{
	run_job(JOB(.workers = 1, .body = try_every_reduction));
	run_job(JOB(.workers = 2, .body = try_every_reduction));
}

/* Around each power of two, since that is where a limit or a chunk is likely to end. */
static void sweep_sizes(struct process *self)
{
	const size_t *largest = self->argument;
	kvl_group *group = open_group(self, "all", NULL);
	uint64_t seed = 0;

	for (size_t power = 1; power * sizeof(float) <= *largest; power *= 2) {
		for (size_t count = power - 1; count <= power + 1; count++) {
			uint64_t own = scramble(++seed * MAX_MEMBERS + self->rank);

			exercise_each_kind(group,
					   CALL(.count = count, .seed = seed, .in_place = own % 2,
						.root = (int)(seed % kvl_group_size(group)),
						.misalignment = own / 2 % 8,
						.allocator = own / 16 % 4 ? NULL : self->node));
		}
	}
}

static void run_sweep(int members, size_t largest, const char *options)
{
	run_job(JOB(.workers = members, .options = options, .body = sweep_sizes,
		    .argument = &largest));
}

TEST_ON(ON_HOST, every_size_with_one_member)
{
	run_sweep(1, 64 * KIB, NULL);
}

TEST(every_size_with_two_members)
{
	run_sweep(2, scaled(2 * MIB, 256 * KIB), NULL);
}

TEST_ON(ON_HOST, every_size_with_three_and_five_members)
{
	run_sweep(3, 512 * KIB, NULL);
	run_sweep(5, 256 * KIB, NULL);
}

TEST(every_size_through_the_smallest_rings)
{
	run_sweep(3, scaled(128 * KIB, 16 * KIB), "ring_bytes=4K");
}

TEST_ON(ON_HOST, members_may_have_rings_of_different_sizes)
{
	static const char *const options[] = {"ring_bytes=4M", "ring_bytes=4K", "ring_bytes=64K"};
	const size_t largest = 128 * KIB;
	struct job *job = job_create(JOB(.workers = 3, .body = sweep_sizes, .argument = &largest));

	for (int rank = 0; rank < 3; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = options[rank]));
	job_finish(job);
}

static void reduce_in_a_crowd(struct process *self)
{
	static const struct call calls[] = {
		{.dtype = KVL_F32, .reduce = KVL_REDUCE_SUM},
		{.dtype = KVL_BF16, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_F16, .reduce = KVL_REDUCE_PRODUCT},
		{.dtype = KVL_I8, .reduce = KVL_REDUCE_MEAN},
		{.dtype = KVL_I64, .reduce = KVL_REDUCE_MIN},
	};
	static const size_t counts[] = {1, 16, 18, 3001};
	kvl_group *group = open_group(self, "all", NULL);

	for (size_t i = 0; i < ARRAY_SIZE(calls) * ARRAY_SIZE(counts); i++) {
		struct call call = calls[i / ARRAY_SIZE(counts)];

		call.count = counts[i % ARRAY_SIZE(counts)];
		call.in_place = self->rank % 2;
		call.root = (int)i % kvl_group_size(group);
		exercise_each_kind(group, &call);
	}
	exercise(group, CALL(.count = 4 * MANY, .in_place = true));
}

/* A pass takes 8 inputs and gives 9 outputs, so 17 need a first, a middle and a last. */
TEST_ON(ON_HOST, more_members_than_one_pass_takes)
{
	run_job(JOB(.workers = 17, .body = reduce_in_a_crowd));
	run_job(JOB(.workers = 10, .options = "ring_bytes=4K", .body = reduce_in_a_crowd));
}

static void compare_with_keys(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);

	for (uint32_t dtype = KVL_F32; dtype <= KVL_U8; dtype++)
		for (unsigned variant = 0; variant < 4; variant++)
			exercise_beside_key(
				self, group,
				CALL(.dtype = dtype, .count = variant & 1 ? 20011 : 37,
				     .reduce = variant & 2 ? KVL_REDUCE_MEAN : KVL_REDUCE_SUM));
}

TEST_ON(ON_HOST, sums_and_means_have_the_bits_of_a_sync_key)
{
	run_job(JOB(.workers = 5, .servers = 1, .body = compare_with_keys));
}

/* Rounding upwards, and where we know how, flushing denormals to zero. */
static void enter_odd_mode(void)
{
	CHECK_OK(fesetround(FE_UPWARD));
#ifdef __x86_64__
	_mm_setcsr(_mm_getcsr() | 0x8040);
#endif
}

static void check_odd_mode(void)
{
	CHECK_EQ(fegetround(), FE_UPWARD);
#ifdef __x86_64__
	CHECK_EQ(_mm_getcsr() & 0xe040, 0xc040);
#endif
}

/* The library's threads inherit the mode too. */
static void open_in_odd_mode(struct process *self)
{
	(void)self;
	enter_odd_mode();
}

static void reduce_in_odd_mode(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);

	for (unsigned variant = 0; variant < 16; variant++) {
		struct exercise one;
		kvl_request request;

		CHECK_OK(fesetenv(FE_DFL_ENV));
		exercise_open(&one, group,
			      CALL(.count = variant & 1 ? MANY : 37, .denormal = variant & 2,
				   .reduce = variant & 4 ? KVL_REDUCE_MEAN : KVL_REDUCE_SUM));
		enter_odd_mode();
		CHECK_OK(exercise_start(&one, variant & 8 ? &request : NULL));
		if (variant & 8) {
			usleep(5000);
			CHECK_OK(kvl_wait(self->node, request, -1));
		}
		check_odd_mode();
		CHECK_OK(fesetenv(FE_DFL_ENV));
		exercise_check(&one);
		exercise_close(&one);
	}
}

TEST_ON(ON_HOST, the_callers_floating_point_mode_changes_no_sum_and_is_kept)
{
	struct job *job = job_create(JOB(.workers = 3, .body = reduce_in_odd_mode));

	for (int rank = 0; rank < 3; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = open_in_odd_mode));
	job_finish(job);
}

static void gather_and_scatter(struct process *self)
{
	kvl_group *group = open_group(self, "all", NULL);
	struct kvl_part sends[3] = {0};
	struct kvl_room receives[3] = {0};
	int own = 10 + self->rank, all[3] = {0};

	sends[1] = (struct kvl_part){&own, sizeof(own)};
	for (int member = 0; self->rank == 1 && member < 3; member++)
		receives[member] = (struct kvl_room){&all[member], sizeof(int)};
	CHECK_OK(kvl_alltoall(group, sends, receives, NULL));
	for (int member = 0; member < 3; member++) {
		CHECK_EQ(all[member], self->rank == 1 ? 10 + member : 0);
		/* The sends overlap. */
		sends[member] = (struct kvl_part){&all[2], self->rank == 1 ? sizeof(int) : 0};
		receives[member] = (struct kvl_room){&own, member == 1 ? sizeof(own) : 0};
	}

	kvl_request request;

	CHECK_OK(kvl_alltoall(group, sends, receives, &request));
	memset(sends, 0xff, sizeof(sends)); /* the arrays were copied */
	memset(receives, 0xff, sizeof(receives));
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_EQ(own, 12);
}

TEST_ON(ON_HOST, an_all_to_all_with_empty_parts_is_a_gather_or_a_scatter)
{
	run_job(JOB(.workers = 3, .body = gather_and_scatter));
}
