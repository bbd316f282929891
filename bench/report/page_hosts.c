/* The machines: a row for each host of each run. */
#include "sections.h"

static void draw_cpu(FILE *out, const json_t *host)
{
	double cpus = number_at(host, "cpus"), allowed = number_at(host, "allowed_cpus");

	put_text(out, "%s", text_at(host, "cpu"));
	put_emulated_tag(out, host);
	put_element(out, "div", "%g CPUs, %s", cpus, text_at(host, "isa"));
	if (allowed < cpus)
		put_element(out, "b", "The report was bound to %g of them.", allowed);
}

static void draw_numa(FILE *out, const json_t *host)
{
	const json_t *node;

	for_each_item(node, json_object_get(host, "numa"))
		put_element(out, "div class=\"whole\"", "%g CPUs, %.1f GiB",
			    number_at(node, "cpus"), number_at(node, "bytes") / GiB);
}

static void draw_ports(FILE *out, const json_t *host)
{
	const json_t *ports = json_object_get(host, "rdma"), *port;

	if (!json_array_size(ports))
		fputs("none", out);
	for_each_item(port, ports) {
		fputs("<div>", out);
		put_text(out, "%s port %g: %s, ", text_at(port, "device"), number_at(port, "port"),
			 text_at(port, "fabric"));
		if (number_at(port, "gigabits") && !flag_at(port, "emulated"))
			put_text(out, "%g Gb/s, ", number_at(port, "gigabits"));
		put_text(out, "MTU %g%s", number_at(port, "mtu"),
			 flag_at(port, "usable") ? "" : ", not usable");
		put_emulated_tag(out, port);
		fputs("</div>", out);
	}
}

static void draw_interfaces(FILE *out, const json_t *host)
{
	const json_t *interface;

	for_each_item(interface, json_object_get(host, "interfaces"))
		put_element(out, "div class=\"whole\"", "%s, MTU %g", text_at(interface, "name"),
			    number_at(interface, "mtu"));
}

static void draw_versions(FILE *out, const json_t *host)
{
	draw_pairs(out, json_object_get(host, "versions"), " ", "<br/>");
}

void draw_hosts(FILE *out, json_t *runs)
{
	static void (*const columns[])(FILE *, const json_t *) = {draw_cpu, draw_numa, draw_ports,
								  draw_interfaces, draw_versions};
	const json_t *run, *host;

	fputs("<div class=\"scroll\"><table class=\"prose\"><thead><tr><th>host</th><th>CPU</th>"
	      "<th>NUMA nodes</th><th>RDMA devices</th><th>interfaces</th><th>versions</th></tr>"
	      "</thead>\n",
	      out);
	for_each_item(run, runs) {
		for_each_item(host, json_object_get(run, "hosts")) {
			fputs("<tr><th>", out);
			put_element(out, "b", "%s%s", text_at(host, "name"),
				    run_suffix(runs, run_index).text);
			fputs("</th>", out);
			for (size_t i = 0; i < ARRAY_SIZE(columns); i++) {
				fputs("<td>", out);
				columns[i](out, host);
				fputs("</td>", out);
			}
			fputs("</tr>\n", out);
		}
	}
	fputs("</table></div>\n", out);
}
