/* The list of links, and which of them a worker takes. */
#include "base/clock.h"
#include "link/driver.h"

extern const struct link_ops kvi_shm_ops, kvi_rdma_ops, kvi_tcp_ops;

/* The first also serves within a process, whatever the options say. The last needs nothing. */
static const struct link_ops *const best_first[] = {&kvi_shm_ops, &kvi_rdma_ops, &kvi_tcp_ops};
enum { LINK_KINDS = ARRAY_SIZE(best_first) };
_Static_assert(LINK_KINDS + 1 == (int)TRANSPORT_COUNT,
	       "every value of the option but auto has a link");

/* The time-outs of a device, of its set-up and of the probe differ in status, but all are slow. */
#define SLOW_FAILURE (1 * SECOND)

/* LINK_KINDS if it is none of them. */
static size_t position_of(uint32_t transport)
{
	size_t i = 0;

	while (i < LINK_KINDS && best_first[i]->transport != transport)
		i++;
	return i;
}

static bool is_allowed(const struct options *options, const struct link_ops *ops)
{
	return options->transport == TRANSPORT_AUTO || options->transport == (int)ops->transport;
}

enum transport kvi_transport_slower(enum transport a, enum transport b)
{
	if (a == TRANSPORT_AUTO)
		return b;
	return position_of(b) > position_of(a) ? b : a;
}

bool kvi_links_map_on_host(const struct options *options)
{
	for (size_t i = 0; i < LINK_KINDS; i++)
		if (is_allowed(options, best_first[i]))
			return best_first[i]->map;
	return false;
}

void kvi_link_devices_find(const struct options *options, struct link_devices *devices)
{
	if (devices->count || devices->why_none.status)
		return;
	for (size_t i = 0; i < LINK_KINDS && !devices->count; i++)
		if (best_first[i]->find_devices && is_allowed(options, best_first[i]))
			best_first[i]->find_devices(options, devices);
}

static int require_devices(const struct link_ops *ops, const struct options *options,
			   struct link_devices *devices)
{
	if (!ops->find_devices)
		return 0;
	kvi_link_devices_find(options, devices);
	if (devices->count && devices->items[0].ops != ops)
		return kvi_fail(-ENODEV, "this host's devices are of another kind");
	return kvi_failure_raise(&devices->why_none);
}

int kvi_link_devices_require(const struct options *options, struct link_devices *devices)
{
	size_t i = position_of(options->transport);
	int status = i < LINK_KINDS ? require_devices(best_first[i], options, devices) : 0;

	if (!status)
		return 0;
	return kvi_fail(status, "transport is %s, but %s", kvi_transport_name(options->transport),
			kvl_error());
}

void kvi_link_device_cpus(const struct link_device *device, hwloc_topology_t topology,
			  hwloc_cpuset_t cpus)
{
	device->ops->device_cpus(device, topology, cpus);
}

int kvi_link_accept(struct poll_group *group, int socket, const struct link_hello *hello,
		    const struct link_offer *offer, struct link **link)
{
	size_t i = position_of(hello->transport);
	int status;

	*link = NULL;
	if (i == LINK_KINDS)
		status = kvi_fail(-EPROTO, "there is no transport number %u", hello->transport);
	else if (best_first[i]->find_devices && offer->device < 0)
		status = kvi_fail(-ENODEV, "%s", offer->devices->why_none.message);
	else if (best_first[i]->find_devices &&
		 offer->devices->items[offer->device].ops != best_first[i])
		status = kvi_fail(-ENODEV, "its device is of another kind");
	else
		return kvi_link_answer(best_first[i], group, socket, hello, offer, link);
	kvi_link_refuse(socket, status);
	return status;
}

/* Gives the time that it took. An attempt that was suspended for most of that is made again. */
static int attempt(const struct link_ops *ops, struct link_connector *connector,
		   const struct link_target *target, struct link **link, uint64_t *took)
{
	for (;;) {
		uint64_t began = clock_now(), ran = kvi_stopwatch_read(connector->stopwatch);
		int status = require_devices(ops, connector->group->options, connector->devices);

		if (!status && ops->within_host && !target->same_host)
			status = kvi_fail(-ENODEV, "it is not on this host, %s", connector->host);
		if (!status)
			status = kvi_link_dial(ops, connector, target, link);
		*took = clock_now() - began;
		if (!status ||
		    *took <= 2 * (kvi_stopwatch_read(connector->stopwatch) - ran) + SLOW_FAILURE)
			return status;
	}
}

static bool is_worth_trying(const struct link_ops *ops, const struct link_connector *connector,
			    const struct link_target *target)
{
	return (target->same_host || !ops->within_host) &&
	       (!ops->max_timeouts || connector->timeouts[ops->transport] < ops->max_timeouts);
}

static void fall_back(struct link_connector *connector, const struct link_target *target,
		      size_t from, uint64_t took)
{
	const struct logger *logger = connector->group->logger;
	const struct link_ops *ops = best_first[from];
	const char *name = kvi_transport_name(ops->transport);

	kvi_log(logger, connector->told_of_fallback[ops->transport] ? LOG_DEBUG : LOG_WARN,
		"falls back from %s to %s for %s: %s", name,
		kvi_transport_name(best_first[from + 1]->transport), target->name, kvl_error());
	connector->told_of_fallback[ops->transport] = true;
	if (took >= SLOW_FAILURE && ++connector->timeouts[ops->transport] == ops->max_timeouts)
		kvi_log(logger, LOG_WARN, "stops trying %s after %u time-outs; the last: %s", name,
			ops->max_timeouts, kvl_error());
}

int kvi_link_connect(struct link_connector *connector, const struct link_target *target,
		     struct link **link)
{
	enum transport wanted = connector->group->options->transport;
	uint64_t took;
	size_t i;
	int status;

	for (i = 0;; i++) {
		bool is_last = target->same_process || best_first[i]->transport == wanted ||
			       i + 1 == LINK_KINDS;

		if (!is_last && (wanted != TRANSPORT_AUTO ||
				 !is_worth_trying(best_first[i], connector, target)))
			continue;
		status = attempt(best_first[i], connector, target, link, &took);
		if (!status || is_last || status == -ECANCELED)
			break;
		fall_back(connector, target, i, took);
	}

	const char *name = kvi_transport_name(best_first[i]->transport);

	if (status)
		return kvi_fail(status, "%s can't be reached over %s: %s%s", target->name, name,
				kvl_error(),
				position_of(wanted) + 1 < LINK_KINDS
					? "; transport=auto would try the other links"
					: "");
	if (target->is_worker)
		kvi_log(connector->group->logger, LOG_INFO, "%s to %s", name, target->name);
	else
		kvi_log(connector->group->logger, LOG_INFO, "%s to lane %u of %s", name,
			target->lane->index, target->name);
	return 0;
}
