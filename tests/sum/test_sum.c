/*
 * With no argument, tests dispatch. With an instruction set's name, runs the checks on it: all, or
 * those that a further argument matches.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/dtype.h"
#include "checks.h"

#include <cmocka.h>

/* The compiler's own detection, as a second opinion. */
static bool cpu_has(enum isa isa)
{
#if defined(__x86_64__)
	if (isa == ISA_AVX2)
		return __builtin_cpu_supports("avx2");
	if (isa == ISA_AVX512)
		return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
#elif defined(__aarch64__)
	if (isa == ISA_NEON)
		return true;
#endif
	return isa == ISA_PORTABLE;
}

static void select_gives_what_the_cpu_has(void **state)
{
	static const char *const lacking[ISA_COUNT] = {[ISA_AVX2] = "lacks AVX2",
						       [ISA_AVX512] = "lacks AVX-512",
						       [ISA_NEON] = "lacks NEON"};
	const struct sum_kernels *kernels;
	enum isa best = ISA_PORTABLE;

	(void)state;
	for (enum isa isa = ISA_PORTABLE; isa < ISA_COUNT; isa++) {
		if (cpu_has(isa)) {
			assert_int_equal(kvi_sum_select(isa, &kernels), 0);
			assert_int_equal(kvi_sum_isa(kernels), isa);
			best = isa;
		} else {
			assert_int_equal(kvi_sum_select(isa, &kernels), -ENOTSUP);
			assert_non_null(strstr(kvl_error(), lacking[isa]));
		}
	}
	assert_int_equal(kvi_sum_select(ISA_AUTO, &kernels), 0);
	assert_int_equal(kvi_sum_isa(kernels), best);
}

static void carries_are_within_their_bound(void **state)
{
	(void)state;
	for (uint32_t dtype = KVL_F32; dtype_valid(dtype); dtype++) {
		size_t size = dtype_size(dtype);

		assert_in_range(kvi_sum_carry_size(dtype, false), size, SUM_CARRY_FACTOR * size);
		assert_in_range(kvi_sum_carry_size(dtype, true), size, SUM_CARRY_FACTOR * size);
	}
}

struct variant_check {
	const struct sum_kernels *kernels;
	const struct check *check;
};

static void run_variant_check(void **state)
{
	const struct variant_check *test = *state;

	if (test->check->run(test->kernels))
		fail_msg("%s", kvl_error());
}

static int test_variant(enum isa isa)
{
	const struct sum_kernels *kernels;
	struct variant_check states[CHECK_COUNT];
	struct CMUnitTest tests[CHECK_COUNT];

	if (kvi_sum_select(isa, &kernels)) {
		/* Not cmocka's skip(), which gives no reason and prints "not ok". */
		printf("1..0 # SKIP %s\n", kvl_error());
		return 0;
	}
	for (size_t i = 0; i < CHECK_COUNT; i++) {
		states[i] = (struct variant_check){kernels, &checks[i]};
		tests[i] = (struct CMUnitTest){.name = checks[i].name,
					       .test_func = run_variant_check,
					       .initial_state = &states[i]};
	}
	return cmocka_run_group_tests_name(kvi_isa_name(isa), tests, NULL, NULL);
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(select_gives_what_the_cpu_has),
		cmocka_unit_test(carries_are_within_their_bound),
	};

	if (argc == 1)
		return cmocka_run_group_tests_name("dispatch", tests, NULL, NULL);
	if (argc > 2)
		cmocka_set_test_filter(argv[2]);
	for (enum isa isa = ISA_PORTABLE; isa < ISA_COUNT; isa++) {
		if (strcmp(argv[1], kvi_isa_name(isa)) == 0)
			return test_variant(isa);
	}
	printf("Bail out! No instruction set is called %s.\n", argv[1]);
	return 1;
}
