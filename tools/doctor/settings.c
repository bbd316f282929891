#include "settings.h"

void forget_job(void)
{
	static const char *const names[] = {
		"KVLANE_RENDEZVOUS",   "KVLANE_ADVERTISE", "KVLANE_TRACE",        "KVLANE_JOB_NAME",
		"KVLANE_TASK_INDEX",   "KVLANE_PS_HOSTS",  "KVLANE_WORKER_HOSTS", "DMLC_NODE_HOST",
		"DMLC_USE_KUBERNETES", "TF_CONFIG",
	};

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		unsetenv(names[i]);
}

int load_settings(struct options *options)
{
	static const char *const any_job[] = {
		"role=worker", "rank=0", "scheduler=127.0.0.1:1", "workers=1", "servers=1",
		"log=off",     NULL,
	};

	forget_job();
	return kvi_options_load(options, any_job);
}
