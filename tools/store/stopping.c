#include "stopping.h"

#include "standing.h"
#include "support/process.h"

static struct {
	sigset_t signals;
	pthread_mutex_t lock;
	bool has_served;
	kvl_node *node;
} watch = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void *watch_signals(void *unused)
{
	for (int signal_number; !sigwait(&watch.signals, &signal_number);) {
		pthread_mutex_lock(&watch.lock);
		if (!watch.has_served)
			die_of(signal_number);
		if (watch.node)
			kvi_standing_request_stop(watch.node);
		pthread_mutex_unlock(&watch.lock);
	}
	return unused;
}

int watch_for_stop(void)
{
	struct thread thread = {0};
	struct sigaction hangup;

	sigemptyset(&watch.signals);
	add_preempting_signals(&watch.signals);
	sigaddset(&watch.signals, SIGINT);
	/* Under nohup, the store is meant to outlive the terminal. */
	if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN)
		sigaddset(&watch.signals, SIGHUP);
	pthread_sigmask(SIG_BLOCK, &watch.signals, NULL);
	/* A script's background commands start with these two ignored. */
	signal(SIGINT, SIG_DFL);
	signal(SIGQUIT, SIG_DFL);
	signal(SIGPIPE, SIG_IGN); /* whoever read the address may have gone */

	int status = kvi_thread_start(&thread, "kvl-signals", watch_signals, NULL);

	if (!status)
		pthread_detach(thread.id);
	return status;
}

void stop_at_signal(kvl_node *node)
{
	pthread_mutex_lock(&watch.lock);
	watch.has_served = true;
	watch.node = node;
	pthread_mutex_unlock(&watch.lock);
}
