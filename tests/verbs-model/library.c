/* Where the library would load rdma-core, --wrap gives it the model. */
#include "link/rdma/library.h"

int __wrap_kvi_rdma_load_verbs(void);
int __wrap_kvi_rdma_load_cm(void);

#define USE_MODEL(name, version) atomic_store(&kvi_rdma_core.call_##name, name);

int __wrap_kvi_rdma_load_verbs(void)
{
	VERBS_FUNCTIONS(USE_MODEL)
	return 0;
}

int __wrap_kvi_rdma_load_cm(void)
{
	CM_FUNCTIONS(USE_MODEL)
	return 0;
}
