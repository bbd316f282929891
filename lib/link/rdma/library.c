#include "link/rdma/library.h"

#include <dlfcn.h>

#include "base/error.h"

struct rdma_core kvi_rdma_core;

/* A library that lacks a function is left open too, since `kvi_rdma_core` may point into it. */
#define LOOK_UP(name, version)                                                                     \
	atomic_store(&kvi_rdma_core.call_##name,                                                   \
		     (__typeof__(name) *)look_up(library, #name, version, &lacked));

static void *look_up(void *library, const char *name, const char *version, const char **lacked)
{
	void *function = dlvsym(library, name, version);

	if (!function)
		*lacked = name;
	return function;
}

static int check_complete(const char *library, const char *lacked)
{
	if (!lacked)
		return 0;
	return kvi_fail(-ENODEV, "%s lacks %s; install rdma-core 35 or later", library, lacked);
}

int kvi_rdma_load_verbs(void)
{
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);
	const char *lacked = NULL;

	if (!library)
		return kvi_fail(
			-ENODEV,
			"libibverbs can't be loaded (%s); install rdma-core (Debian: "
			"ibverbs-providers and librdmacm1; Red Hat: libibverbs and librdmacm)",
			dlerror());
	VERBS_FUNCTIONS(LOOK_UP)
	return check_complete("libibverbs", lacked);
}

int kvi_rdma_load_cm(void)
{
	void *library = dlopen("librdmacm.so.1", RTLD_NOW);
	const char *lacked = NULL;

	if (!library)
		return kvi_fail(
			-ENODEV,
			"librdmacm can't be loaded (%s); install it (Debian: librdmacm1; Red "
			"Hat: librdmacm)",
			dlerror());
	CM_FUNCTIONS(LOOK_UP)
	return check_complete("librdmacm", lacked);
}
