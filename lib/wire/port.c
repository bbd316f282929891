#include "wire/port.h"

#include "base/text.h"

bool kvi_link_port_check(struct link_port *port)
{
	bool is_roce = port->layer == LINK_LAYER_ETHERNET;

	kvi_text_sanitize(port->name, sizeof(port->name));
	if ((!is_roce && port->layer != LINK_LAYER_INFINIBAND) ||
	    port->address_count > MAX_PORT_ADDRESSES || (is_roce && !port->address_count))
		return false;
	for (unsigned i = 0; i < port->address_count; i++) {
		const struct port_address *address = &port->addresses[i];

		if (address->roce_version > 2 || is_roce != (address->roce_version > 0) ||
		    address->prefix_bits > 8 * GID_BYTES || ip_is_none(&address->ip))
			return false;
	}
	return true;
}
