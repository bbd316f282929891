/* Memory barriers for what a device reads. */
#pragma once

#include <stdatomic.h>

/* Orders earlier stores before later ones as a device sees them, streaming stores included. */
static inline void dma_store_barrier(void)
{
#if defined(__aarch64__)
	__asm__ volatile("dmb oshst" ::: "memory");
#elif defined(__x86_64__)
	__asm__ volatile("sfence" ::: "memory");
#else
	atomic_thread_fence(memory_order_seq_cst);
#endif
}
