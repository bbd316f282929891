/* Gives each test a fabric and a card, and makes the seed's choices. */
#include <signal.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fabric.h"

#define FABRIC_BYTES (1 * GiB) /* few of which are ever touched */

struct fabric *fabric;

/* `chances` is about how many a small job gives the fault. Some would never end if they lasted. */
static const struct {
	const char *name;
	unsigned chances;
	bool can_last;
} faults[FAULT_KINDS] = {
	[FAULT_NONE] = {"none", 1, false},
	[FAULT_OPEN_DEVICE] = {"ibv_open_device", 8, true},
	[FAULT_QUERY_GID] = {"ibv_query_gid_ex", 48, true},
	[FAULT_QUERY_PKEY] = {"ibv_query_pkey", 4, true},
	[FAULT_MODIFY_QP] = {"ibv_modify_qp", 16, true},
	[FAULT_CREATE_AH] = {"ibv_create_ah", 2, true},
	[FAULT_QUERY_DEVICE] = {"ibv_query_device", 4, true},
	[FAULT_QUERY_PORT] = {"ibv_query_port", 12, true},
	[FAULT_ALLOC_PD] = {"ibv_alloc_pd", 4, true},
	[FAULT_REG_MR] = {"ibv_reg_mr", 64, true},
	[FAULT_CREATE_COMP_CHANNEL] = {"ibv_create_comp_channel", 4, true},
	[FAULT_CREATE_CQ] = {"ibv_create_cq", 4, true},
	[FAULT_CREATE_QP] = {"ibv_create_qp", 6, true},
	[FAULT_RELEASE] = {"freeing", 64, true},
	[FAULT_POST_SEND] = {"ibv_post_send", 1024, true},
	[FAULT_POST_RECV] = {"ibv_post_recv", 1024, true},
	[FAULT_POLL_CQ] = {"ibv_poll_cq", 2048, true},
	[FAULT_REQ_NOTIFY_CQ] = {"ibv_req_notify_cq", 256, true},
	[FAULT_GET_CQ_EVENT] = {"ibv_get_cq_event", 256, true},
	[FAULT_GET_ASYNC_EVENT] = {"ibv_get_async_event", 2, true},
	[FAULT_CREATE_EVENT_CHANNEL] = {"rdma_create_event_channel", 8, true},
	[FAULT_GET_CM_EVENT] = {"rdma_get_cm_event", 16, false},
	[FAULT_CREATE_ID] = {"rdma_create_id", 12, true},
	[FAULT_SET_OPTION] = {"rdma_set_option", 8, true},
	[FAULT_BIND_ADDR] = {"rdma_bind_addr", 8, true},
	[FAULT_RESOLVE_ADDR] = {"rdma_resolve_addr", 4, true},
	[FAULT_RESOLVE_ROUTE] = {"rdma_resolve_route", 4, true},
	[FAULT_ADDR_ERROR] = {"ADDR_ERROR", 4, false},
	[FAULT_ROUTE_ERROR] = {"ROUTE_ERROR", 4, false},
	[FAULT_CUT_CABLE] = {"a cut cable", 1024, false},
	[FAULT_BAD_COMPLETION] = {"a bad completion", 1024, false},
	[FAULT_QP_FATAL] = {"QP_FATAL", 1024, false},
	[FAULT_CQ_ERR] = {"CQ_ERR", 1024, false},
	[FAULT_DEVICE_FATAL] = {"DEVICE_FATAL", 1024, false},
	[FAULT_DEVICE_REMOVAL] = {"DEVICE_REMOVAL", 1024, false},
};

struct profile *verbs_model_profile(void)
{
	return &fabric->profile;
}

const struct card_counters *verbs_model_counters(void)
{
	return &fabric->counters;
}

const struct connection_end *verbs_model_connection_end(unsigned number)
{
	return number < fabric->end_count ? &fabric->ends[number] : NULL;
}

const char *verbs_model_fault_name(enum fault fault)
{
	return faults[fault].name;
}

void verbs_model_plan_fault(enum fault fault, uint64_t *random)
{
	static const int causes[] = {ENOMEM, EINVAL, EIO, ENODEV, EPERM, EFAULT};
	unsigned chances = faults[fault].chances;

	/* The first few, which fall in the set-up, matter as much as all the rest. */
	if (chances > 16 && next_random(random) % 3 == 0)
		chances = 16;
	fabric->profile.fault = fault;
	fabric->profile.fault_cause = causes[next_random(random) % ARRAY_SIZE(causes)];
	fabric->profile.fault_turn = 1 + next_random(random) % chances;
	fabric->profile.fault_lasts = faults[fault].can_last && next_random(random) % 2;
}

