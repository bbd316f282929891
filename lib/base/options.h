/*
 * Settings. One table drives kvl_open's name=value strings, the KVLANE_NAME variables, the --name
 * flags of the commands and docs/options.md.
 */
#pragma once

#include "base/util.h"

enum { HOST_MAX = 256, PATH_BYTES = 1024, TOKEN_MAX = 256 };
enum { MAX_WORKERS = 16384, MAX_SERVERS = 4096, MAX_LANES = 64 };

enum transport { TRANSPORT_AUTO, TRANSPORT_RDMA, TRANSPORT_SHM, TRANSPORT_TCP, TRANSPORT_COUNT };
enum isa { ISA_AUTO, ISA_PORTABLE, ISA_AVX2, ISA_AVX512, ISA_NEON, ISA_COUNT };
enum log_level { LOG_OFF, LOG_ERROR, LOG_WARN, LOG_INFO, LOG_DEBUG };
enum binding { BIND_NUMA, BIND_CORE, BIND_NONE };

struct host_port {
	char host[HOST_MAX]; /* a name or a bare address, with no brackets */
	uint16_t port;       /* 0 if not given */
};

struct port_range {
	uint16_t first, last; /* both 0: any port */
};

/* Of a list of TensorFlow's tasks, only the length and the first address matter. */
struct host_list {
	struct host_port first;
	int count;
};

enum tf_job { TF_NO_JOB, TF_PS, TF_WORKER, TF_CHIEF, TF_MASTER, TF_EVALUATOR, TF_JOB_COUNT };

struct options {
	enum kvl_role role;
	int rank;      /* binding; -1 if not given */
	int rank_wish; /* from DMLC_*_ID; -1 if not given */
	int workers, servers;
	int max_workers; /* 0 unless the job is elastic */
	int observer;
	bool alone; /* no settings describe a job */
	bool store; /* the node is a store's, or a client of one */
	struct host_port scheduler;
	char rendezvous[PATH_BYTES];

	int job_name;   /* enum tf_job */
	int task_index; /* -1 if not given */
	struct host_list ps_hosts, worker_hosts;

	/* What follows from other systems' variables. */
	const char *origin;       /* what described the job in our settings' place, or NULL */
	char local_job[HOST_MAX]; /* tells a job that has no address from the host's others */
	bool several_hosts;       /* its launcher says so */
	bool server_schedules;    /* server 0 runs the scheduler */
	bool also_server;         /* a worker that is one of the declared servers too */
	int listen_everywhere;    /* the scheduler's name may not be an address of its host */

	int transport; /* enum transport */
	char interface[HOST_MAX];
	struct host_port advertise;
	struct port_range ports;
	char device[HOST_MAX];
	int traffic_class; /* -1: the device's default */
	int service_level; /* -1: the path's */
	int partition;     /* 0: the path's */
	int roce_version;  /* 0: the highest that both ends have */
	int ack_timeout;   /* 0: by the device */
	int rdma_cm, relaxed_ordering;
	uint64_t read_bytes; /* 0: from the port's speed */

	char token[TOKEN_MAX];
	char token_file[PATH_BYTES];
	int auth;

	uint64_t start_timeout, peer_timeout, stall_warning; /* nanoseconds; 0 is none */
	bool peer_timeout_given;

	int lanes;           /* 0: from the machine */
	int bind;            /* enum binding */
	int isa;             /* enum isa */
	uint64_t ring_bytes; /* 0: from the budget */
	uint64_t pool_bytes; /* 0: from the number of workers */
	int spin_us;
	int log; /* enum log_level */
	char trace[PATH_BYTES];
};

/* An option as the manual and --help show it. */
struct option_doc {
	const char *name;     /* with underscores; a flag has hyphens in their place */
	const char *values;   /* such as "HOST:PORT" or "auto|rdma|shm|tcp" */
	const char *fallback; /* the default, in words */
	const char *help;
};

/* The table's rows in turn; NULL past the last. */
const struct option_doc *kvi_option_doc(size_t index);

/* Checks one value. `source` is what the message calls it, such as "--transport". */
int kvi_option_check(const char *name, const char *value, const char *source);

/*
 * Reads the defaults, a launcher's variables, TF_CONFIG, DMLC_*, KVLANE_* and `given`, each
 * overriding those before it.
 */
int kvi_options_load(struct options *options, const char *const *given);

#define STORE_VARIABLE "KVL_STORE"
#define STORE_PREFIX STORE_VARIABLE "_"
#define STORE_TOKEN_FILE "~/.config/kvlane/store-token"

/* The options that a store refuses; the list ends in NULL. */
extern const char *const kvi_options_of_jobs[];
/* Reads the defaults, those KVLANE_* that describe the host, KVL_STORE_* and `given`. */
int kvi_options_load_store(struct options *options, const char *const *given);
/* Likewise, for kvl_connect. */
int kvi_options_load_client(struct options *options, const char *address, const char *const *given);

const char *kvi_transport_name(enum transport transport);
const char *kvi_isa_name(enum isa isa);
const char *kvi_role_name(enum kvl_role role);

/* "4096", "64K", "1MiB", "1 GB": all in powers of two. Sets no message. */
bool kvi_parse_bytes(const char *text, uint64_t *bytes);
/* A whole decimal number within the bounds. Sets no message. */
bool kvi_parse_int(const char *text, long low, long high, int *value);
/* The same in hexadecimal, with or without "0x". */
bool kvi_parse_hex(const char *text, long low, long high, int *value);
/* "host", "host:port", "::1" or "[::1]:port". Sets no message. */
bool kvi_parse_host_port(const char *text, struct host_port *address);
/* Adds "host:port,host:port" to the list. Sets a message that shows the bad entry. */
int kvi_parse_hosts(const char *text, const char *source, struct host_list *list);
/* Decimal seconds, in nanoseconds. Sets no message. */
bool kvi_parse_seconds(const char *text, uint64_t *nanoseconds);
