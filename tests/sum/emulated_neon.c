/* The checks as an AArch64 program with no framework, for qemu-user. It prints TAP. */
#include <stdio.h>

#include "checks.h"

/* Portable first: it is the oracle for NEON, and is other machine code here. */
int main(void)
{
	const struct sum_kernels *variants[2];
	unsigned number = 0, failures = 0;

	if (kvi_sum_select(ISA_PORTABLE, &variants[0]) || kvi_sum_select(ISA_AUTO, &variants[1]) ||
	    kvi_sum_isa(variants[1]) != ISA_NEON) {
		puts("Bail out! The NEON kernels were not chosen.");
		return 1;
	}
	printf("1..%zu\n", ARRAY_SIZE(variants) * CHECK_COUNT);
	for (size_t v = 0; v < ARRAY_SIZE(variants); v++) {
		for (size_t i = 0; i < CHECK_COUNT; i++) {
			int status = checks[i].run(variants[v]);

			printf("%s %u - %s: %s\n", status ? "not ok" : "ok", ++number,
			       v ? "neon" : "portable", checks[i].name);
			if (status) {
				printf("# %s\n", kvl_error());
				failures++;
			}
		}
	}
	return failures != 0;
}
