/* What can hold a port under its rate: the card's PCIe link, and a bond that lacks members. */
#include "judge.h"

/* "x16 at 16 GT/s (252 Gb/s)" */
static struct phrase link_text(struct pcie_link link)
{
	return phrase_of("x%u at %g GT/s (%u Gb/s)", link.width, link.megatransfers / 1000.0,
			 pcie_megabits(link) / 1000);
}

/* The rates of the card's ports together; 0 unless this is the first of them that is in use. */
static unsigned card_megabits(const struct rdma_facts *rdma, const struct port_facts *port)
{
	unsigned sum = 0;

	for (const struct port_facts *at = rdma->ports; at < rdma->ports + rdma->port_count; at++) {
		if (!is_in_use(at) || strcmp(at->pcie.card, port->pcie.card) != 0)
			continue;
		if (at < port)
			return 0;
		sum += at->megabits;
	}
	return sum;
}

void judge_pcie(struct report *report, const struct rdma_facts *rdma, const struct port_facts *port)
{
	const struct pcie_facts *pcie = &port->pcie;
	unsigned needed = pcie->card[0] ? card_megabits(rdma, port) : 0;
	unsigned carried = pcie_megabits(pcie->current);

	if (!needed)
		return;

	struct phrase has =
		phrase_of("%s has PCIe %s", port->device, link_text(pcie->current).text);
	struct phrase need = phrase_of("the %s of %s", rate_text(needed).text,
				       needed > port->megabits ? "its card's ports" : "its port");

	if (carried < pcie_megabits(pcie->best)) {
		report_add(report, carried < needed ? GRADE_WARNING : GRADE_NOTE, "pcie",
			   "%s, which is %s for %s; the card can do %s", has.text,
			   carried < needed ? "too little" : "enough", need.text,
			   link_text(pcie->best).text);
		report_remedy(report,
			      "move the card to a slot that can too. If it is in one, reseat it, "
			      "and see the slot's speed and bifurcation in the BIOS. "
			      "`lspci -vv -s %s` shows the link",
			      pcie->card);
	} else if (carried < needed) {
		report_add(report, GRADE_NOTE, "pcie",
			   "%s, the most that the card can do, and too little for %s", has.text,
			   need.text);
		report_remedy(report, "expect no more than the PCIe link's rate from it");
	} else {
		report_add(report, GRADE_OK, "pcie", "%s, enough for %s", has.text, need.text);
	}

	/* Only a note, since a virtual machine's bridges make their figures up. */
	if (pcie->bridge[0] && pcie_megabits(pcie->at_bridge) < min_u64(carried, needed)) {
		report_add(report, GRADE_NOTE, "pcie",
			   "%s is behind the bridge %s, whose link of %s is too little for %s",
			   port->device, pcie->bridge, link_text(pcie->at_bridge).text, need.text);
		report_remedy(report,
			      "unless this is a virtual machine, move the card out from behind it; "
			      "`lspci -t` shows the tree");
	}
}

void judge_bond(struct report *report, const struct port_facts *port)
{
	const struct bond_facts *bond = &port->bond;

	if (!bond->name[0])
		return;

	struct phrase size =
		phrase_of("%s is on %s (%s), with %u of %u members active", port_name(port).text,
			  bond->name, bond->mode, bond->active, bond->members);

	if (bond->down[0]) {
		report_add(report, GRADE_WARNING, "bond", "%s: %s has no link", size.text,
			   bond->down);
		report_remedy(report, "`ip link set %s up`; check its cable, and the switch's port",
			      bond->down);
	} else if (bond->active < bond->members && strcmp(bond->mode, "active-backup") != 0) {
		report_add(report, GRADE_WARNING, "bond", "%s, though all have a link", size.text);
		report_remedy(report,
			      "put their switch ports in one LACP group, at one speed; "
			      "/proc/net/bonding/%s shows each member's aggregator",
			      bond->name);
	} else {
		report_add(report, GRADE_OK, "bond", "%s", size.text);
	}
	if (bond->spans_cards) {
		report_add(report, GRADE_WARNING, "bond",
			   "%s joins ports of different cards. An RDMA link stays on its card, so "
			   "it neither spreads over them nor fails over",
			   bond->name);
		report_remedy(report, "bond the ports of one card, or give each card an address");
	}
}
