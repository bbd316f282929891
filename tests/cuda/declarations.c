/* Compiles only if our declarations of the driver's API are the toolkit's. */
#include "driver/stand_in.h"

#include <cuda.h>

#define SPELLING(name) #name
#define EXPANSION(name) SPELLING(name)

/* The toolkit's macros turn a call's bare name into that of its current ABI. */
#define CHECK_CALL(name, suffix, parameters)                                                       \
	_Static_assert(sizeof(EXPANSION(name)) == sizeof(#name #suffix), "the suffix of " #name);  \
	_Static_assert(                                                                            \
		__builtin_types_compatible_p(__typeof__(name##suffix), cu_result parameters),      \
		"the type of " #name);
#define CHECK_CONSTANT(ours, theirs, value) _Static_assert((theirs) == (value), #theirs);

CUDA_CALLS(CHECK_CALL)
TEST_CUDA_CALLS(CHECK_CALL)
CUDA_CONSTANTS(CHECK_CONSTANT)
TEST_CUDA_CONSTANTS(CHECK_CONSTANT)

int main(void)
{
	return CU_THREAD_STREAM != CU_STREAM_PER_THREAD;
}
