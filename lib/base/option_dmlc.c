/* The variables of ps-lite that aren't simply another name for an option. */
#include "base/option_sources.h"

int kvi_dmlc_load(struct options *options, const char *const *given)
{
	const char *id = options->role == KVL_ROLE_SERVER ? "DMLC_SERVER_ID" : "DMLC_WORKER_ID";
	int port = options->scheduler.port;
	int status = kvi_variable_switch("DMLC_USE_KUBERNETES", &options->listen_everywhere);

	if (!kvi_setting_of("transport", given).value &&
	    (kvi_variable_is("DMLC_PS_VAN_TYPE", "ibverbs") ||
	     kvi_variable_is("DMLC_ENABLE_RDMA", "1") ||
	     kvi_variable_is("DMLC_ENABLE_RDMA", "ibverbs")))
		options->transport = TRANSPORT_RDMA;
	if (!kvi_setting_of("log", given).value && kvi_variable("PS_VERBOSE") &&
	    !kvi_variable_is("PS_VERBOSE", "0"))
		options->log = kvi_variable_is("PS_VERBOSE", "1") ? LOG_INFO : LOG_DEBUG;

	if (!status &&
	    (!port || strcmp(kvi_setting_of("scheduler", given).source, "DMLC_PS_ROOT_URI") == 0))
		status = kvi_variable_number("DMLC_PS_ROOT_PORT", 1, UINT16_MAX, &port);
	options->scheduler.port = (uint16_t)port;

	if (status || options->rank >= 0 || options->role == KVL_ROLE_SCHEDULER)
		return status;
	return kvi_variable_number(kvi_variable(id) ? id : "DMLC_TASK_ID", 0, INT_MAX,
				   &options->rank_wish);
}

const char *kvi_dmlc_job_variable(void)
{
	static const char *const names[] = {
		"DMLC_ROLE",         "DMLC_NUM_WORKER", "DMLC_NUM_SERVER", "DMLC_PS_ROOT_URI",
		"DMLC_PS_ROOT_PORT", "DMLC_WORKER_ID",  "DMLC_SERVER_ID"};

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (kvi_variable(names[i]))
			return names[i];
	return NULL;
}
