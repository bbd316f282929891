/* `kvlane store`: the first host's process, and those that join it as further servers. */
#include <fcntl.h>

#include "commands.h"
#include "standing.h"
#include "stopping.h"
#include "support/command.h"
#include "support/network.h"
#include "support/process.h"
#include "token.h"

static const char program[] = "kvlane store";
static const char usage[] =
	"Usage: kvlane store [FLAG]...\n"
	"   or: kvlane store --join HOST:PORT [FLAG]...\n"
	"Keeps objects for clients that come and go, until INT or TERM stops it.\n"
	"It prints the variables by which clients find it, and makes its token file,\n"
	"~/.config/kvlane/store-token by default, if there is none.\n"
	"\n"
	"      --listen HOST[:PORT]  an address of this host; default 127.0.0.1, any port\n"
	"      --servers N           how many processes hold the objects, this one\n"
	"                            included; default 1\n"
	"      --join HOST:PORT      be one of the others, of the store that listens there\n"
	"      --max-clients N       how many may be connected at once; default 127\n"
	"      --checkpoint DIR      restore from there at the start, and save there while\n"
	"                            serving and at the stop\n"
	"      --save-every SECONDS  the least time between saves, which are made only\n"
	"                            after a change; default 60, and 0 for none\n"
	"      --ready-fd FD         write a newline there, and close it, once it serves\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane store --checkpoint /data/store\n"
	"  kvlane store --listen node0:9090 --servers 2\n"
	"  kvlane store --join node0:9090\n";

/* With the founder's rank that makes 128, up to which the links' rings have their full size. */
enum { USUAL_CLIENTS = 127 };
#define USUAL_SAVE_INTERVAL (60 * SECOND)

struct arguments {
	struct host_port listen, join;
	int servers, max_clients, ready_fd;
	const char *checkpoint;
	uint64_t save_every; /* NEVER if it wasn't given */
};

static int check_arguments(const struct arguments *arguments)
{
	if (arguments->ready_fd >= 0 && fcntl(arguments->ready_fd, F_GETFD) < 0)
		return kvi_fail_errno("--ready-fd %d", arguments->ready_fd);
	if (is_wildcard(arguments->listen.host))
		return kvi_fail(-EINVAL,
				"--listen needs the one address at which clients reach this host, "
				"and %s stands for all",
				arguments->listen.host);
	if (arguments->save_every != NEVER && !arguments->checkpoint)
		return kvi_fail(-EINVAL,
				"--save-every needs --checkpoint DIR, and both are for the "
				"store's first process");
	if (!arguments->join.host[0])
		return 0;
	if (!arguments->join.port)
		return kvi_fail(-EINVAL, "--join needs HOST:PORT, as the store printed it");
	if (arguments->listen.host[0] || arguments->servers || arguments->max_clients ||
	    arguments->checkpoint)
		return kvi_fail(-EINVAL, "--listen, --servers, --max-clients and --checkpoint are "
					 "for the store's first process, and not for --join");
	return 0;
}

static void say_ready(int fd)
{
	if (fd < 0)
		return;
	dprintf(fd, "\n");
	close(fd);
}

static int join(const struct arguments *arguments, struct options *options)
{
	kvl_node *node;

	options->scheduler = arguments->join;
	if (kvi_standing_join(&node, options))
		return runtime_error(program);
	stop_at_signal(node);
	say_ready(arguments->ready_fd);

	int status = kvl_serve(node);

	stop_at_signal(NULL);
	return close_and_report(node, status, program);
}

/* Before the store is up, since the other servers need the address. Returns what holds the port. */
static int publish_address(const struct arguments *arguments, struct options *options)
{
	struct host_port *address = &options->scheduler;
	char token_file[PATH_MAX];

	*address = arguments->listen;

	int status = token_provide(options, token_file);

	if (!status && !address->host[0] && options->interface[0])
		status = find_own_address(options->interface, address->host);

	int reserved = status ? status : reserve_address(address, "", (char *[]){NULL});

	if (reserved < 0)
		return reserved;
	printf(STORE_VARIABLE "=%s:%u\n", bracketed(address->host).text, address->port);
	if (*token_file)
		printf(STORE_PREFIX "TOKEN_FILE=%s\n", token_file);
	fflush(stdout);
	return reserved;
}

static struct store_saves plan_saves(const struct arguments *arguments)
{
	uint64_t usual = arguments->checkpoint ? USUAL_SAVE_INTERVAL : 0;

	return (struct store_saves){
		.folder = arguments->checkpoint,
		.interval = arguments->save_every == NEVER ? usual : arguments->save_every};
}

static int restore(kvl_node *node, struct store_saves *saves)
{
	int status = kvi_standing_restore(node, saves);

	return status ? kvi_fail(status, "--checkpoint %s: %s", saves->folder, kvl_error()) : 0;
}

static bool has_failed(int status)
{
	return status == -ECONNRESET || status == -ETIMEDOUT || status == -ECANCELED;
}

/* To exit after a save that failed would lose the objects. */
static int serve(kvl_node *node, struct store_saves *saves)
{
	for (bool again = false;; again = true) {
		int status = kvi_standing_serve(node, saves, again);

		if (status || !saves->folder)
			return status;
		status = kvl_save(node, saves->folder, NULL, 0);
		if (!status || has_failed(status))
			return status;
		fprintf(stderr,
			"%s: %s\n%s: serving on. Mend that and stop it again, or send QUIT to end "
			"it without saving\n",
			program, kvl_error(), program);
	}
}

static int found(const struct arguments *arguments, struct options *options)
{
	kvl_node *node;
	struct store_saves saves = plan_saves(arguments);
	int reserved = publish_address(arguments, options);

	if (reserved < 0)
		return runtime_error(program);

	int status =
		kvi_standing_found(&node, options, arguments->servers ? arguments->servers : 1,
				   arguments->max_clients ? arguments->max_clients : USUAL_CLIENTS);

	close(reserved);
	if (status)
		return runtime_error(program);
	if (saves.folder)
		status = restore(node, &saves);
	if (!status) {
		stop_at_signal(node);
		say_ready(arguments->ready_fd);
		status = serve(node, &saves);
		stop_at_signal(NULL);
	}
	if (status) { /* so that the other servers fail too, and say why */
		struct failure failure = {0};

		keep_failure(&failure, status);
		kvl_abort(node, failure.message);
		kvi_failure_raise(&failure);
	}
	return close_and_report(node, status, program);
}

int command_store(int argc, char **argv)
{
	struct arguments arguments = {.ready_fd = -1, .save_every = NEVER};
	const struct flag flags[] = {
		{"listen", .address = &arguments.listen},
		{"join", .address = &arguments.join},
		{"servers", .number = &arguments.servers, .low = 1, .high = MAX_SERVERS},
		{"max-clients", .number = &arguments.max_clients, .low = 1,
		 .high = MAX_WORKERS - 1},
		{"checkpoint", .text = &arguments.checkpoint},
		{"save-every", .nanoseconds = &arguments.save_every},
		{"ready-fd", .number = &arguments.ready_fd, .high = INT_MAX},
		{0},
	};
	struct options options;

	command_parse(&(struct command){program, usage, flags,
					.without_options = kvi_options_of_jobs, .for_store = true},
		      argc, argv);
	if (check_arguments(&arguments) || kvi_options_load_store(&options, NULL))
		return usage_error(program);
	fill_standard_fds();
	raise_file_limit();
	if (watch_for_stop())
		return runtime_error(program);
	return (arguments.join.host[0] ? join : found)(&arguments, &options);
}
