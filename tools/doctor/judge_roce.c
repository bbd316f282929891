/* RoCE's version and traffic class, which must be those that the switches are set up for. */
#include "judge.h"

unsigned roce_version_of_port(const struct rdma_facts *rdma, const struct port_facts *port)
{
	if (rdma->roce_version)
		return rdma->roce_version;
	return port->roce_versions & ROCE_V2 ? 2 : 1;
}

void judge_roce_version(struct report *report, const struct rdma_facts *rdma,
			const struct port_facts *port)
{
	bool has_v1 = port->roce_versions & ROCE_V1, has_v2 = port->roce_versions & ROCE_V2;
	unsigned used = roce_version_of_port(rdma, port);
	struct phrase offer = phrase_of("%s offers RoCE %s", port_name(port).text,
					has_v1 && has_v2 ? "v1 and v2"
					: has_v2         ? "v2 only"
							 : "v1 only");

	if (!(used == 2 ? has_v2 : has_v1)) {
		report_add(report, GRADE_WARNING, "roce", "%s, but roce_version is %u", offer.text,
			   used);
		report_remedy(report, "unset roce_version");
	} else if (!has_v2) {
		report_add(report, GRADE_WARNING, "roce",
			   "%s, which crosses no router and has no ECN", offer.text);
		report_remedy(report, "keep the hosts in one subnet, or enable v2 in the driver");
	} else if (used == 1) {
		report_add(
			report, GRADE_NOTE, "roce",
			"%s, and roce_version chooses v1, which crosses no router and has no ECN",
			offer.text);
		report_remedy(report, "unless the switches are set up for v1, unset roce_version");
	} else if (port->cm_roce_version == 1 && !rdma->roce_version) {
		report_add(report, GRADE_NOTE, "roce",
			   "%s. Links use v2, though this host's default_roce_mode is v1",
			   offer.text);
		report_remedy(report, "if the switches are set up for v1, "
				      "`export KVLANE_ROCE_VERSION=1`");
	} else {
		report_add(report, GRADE_OK, "roce", "%s, and links use v2", offer.text);
	}
}

unsigned traffic_class_of(const struct rdma_facts *rdma, const struct port_facts *port)
{
	if (port->forced_traffic_class)
		return port->forced_traffic_class;
	if (rdma->traffic_class >= 0)
		return rdma->traffic_class;
	return rdma->uses_cm ? port->cm_traffic_class : 0;
}

static void judge_one_class(struct report *report, const struct rdma_facts *rdma,
			    const struct port_facts *port)
{
	unsigned class = traffic_class_of(rdma, port);
	struct phrase used =
		phrase_of("RoCE links use traffic class %u (DSCP %u)", class, class / 4);

	if (port->forced_traffic_class) {
		bool overruled = rdma->traffic_class >= 0 && (unsigned)rdma->traffic_class != class;

		report_add(report, overruled ? GRADE_NOTE : GRADE_OK, "class",
			   "%s, which the driver forces%s", used.text,
			   overruled ? ", whatever traffic_class says" : "");
		if (overruled)
			report_remedy(report, "unset traffic_class");
	} else if (rdma->traffic_class >= 0) {
		report_add(report, GRADE_OK, "class", "%s, from traffic_class", used.text);
	} else if (class) {
		report_add(report, GRADE_OK, "class", "%s, from default_roce_tos", used.text);
	} else if (port->cm_traffic_class) {
		report_add(report, GRADE_WARNING, "class",
			   "%s: this host's default_roce_tos is %u, but that applies only through "
			   "rdma_cm, which isn't in use",
			   used.text, port->cm_traffic_class);
		report_remedy(report, "`export KVLANE_TRAFFIC_CLASS=%u`", port->cm_traffic_class);
	} else {
		report_add(report, GRADE_NOTE, "class",
			   "%s, which switches seldom give PFC or ECN. Packets may then be lost "
			   "when many workers send to one port",
			   used.text);
		report_remedy(report, "set traffic_class to the site's, as in NCCL_IB_TC: for DSCP "
				      "26 with ECN, `export KVLANE_TRAFFIC_CLASS=106`. If 0 is "
				      "right, set that");
	}
}

void judge_traffic_class(struct report *report, const struct rdma_facts *rdma)
{
	const struct port_facts *first = NULL;

	for (const struct port_facts *at = rdma->ports; at < rdma->ports + rdma->port_count; at++) {
		if (!is_roce_in_use(at))
			continue;
		if (!first)
			first = at;
		if (traffic_class_of(rdma, at) == traffic_class_of(rdma, first))
			continue;
		report_add(report, GRADE_WARNING, "class",
			   "%s uses traffic class %u, but %s uses %u", port_name(first).text,
			   traffic_class_of(rdma, first), port_name(at).text,
			   traffic_class_of(rdma, at));
		report_remedy(report, "give every device the same default, or set traffic_class");
		return;
	}
	if (first)
		judge_one_class(report, rdma, first);
}
