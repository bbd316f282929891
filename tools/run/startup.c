#include "startup.h"

#include "environment.h"
#include "support/settings.h"

static const char *chosen_interface(void)
{
	const char *interface = variable_value("KVLANE_INTERFACE");

	if (!interface)
		interface = getenv("DMLC_INTERFACE");
	return interface ? interface : "";
}

void startup_reserve(const struct job *job)
{
	const struct host_port *given = &job->plan->scheduler;
	struct site *schedulers = job->processes[0].site;
	struct words strings = {0};

	words_add_all(&strings, given->host, chosen_interface());
	for (int i = 0; i < job->site_count; i++)
		if (&job->sites[i] != schedulers)
			words_add(&strings, "%s", site_address(&job->sites[i]));
	conduit_send_strings(&schedulers->conduit,
			     PACKET(ORDER_RESERVE, ENDPOINT_SCHEDULER, given->port), &strings);
}

/* Worker 0 runs it, on the network by which it reaches the scheduler. */
static void reserve_for_torch_store(const struct job *job)
{
	const char *scheduler = job->endpoints[ENDPOINT_SCHEDULER].host;
	struct site *site = job_workers(job)->site;
	struct words strings = {0};

	words_add_all(&strings, site == job->processes[0].site ? scheduler : "", chosen_interface(),
		      scheduler);
	conduit_send_strings(&site->conduit, PACKET(ORDER_RESERVE, ENDPOINT_TORCH_STORE), &strings);
}

void startup_take_reservation(struct job *job, const struct packet *news)
{
	struct endpoint *endpoint = &job->endpoints[news->process];

	snprintf(endpoint->host, HOST_MAX, "%.*s", (int)news->length, news->data);
	snprintf(endpoint->port, sizeof(endpoint->port), "%d", news->value);
	if (news->process == ENDPOINT_SCHEDULER)
		reserve_for_torch_store(job);
}

void startup_spawn(struct job *job, struct input *input)
{
	bool interactive = isatty(STDOUT_FILENO);

	job_number_workers(job);
	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];
		struct site *site = process->site;
		struct words strings = {0};
		int flags = process == job->reader ? input_open(input, job) : 0;

		if (interactive && !process->built_in)
			flags |= SPAWN_LINES;
		if (process->role != KVL_ROLE_WORKER)
			flags |= SPAWN_SHIELDED;
		if (process->built_in && process->role == KVL_ROLE_SCHEDULER)
			flags |= SPAWN_READY_FD;
		add_forwarded_variables(&strings, job->plan, !site_is_local(site));
		add_process_variables(&strings, job, process);
		words_add_all(&strings, "");
		add_process_command(&strings, job, process, site->facts.items[SITE_EXECUTABLE]);
		conduit_send_strings(&site->conduit, PACKET(ORDER_SPAWN, i, flags), &strings);
	}
}
