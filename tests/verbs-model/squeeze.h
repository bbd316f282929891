/* A small server, with none of the privileges that pretending a cgroup's limit takes. */
#pragma once

#include <kvlane.h>

/* If the node has a server, that may take so many bytes more. */
void squeeze_server(kvl_node *node, uint64_t bytes);
