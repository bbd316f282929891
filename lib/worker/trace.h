/* A worker's ops, as a file in Chrome's trace format. One thread at a time may use it. */
#pragma once

#include "base/log.h"

struct trace;

/* Creates FOLDER/worker-RANK.json, and the folder if need be. */
int kvi_trace_open(const char *folder, int rank, const struct logger *logger,
		   struct trace **opened);

/* An id may be used again once its op has ended. */
void kvi_trace_begin(struct trace *trace, uint64_t id, const char *key, const char *op,
		     uint64_t bytes);
void kvi_trace_end(struct trace *trace, uint64_t id, const char *key, int status);

/* Both are harmless on NULL. After a flush the file is whole JSON, should the process be killed. */
void kvi_trace_flush(struct trace *trace);
void kvi_trace_close(struct trace *trace);