bool strikes(enum fault fault)
{
	const struct profile *profile = &fabric->profile;

	if (fault != profile->fault)
		return false;

	bool is_turn = ++fabric->fault_chances == profile->fault_turn;

	if (is_turn && profile->fault_lasts)
		this_host()->fault_lasts = true;
	if (!is_turn && !(profile->fault_lasts && this_host()->fault_lasts))
		return false;
	fabric->counters.faults++;
	errno = profile->fault_cause;
	return true;
}

void *fabric_alloc(size_t bytes)
{
	uint64_t offset = atomic_fetch_add(&fabric->used_bytes, round_up(bytes, CACHE_LINE));

	CHECK(range_fits(offset, bytes, FABRIC_BYTES));
	return (char *)fabric + offset;
}

uint64_t draw(uint64_t limit)
{
	uint64_t state = fabric->draws++;

	return next_random(&state) % limit;
}

uint64_t draw_delay(void)
{
	uint64_t usual = fabric->profile.lateness_us * MICROSECOND;

	if (!usual || one_in(2))
		return 0;
	return draw(one_in(16) ? 8 * usual : usual);
}

void violation(const char *format, ...)
{
	char text[512];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	if (!atomic_exchange(&fabric->violated, true))
		note("VIOLATION with VERBS_MODEL_SEED=%" PRIu64 ": %s", fabric->profile.seed, text);
	if (getpid() != fabric->card_pid)
		FAIL("%s", text);
	list_for_each(struct host, host, &fabric->hosts, node)
		if (!host->dead && host->pid != fabric->test_pid)
			kill(host->pid, SIGKILL);
	_exit(1);
}

static void draw_profile(const char *test)
{
	static const unsigned latenesses[] = {0, 30, 100, 400};
	static const uint32_t messages[] = {1 * MiB,
					    2 * MiB}; /* from the largest default ring on */
	const char *text = getenv("VERBS_MODEL_SEED");
	char *end = NULL;
	uint64_t seed = text ? strtoull(text, &end, 10) : 1, state = seed;

	if (text && (*text < '0' || *text > '9' || *end))
		FAIL("VERBS_MODEL_SEED is \"%s\", not a number", text);
	for (const char *at = test; *at; at++)
		state = next_random(&state) + (unsigned char)*at;
	fabric->draws = state;
	fabric->profile = (struct profile){
		.seed = seed, .traffic_class = ANY_TRAFFIC_CLASS, .fault_cause = EIO};
	fabric->profile.max_message = messages[draw(ARRAY_SIZE(messages))];
	fabric->profile.lateness_us = latenesses[draw(ARRAY_SIZE(latenesses))];
	fabric->profile.retry_ms = draw(40);
	fabric->profile.purges = one_in(2);
	fabric->profile.old_kernel = one_in(2);
	lay_out_at_random(&fabric->profile);
	fabric->salt = draw(UINT64_MAX);
}

/* Returns whether the card had been running. */
static bool close_fabric(void)
{
	int status = 0;

	if (fabric->card_pid) {
		kill(fabric->card_pid, SIGKILL);
		waitpid(fabric->card_pid, &status, 0);
		close(fabric->doorbell);
		close(fabric->entrance);
	}
	munmap(fabric, FABRIC_BYTES);
	fabric = NULL;
	return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
}

static void begin_test(const char *name)
{
	int ends[2];

	if (fabric) /* the last test failed */
		close_fabric();
	fabric = mmap(NULL, FABRIC_BYTES, PROT_READ | PROT_WRITE,
		      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(fabric != MAP_FAILED);
	fabric_alloc(sizeof(*fabric));
	draw_profile(name);
	list_init(&fabric->hosts);
	list_init(&fabric->queue_pairs);
	list_init(&fabric->endpoints);
	list_init(&fabric->delayed_events);
	CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
	fabric->entrance = ends[0];
	fabric->doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	fabric->test_pid = getpid();
	fflush(NULL);

	pid_t card = fork();

	CHECK(card >= 0);
	if (!card)
		card_main(ends[1]);
	fabric->card_pid = card;
	close(ends[1]);
}

static void end_test(void)
{
	CHECK(!fabric->violated);

	bool card_was_running = close_fabric();

	CHECK(card_was_running);
}

struct profile *verbs_model_start_plain(void)
{
	char name[32];

	snprintf(name, sizeof(name), "%" PRIu64, fabric->salt);
	end_test();
	begin_test(name);
	lay_out_plainly(&fabric->profile);
	return &fabric->profile;
}

__attribute__((constructor)) static void surround_tests(void)
{
	test_surround(begin_test, end_test);
}
