/* The doctor's end of its talk with each host's agent. */
#pragma once

#include "run/remote.h"
#include "support/json.h"

struct contact {
	struct host_text name;
	json_t *request;     /* for the next exchange, which frees it; NULL for none */
	json_t *reply;       /* to the last request; NULL if there was none, or the host is lost */
	struct failure lost; /* -EPROTO before the greeting is another version */

	struct subprocess ssh;
	struct conduit conduit;
	bool greeted, awaited;
	uint64_t login_time, deadline;
};

void contact_open(struct contact *contact, const struct host *host);
/* Sends each its request, and waits until each has replied or been silent for `timeout` seconds. */
void contacts_exchange(struct contact *contacts, size_t count, int timeout);
void contacts_close(struct contact *contacts, size_t count);
