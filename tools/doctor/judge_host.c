#include "judge.h"

#include <sys/stat.h>

enum { FEW_DESCRIPTORS = 256, USUAL_DESCRIPTORS = 1024 };

static void judge_settings(struct report *report, const struct host_facts *host)
{
	if (host->settings_fault[0]) {
		report_add(report, GRADE_FAILURE, "settings", "%s", host->settings_fault);
		report_remedy(report, "correct or unset it");
	} else if (host->job_fault[0]) {
		report_add(report, GRADE_WARNING, "settings", "%s", host->job_fault);
		report_remedy(report, "complete or unset these variables, unless the job's "
				      "launcher or flags will");
	}
}

static void judge_isa(struct report *report, const struct host_facts *host)
{
	const char *isa = kvi_isa_name(host->isa), *best = kvi_isa_name(host->best_isa);

	if (host->isa_fault[0]) {
		report_add(report, GRADE_FAILURE, "cpu", "%s", host->isa_fault);
		report_remedy(report, "unset the isa option, and %s will be used", best);
	} else if (host->isa != host->best_isa) {
		report_add(report, GRADE_NOTE, "cpu", "sums use %s, though this CPU has %s", isa,
			   best);
		report_remedy(report, "unset the isa option");
	} else if (host->isa == ISA_PORTABLE && host->has_simd_variants) {
		report_add(report, GRADE_WARNING, "cpu",
			   "sums use portable code, since this CPU shows no AVX2 with F16C");
		report_remedy(report, "in a virtual machine, pass the host's CPU model through "
				      "(QEMU: `-cpu host`)");
	} else {
		report_add(report, GRADE_OK, "cpu", "sums use %s", isa);
	}
}

static void judge_numa(struct report *report, const struct host_facts *host)
{
	unsigned cpus = 0, allowed = 0;
	char nodes[768] = "";

	if (host->topology_fault[0]) {
		report_add(report, GRADE_FAILURE, "numa", "%s", host->topology_fault);
		report_remedy(report, "mount /sys and /proc, and unset any HWLOC_* variables");
		return;
	}
	for (const struct numa_node *node = host->nodes; node < host->nodes + host->node_count;
	     node++) {
		cpus += node->cpus;
		allowed += node->allowed_cpus;
		kvi_text_append(nodes, sizeof(nodes), "%snode %u has %u CPU%s and %s",
				nodes[0] ? "; " : "", node->index, node->cpus, plural(node->cpus),
				kvi_bytes_text(node->bytes).text);
	}
	if (allowed == 1 && cpus > 1) {
		report_add(
			report, GRADE_WARNING, "numa",
			"%s; this process is bound to one CPU, which all its threads would share",
			nodes);
		report_remedy(report, "widen the binding: `mpirun --bind-to none`, "
				      "`srun --cpus-per-task N`, or taskset");
	} else if (allowed < cpus) {
		report_add(report, GRADE_OK, "numa", "%s; this process may use %u of the CPUs",
			   nodes, allowed);
	} else {
		report_add(report, GRADE_OK, "numa", "%s", nodes);
	}
}

static void judge_network(struct report *report, const struct host_facts *host)
{
	if (host->interface_fault[0]) {
		report_add(report, GRADE_FAILURE, "network", "%s", host->interface_fault);
		report_remedy(report, "set the interface option to one of those, or unset it");
	} else if (!host->addresses.text[0]) {
		report_add(report, GRADE_NOTE, "network",
			   "there is no address but loopback, so jobs can't leave this host");
		report_remedy(report, "bring an interface up with an address; in a container, "
				      "use the host's network");
	} else {
		report_add(report, GRADE_OK, "network", "%s", host->addresses.text);
	}
}

static void judge_descriptors(struct report *report, struct limit limit)
{
	if (limit.soft > USUAL_DESCRIPTORS) {
		report_add(report, GRADE_OK, "descriptors", "a process may open %" PRIu64,
			   limit.soft);
		return;
	}
	report_add(report, limit.soft < FEW_DESCRIPTORS ? GRADE_WARNING : GRADE_NOTE, "descriptors",
		   "a process may open %" PRIu64 ", and a server needs at least one for each "
		   "worker on each lane",
		   limit.soft);
	if (limit.hard > USUAL_DESCRIPTORS)
		report_remedy(report, "for a large job, `ulimit -n %" PRIu64 "`", limit.hard);
	else
		report_remedy(report, "raise nofile in /etc/security/limits.conf, or use systemd's "
				      "LimitNOFILE or Docker's `--ulimit nofile=65536`");
}

static void judge_token(struct report *report, const struct token_facts *token)
{
	if (token->fault[0]) {
		report_add(report, GRADE_FAILURE, "token", "%s", token->fault);
		report_remedy(report, "make it a file of yours, with mode 0600, that holds the "
				      "same line on every host");
	} else if (token->source == TOKEN_AUTH_OFF) {
		report_add(report, GRADE_WARNING, "token",
			   "auth is off: anyone who can reach a job's ports can join it");
		report_remedy(report, "unless you trust the whole network, unset the auth option");
	} else if (token->source == TOKEN_NONE) {
		report_add(report, GRADE_NOTE, "token",
			   "there is none. kvlane run makes its own, but a job on several hosts "
			   "that is started another way needs one");
		report_remedy(report,
			      "`umask 077; mkdir -p ~/.config/kvlane; head -c 32 /dev/urandom | "
			      "base64 > ~/.config/kvlane/token`, and copy that to every host");
	} else if (token->source == TOKEN_VARIABLE) {
		report_add(report, GRADE_OK, "token", "from KVLANE_TOKEN");
	} else if (token->mode & (S_IRWXO | S_IWGRP)) {
		report_add(report, GRADE_WARNING, "token", "%s is open to other users (mode %04o)",
			   token->path, token->mode);
		report_remedy(report, "`chmod 600` it, and write a new token into it");
	} else {
		report_add(report, GRADE_OK, "token", "from %s", token->path);
	}
}

void judge_host(struct report *report, const struct host_facts *host)
{
	report_add(report, GRADE_OK, "version", "kvlane %s on %s", kvl_version(),
		   host->system.text);
	judge_settings(report, host);
	judge_isa(report, host);
	judge_numa(report, host);
	judge_network(report, host);
	judge_descriptors(report, host->descriptors);
	judge_token(report, &host->token);
}
