/*
 * What sysfs and configfs say of the things around a port: its PCIe link, its bond, its defaults.
 */
#include "facts.h"

#include <glob.h>

#include "link/rdma/rdma.h"

#define DEVICE "%s/sys/class/infiniband/%s"
#define INTERFACE "%s/sys/class/net/%s"
#define CM_PORT "%s/sys/kernel/config/rdma_cm/%s/ports/%u"

unsigned pcie_megabits(struct pcie_link link)
{
	unsigned raw = link.width * link.megatransfers;

	/* Each generation's coding: 8b/10b, then 128b/130b, then flits. */
	if (link.megatransfers <= 5000)
		return raw * 8 / 10;
	return link.megatransfers <= 32000 ? raw * 128 / 130 : raw * 242 / 256;
}

/* `which` is "current" or "max". A speed is "16.0 GT/s PCIe", "8 GT/s" or "Unknown". */
static struct pcie_link read_pcie_link(const char *folder, const char *which)
{
	struct phrase speed = read_kernel_file("%s/%s_link_speed", folder, which);
	struct phrase width = read_kernel_file("%s/%s_link_width", folder, which);
	struct pcie_link link = {strtoul(width.text, NULL, 10), strtod(speed.text, NULL) * 1000};

	/* Virtual devices have been seen to give a width of 0, 63 or 255. */
	return link.width && link.width <= 32 && link.megatransfers ? link : (struct pcie_link){0};
}

/* "0000:3b:00" for a folder that ends in "0000:3b:00.1". */
static struct phrase card_of(const char *folder)
{
	const char *function = basename(folder);

	return phrase_of("%.*s", (int)strcspn(function, "."), function);
}

static void gather_pcie(const char *root, const char *device, struct pcie_facts *pcie)
{
	char path[PATH_MAX], folder[PATH_MAX];

	/* A virtual function has no link but its physical function's. */
	snprintf(path, sizeof(path), DEVICE "/device/physfn", root, device);
	if (access(path, F_OK) != 0)
		snprintf(path, sizeof(path), DEVICE "/device", root, device);
	if (!realpath(path, folder))
		return;
	pcie->current = read_pcie_link(folder, "current");
	if (!pcie->current.width)
		return;
	pcie->best = read_pcie_link(folder, "max");
	kvi_text_copy(pcie->card, sizeof(pcie->card), card_of(folder).text);

	/* A device's folder lies within those of the bridges that lead to it. */
	for (char *slash; (slash = strrchr(folder, '/')) && slash != folder;) {
		*slash = '\0';

		struct pcie_link link = read_pcie_link(folder, "current");

		if (link.width &&
		    (!pcie->bridge[0] || pcie_megabits(link) < pcie_megabits(pcie->at_bridge))) {
			pcie->at_bridge = link;
			kvi_text_copy(pcie->bridge, sizeof(pcie->bridge), basename(folder));
		}
	}
}

static void add_member(const char *root, const char *member, struct phrase *first_card,
		       struct bond_facts *bond)
{
	struct phrase link = read_kernel_file(INTERFACE "/bonding_slave/mii_status", root, member);
	struct phrase state = read_kernel_file(INTERFACE "/bonding_slave/state", root, member);
	char path[PATH_MAX], folder[PATH_MAX];

	bond->members++;
	if (strcmp(link.text, "up") != 0)
		kvi_text_copy(bond->down, sizeof(bond->down), member);
	else
		bond->active += !strcmp(state.text, "active");
	snprintf(path, sizeof(path), INTERFACE "/device", root, member);
	if (!realpath(path, folder))
		return;
	if (!first_card->text[0])
		*first_card = card_of(folder);
	bond->spans_cards |= strcmp(first_card->text, card_of(folder).text) != 0;
}

/* False if the interface is no bond. */
static bool read_bond(const char *root, const char *interface, struct bond_facts *bond)
{
	struct phrase mode = read_kernel_file(INTERFACE "/bonding/mode", root, interface);
	struct phrase members = read_kernel_file(INTERFACE "/bonding/slaves", root, interface);
	struct phrase first_card = {""};
	char *rest;

	if (!mode.text[0])
		return false;
	mode.text[strcspn(mode.text, " ")] = '\0'; /* "802.3ad 4" */
	kvi_text_copy(bond->name, sizeof(bond->name), interface);
	kvi_text_copy(bond->mode, sizeof(bond->mode), mode.text);
	for (char *member = strtok_r(members.text, " ", &rest); member;
	     member = strtok_r(NULL, " ", &rest))
		add_member(root, member, &first_card, bond);
	return true;
}

static void gather_bond(const char *root, const char *interface, struct bond_facts *bond)
{
	char pattern[PATH_MAX];
	glob_t lower = {0};

	if (!*interface || read_bond(root, interface, bond))
		return;
	snprintf(pattern, sizeof(pattern), INTERFACE "/lower_*", root, interface);
	if (glob(pattern, 0, NULL, &lower) == 0)
		read_bond(root, basename(lower.gl_pathv[0]) + strlen("lower_"), bond);
	globfree(&lower);
}

/* A device has a folder in rdma_cm's configfs only once somebody has made it, to set something. */
static void gather_defaults(const char *root, struct port_facts *port)
{
	const char *device = port->device;
	unsigned number = port->number;
	struct phrase mode = read_kernel_file(CM_PORT "/default_roce_mode", root, device, number);
	struct phrase tos = read_kernel_file(CM_PORT "/default_roce_tos", root, device, number);
	struct phrase forced =
		read_kernel_file(DEVICE "/tc/%u/traffic_class", root, device, number);
	static const char global[] = "Global tclass=";

	if (mode.text[0]) /* "IB/RoCE v1" or "RoCE v2" */
		port->cm_roce_version = strstr(mode.text, "v2") ? 2 : 1;
	port->cm_traffic_class = strtoul(tos.text, NULL, 10);
	if (!strncmp(forced.text, global, strlen(global)))
		port->forced_traffic_class = strtoul(forced.text + strlen(global), NULL, 10) & 0xff;
}

void gather_port_files(const char *root, struct port_facts *port)
{
	struct link_info info = {0};
	char folder[PATH_MAX];

	snprintf(folder, sizeof(folder), DEVICE, root, port->device);
	kvi_link_info_device(folder, &info);
	kvi_text_copy(port->firmware, sizeof(port->firmware), info.firmware);
	kvi_text_copy(port->driver, sizeof(port->driver), info.driver);
	gather_pcie(root, port->device, &port->pcie);
	if (port->fabric == FABRIC_ROCE) {
		gather_bond(root, port->interface, &port->bond);
		gather_defaults(root, port);
	}
}
