/* A worker's side of the calls in kvlane.h. The caller has checked the node and the pointers. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "cluster/control_client.h"
#include "link/setup.h"
#include "request/strand.h"
#include "wire/link_info.h"

struct worker;

/* Makes a link to every lane. Close the worker if it is set, even on an error. */
int kvi_worker_open(kvl_node *node, struct control_client *control, struct completions *completions,
		    struct strands *strands, struct link_devices *devices, struct worker **opened);
int kvi_worker_start(struct worker *worker);

/* Fences every link, and then fails every op. This node's own lanes must have stopped. */
void kvi_worker_fail(struct worker *worker, const struct failure *failure);
/* For the control client. */
bool kvi_worker_handle(struct worker *worker, const struct control_message *message);
void kvi_worker_waits_in_barrier(struct worker *worker);

void kvi_worker_set_sole_caller(struct worker *worker, bool on);

/* Returns how many ops are pending; if none, the worker stops using its links. */
unsigned kvi_worker_retire(struct worker *worker);
/* Harmless on NULL. */
void kvi_worker_close(struct worker *worker);

enum transport kvi_worker_transport(const struct worker *worker, unsigned server);
/* Sends its reports to an inspector, unless the worker is busy for too long. */
void kvi_worker_report(struct worker *worker, uint32_t query);
struct report_link kvi_worker_link_report(struct worker *worker, size_t lane);
/* Returns how many other workers it has had a link to, and reports on one if `index` is less. */
size_t kvi_worker_peer_report(struct worker *worker, size_t index, struct report_link *report);
/* This end of the link to one of those. False if there are no more than `index`. */
bool kvi_worker_peer_info(struct worker *worker, size_t index, struct link_info *own);
/* Both ends of the link to a lane. The question goes by the scheduler, and not by the link. */
int kvi_worker_link_info(struct worker *worker, size_t lane, struct link_info *own,
			 struct link_info *far);

int kvi_buffer_alloc(struct worker *worker, size_t bytes, void **start);
int kvi_buffer_register(struct worker *worker, void *start, size_t bytes);
int kvi_buffer_release(struct worker *worker, void *start, bool registered);

/* Checks a caller's declaration, and fills in the defaults. */
int kvi_key_make_spec(const struct kvl_key_spec *from_caller, struct spec *spec);
/* These three are work items of STRAND_DECLARATIONS. */
int kvi_key_declare(struct worker *worker, const struct spec *spec, kvl_key **key);
int kvi_key_undeclare(kvl_key *key);
int kvi_key_drop(struct worker *worker, const char *name);
kvl_node *kvi_key_node(const kvl_key *key);
/* As kvl_key_link. */
int kvi_key_link(const kvl_key *key, size_t stripe);

/* -EINVAL unless the key is a table, and `bytes` is that many of its rows. */
int kvi_key_check_rows(const kvl_key *key, size_t count, size_t bytes, const char *call);
/* Waits until every server has a custom updater, which is of our size. */
int kvi_key_find_updater(kvl_key *key, const struct kvl_updater *given);

int kvi_worker_open_group(struct worker *worker, const char *name, const int *ranks, size_t count,
			  kvl_group **opened);
int kvi_worker_close_group(kvl_group *group);
int kvi_worker_abort_group(kvl_group *group, const char *reason);
/* In nanoseconds, or NEVER. */
int kvi_worker_limit_group(kvl_group *group, uint64_t timeout);
const char *kvi_worker_group_transport(kvl_group *group, int member);
kvl_node *kvi_group_node(const kvl_group *group);
int kvi_group_rank(const kvl_group *group);
int kvi_group_size(const kvl_group *group);

kvl_node *kvi_object_node(const kvl_object *object);

#define NOT_ON_DEVICE                                                                              \
	"on_device must be 0, as only values, rows, objects and a group's data can be on one"

enum op_form {
	FORM_GENERAL,
	FORM_WHOLE, /* it must cover its key's value */
};

static inline int blame_op(int status, size_t index, size_t count)
{
	return count > 1 ? kvi_fail(status, "op %zu: %s", index, kvl_error()) : status;
}

/*
 * Under the lock, which it may release. Starts a batch of our size, or none of it. `items` has
 * those of its ops that are on the node, and is posted in the same instant as the others start.
 */
int kvi_worker_issue(struct worker *worker, const struct kvl_op *ops, size_t count,
		     struct list *items, struct waitable *target);
/* For ops on keys, objects and groups, of our size. With `handle` NULL it waits. */
int kvi_submit(struct worker *worker, const struct kvl_op *ops, size_t count, enum op_form form,
	       kvl_request *handle);
int kvi_submit_and_wait(struct worker *worker, const struct kvl_op *ops, size_t count,
			kvl_request *handle, int timeout_ms);
int kvi_request_wait(struct worker *worker, kvl_request handle, int timeout_ms);

int kvi_queue_open(struct worker *worker, kvl_queue **opened);
int kvi_queue_submit(kvl_queue *queue, const struct kvl_op *ops, size_t count);
int kvi_queue_poll(kvl_queue *queue, struct kvl_event *events, size_t max, int timeout_ms);
const char *kvi_queue_error(const kvl_queue *queue, size_t index);
int kvi_queue_fd(kvl_queue *queue);
int kvi_queue_close(kvl_queue *queue);
kvl_node *kvi_queue_node(const kvl_queue *queue);

/* For the messenger: a segment for a server. */
void kvi_worker_send_segment(struct worker *worker, struct segment *segment);
/* From now on a server may speak first, so the links are watched even with nothing pending. */
void kvi_worker_listen(struct worker *worker);

/* A folder, as of when the program named it. */
struct checkpoint_folder {
	uint64_t digest; /* of the name, on which the workers must agree */
	char path[PATH_BYTES];
	struct failure failure; /* is kept for the checkpoint, so that every worker hears of it */
};

void kvi_folder_resolve(const char *name, struct checkpoint_folder *folder);
int kvi_worker_read_blob(struct worker *worker, const struct checkpoint_folder *folder, void *blob,
			 size_t *bytes);
/* These are work items of STRAND_BARRIERS, and have been through kvi_worker_issue. */
int kvi_worker_barrier(struct worker *worker, uint32_t roles);
int kvi_worker_save(struct worker *worker, const struct checkpoint_folder *folder,
		    struct kvl_part blob, bool only_changes);
/* `only` is the name of the one key to load, or "" for all. */
int kvi_worker_restore(struct worker *worker, const struct checkpoint_folder *folder,
		       const char *only, void *blob, size_t *bytes);
