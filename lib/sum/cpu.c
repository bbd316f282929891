/* What depends on the processor: which variants it can run, and its floating-point mode. */
#include "base/error.h"
#include "sum/kernels.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <xmmintrin.h>

/* The registers that the operating system saves, as bits of XCR0. */
enum { STATE_YMM = 0x06, STATE_ZMM = 0xe6 };

static bool has_all(uint32_t bits, uint32_t wanted)
{
	return (bits & wanted) == wanted;
}

/* AVX with F16C, the given features of CPUID leaf 7, and the system's support for the state. */
static bool cpu_supports(uint32_t features, uint32_t state)
{
	unsigned eax, ebx, ecx, edx;

	if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
	    !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_F16C))
		return false;
	if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has_all(ebx, features))
		return false;
	__asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
	return has_all(eax, state);
}

static const struct sum_kernels *native_kernels(enum isa isa)
{
	if (isa == ISA_AVX512 && cpu_supports(bit_AVX2 | bit_AVX512F | bit_AVX512BW, STATE_ZMM))
		return &kvi_sum_avx512;
	if (isa == ISA_AVX2 && cpu_supports(bit_AVX2, STATE_YMM))
		return &kvi_sum_avx2;
	return NULL;
}

void kvi_sum_reset_fp_environment(void)
{
	_mm_setcsr(_MM_MASK_MASK); /* every exception masked, and no other bit */
}

void kvi_sum_run_as_guest(const struct sum_kernels *kernels, const struct sum_pass *pass)
{
	unsigned saved = _mm_getcsr();
	bool is_default = (saved & ~_MM_EXCEPT_MASK) == _MM_MASK_MASK;

	if (!is_default)
		kvi_sum_reset_fp_environment();
	kvi_sum_run(kernels, pass);
	if (!is_default)
		_mm_setcsr(saved);
}

#elif defined(__aarch64__)

static const struct sum_kernels *native_kernels(enum isa isa)
{
	return isa == ISA_NEON ? &kvi_sum_neon : NULL; /* the ABI requires it */
}

void kvi_sum_reset_fp_environment(void)
{
	/* Not fesetenv, which may leave the alternative f16 format on. */
	__asm__ volatile("msr fpcr, xzr" : : : "memory");
}

void kvi_sum_run_as_guest(const struct sum_kernels *kernels, const struct sum_pass *pass)
{
	uint64_t saved;

	__asm__ volatile("mrs %0, fpcr" : "=r"(saved));
	if (saved)
		kvi_sum_reset_fp_environment();
	kvi_sum_run(kernels, pass);
	if (saved)
		__asm__ volatile("msr fpcr, %0" : : "r"(saved) : "memory");
}

#else

#include <fenv.h>

static const struct sum_kernels *native_kernels(enum isa isa)
{
	(void)isa;
	return NULL;
}

void kvi_sum_reset_fp_environment(void)
{
	fesetenv(FE_DFL_ENV);
}

void kvi_sum_run_as_guest(const struct sum_kernels *kernels, const struct sum_pass *pass)
{
	fenv_t saved;

	fegetenv(&saved);
	kvi_sum_reset_fp_environment();
	kvi_sum_run(kernels, pass);
	fesetenv(&saved);
}

#endif

static const struct variant {
	enum isa isa;
	const char *needs;
} variants[] = {
	/* The best first. */
	{ISA_AVX512, "AVX-512 (F and BW)"},
	{ISA_AVX2, "AVX2 with F16C"},
	{ISA_NEON, "NEON"},
};

int kvi_sum_select(enum isa isa, const struct sum_kernels **kernels)
{
	for (size_t i = 0; i < ARRAY_SIZE(variants); i++) {
		if (isa != ISA_AUTO && isa != variants[i].isa)
			continue;
		*kernels = native_kernels(variants[i].isa);
		if (*kernels)
			return 0;
		if (isa != ISA_AUTO)
			return kvi_fail(-ENOTSUP,
					"this CPU lacks %s, or the system has it disabled",
					variants[i].needs);
	}
	*kernels = &kvi_sum_portable;
	return 0;
}

enum isa kvi_sum_isa(const struct sum_kernels *kernels)
{
	return kernels->isa;
}
