/* The list of links, and which of them a worker takes. */
#include "base/clock.h"
#include "link/driver.h"

extern const struct link_ops kvi_shm_ops, kvi_rdma_ops, kvi_tcp_ops;

/* The first also serves within a process, whatever the options say. The last needs nothing. */
static const struct link_ops *const best_first[] = {&kvi_shm_ops, &kvi_rdma_ops, &kvi_tcp_ops};
enum { LINK_KINDS = ARRAY_SIZE(best_first) };
_Static_assert(LINK_KINDS + 1 == (int)TRANSPORT_COUNT,
	       "every value of the option but auto has a link");

/* Of start_timeout, the part that failed attempts may take; see struct pairing. */
enum { PATIENCE_DIVISOR = 4 };
#define LONGEST_PATIENCE (75 * SECOND)
/* Each port locks memory for its own queues, and for every buffer once more. */
#define MEMLOCK_PER_PORT (64 * MiB)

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

struct pairing_limits kvi_link_pairing_limits(const struct options *options, unsigned place)
{
	uint64_t patience = options->start_timeout / PATIENCE_DIVISOR;

	return (struct pairing_limits){
		.patience = patience ? min_u64(patience, LONGEST_PATIENCE) : LONGEST_PATIENCE,
		.most_ports = clamp_u64(kvi_memlock_limit() / MEMLOCK_PER_PORT, 1, MAX_DEVICES),
		.place = place};
}

/* Gives the time that it took, and whether the process was suspended for most of that. */
static int attempt(const struct link_ops *ops, struct link_connector *connector,
		   const struct link_target *target, struct link **link, uint64_t *took,
		   bool *was_suspended)
{
	uint64_t began = clock_now(), ran = kvi_stopwatch_read(connector->stopwatch);
	int status = require_devices(ops, connector->group->options, connector->devices);

	connector->ports = (struct phrase){""};
	connector->is_by_spare = false;
	if (!status && ops->within_host && !target->same_host)
		status = kvi_fail(-ENODEV, "it is not on this host, %s", connector->host);
	if (!status)
		status = kvi_link_dial(ops, connector, target, link);
	*took = clock_now() - began;
	*was_suspended = *took > 2 * (kvi_stopwatch_read(connector->stopwatch) - ran) + SECOND;
	return status;
}

static void tell_of_retry(struct link_connector *connector, const struct link_target *target,
			  const struct link_ops *ops)
{
	kvi_log(connector->group->logger, connector->told_of_retry ? LOG_INFO : LOG_WARN,
		"tries %s to %s again, having failed%s: %s", kvi_transport_name(ops->transport),
		target->name, connector->ports.text, kvl_error());
	connector->told_of_retry = true;
}

/* A link that drives a device is tried again, and then by other ports, unless memory is short. */
static int try_kind(const struct link_ops *ops, struct link_connector *connector,
		    const struct link_target *target, struct link **link)
{
	struct pairing *pairing = connector->pairing;

	kvi_pairing_begin(pairing, target->turn, clock_now());
	for (;;) {
		uint64_t took;
		bool was_suspended;
		int status = attempt(ops, connector, target, link, &took, &was_suspended);

		if (!status)
			kvi_pairing_succeeded(pairing);
		if (!status || status == -ECANCELED)
			return status;
		if (was_suspended)
			kvi_pairing_begin(pairing, target->turn, clock_now());
		else if (status != -ENOMEM && kvi_pairing_failed(pairing, took, clock_now()))
			tell_of_retry(connector, target, ops);
		else
			return status;
	}
}

static bool is_worth_trying(const struct link_ops *ops, const struct link_connector *connector,
			    const struct link_target *target)
{
	return (target->same_host || !ops->within_host) &&
	       !(ops->find_devices && kvi_pairing_is_hopeless(connector->pairing, clock_now()));
}

static void fall_back(struct link_connector *connector, const struct link_target *target,
		      size_t from)
{
	const struct logger *logger = connector->group->logger;
	const struct link_ops *ops = best_first[from];
	const char *name = kvi_transport_name(ops->transport);

	kvi_log(logger, connector->told_of_fallback[ops->transport] ? LOG_DEBUG : LOG_WARN,
		"falls back from %s to %s for %s%s: %s", name,
		kvi_transport_name(best_first[from + 1]->transport), target->name,
		connector->ports.text, kvl_error());
	connector->told_of_fallback[ops->transport] = true;
	if (ops->find_devices && kvi_pairing_is_hopeless(connector->pairing, clock_now()))
		kvi_log(logger, LOG_WARN, "stops trying %s after %u time-outs; the last: %s", name,
			connector->pairing->timeout_count, kvl_error());
}

static void tell_of_link(struct link_connector *connector, const struct link_target *target,
			 const char *name)
{
	const struct logger *logger = connector->group->logger;

	if (target->is_worker)
		kvi_log(logger, LOG_INFO, "%s to %s%s", name, target->name, connector->ports.text);
	else
		kvi_log(logger, LOG_INFO, "%s to lane %u of %s%s", name, target->lane->index,
			target->name, connector->ports.text);
	if (!connector->is_by_spare || connector->told_of_spare)
		return;
	kvi_log(logger, LOG_WARN,
		"reaches %s only by a spare port%s, which may set the job's pace; see kvlane "
		"doctor",
		target->name, connector->ports.text);
	connector->told_of_spare = true;
}

int kvi_link_connect(struct link_connector *connector, const struct link_target *target,
		     struct link **link)
{
	enum transport wanted = connector->group->options->transport;
	size_t i;
	int status;

	for (i = 0;; i++) {
		bool is_last = target->same_process || best_first[i]->transport == wanted ||
			       i + 1 == LINK_KINDS;

		if (!is_last && (wanted != TRANSPORT_AUTO ||
				 !is_worth_trying(best_first[i], connector, target)))
			continue;
		status = try_kind(best_first[i], connector, target, link);
		if (!status || is_last || status == -ECANCELED)
			break;
		fall_back(connector, target, i);
	}

	const char *name = kvi_transport_name(best_first[i]->transport);

	if (status)
		return kvi_fail(status, "%s can't be reached over %s%s: %s%s", target->name, name,
				connector->ports.text, kvl_error(),
				position_of(wanted) + 1 < LINK_KINDS
					? "; transport=auto would try the other links"
					: "");
	tell_of_link(connector, target, name);
	return 0;
}
