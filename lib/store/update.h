/* The updater of a store of planes: its settings, its step count, and its part in a push. */
#pragma once

#include "store/planes.h"

/* Gives new planes the updater, and the master copy, that their spec declares. */
int kvi_update_init(struct planes *planes);
/* Forgets the updater and its state. */
void kvi_update_reset(struct planes *planes);
/* The planes of an updater's state, a bit each. */
unsigned kvi_update_state_planes(const struct updater *updater,
				 const struct custom_updater *custom);
/* `custom` is the updater's, if it names one. `what` is as for kvi_columns_grow. */
int kvi_update_change(struct planes *planes, const struct updater *updater,
		      const struct custom_updater *custom, const char *what);
#define STATE_TEXT "an updater's state"

/* Frees what OP_RESERVE_STATE has set aside. */
void kvi_update_release(struct planes *planes);
/* Likewise, unless another worker has asked for it too. */
void kvi_update_forget(struct planes *planes, unsigned rank);
/* For a store's `settle`. */
void kvi_update_settle(struct planes *planes, const struct store_request *request);

/* For a store's `check`: a request that names no range and no rows. */
static inline bool is_rangeless(const struct request_record *record)
{
	return !op_has_extent(record->kind) || record->flags & REQUEST_ASKS;
}

int kvi_update_check_rangeless(const struct store *store, struct store_request *request);
/* For its `apply`: the other requests that kvi_update_check_rangeless accepts. */
int kvi_update_apply_setting(struct planes *planes, const struct store_request *request);

/* What OP_PULL_STATE or OP_SET_STATE is about. */
static inline enum plane plane_of_state(const struct request_record *record)
{
	return record->flags & KVL_OP_MASTER_COPY ? PLANE_MASTER
	       : record->flags & KVL_OP_STATE0    ? PLANE_STATE0
	       : record->flags & KVL_OP_STATE1    ? PLANE_STATE1
						  : PLANE_ROW_STATE;
}

/* -EINVAL if the updater has no such state. */
int kvi_update_check_has(const struct planes *planes, enum plane plane);
/* For what a pull of state has read; see kvi_updater_reveal_initial. */
void kvi_update_reveal_initial(const struct planes *planes, enum plane plane, char *state,
			       uint64_t units);

/* One push's use of the updater. */
struct step {
	uint64_t number;
	const struct update *fused; /* NULL unless a kernel applies it */
};

struct step kvi_update_step(const struct planes *planes, uint64_t number, struct update *scratch);

/* As a sink's `aim`, for the value from `unit` on. `position` is for a custom updater. */
void kvi_update_aim(const struct planes *planes, struct step step, uint64_t unit, uint64_t position,
		    struct sum_pass *pass);
