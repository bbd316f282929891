#include "store/update.h"

#include "base/error.h"
#include "checkpoint/key.h"

static void adopt(struct planes *planes, const struct updater *updater,
		  const struct custom_updater *custom)
{
	planes->updater = *updater;
	planes->custom = custom;
	planes->store.assigns = updater->kind == KVL_UPDATE_ASSIGN;
}

int kvi_update_init(struct planes *planes)
{
	const struct spec *spec = &planes->store.spec;

	adopt(planes, &(struct updater){.kind = spec->update}, NULL);
	return spec->flags & KVL_KEY_MASTER_COPY
		       ? kvi_planes_add(planes, PLANE_MASTER, "a master copy")
		       : 0;
}

void kvi_update_reset(struct planes *planes)
{
	kvi_planes_drop(planes, PLANE_STATE0);
	kvi_planes_drop(planes, PLANE_STATE1);
	kvi_planes_drop(planes, PLANE_ROW_STATE);
	adopt(planes, &(struct updater){.kind = KVL_UPDATE_ASSIGN}, NULL); /* which needs none */
	planes->step = 0;
	planes->resets++;
}

unsigned kvi_update_state_planes(const struct updater *updater, const struct custom_updater *custom)
{
	if (updater->kind == KVL_UPDATE_ROWWISE_ADAGRAD)
		return 1U << PLANE_ROW_STATE;
	return ((1U << (custom ? custom->states : kvi_updater_states(updater))) - 1)
	       << PLANE_STATE0;
}

int kvi_update_change(struct planes *planes, const struct updater *updater,
		      const struct custom_updater *custom, const char *what)
{
	if (!kvi_updater_continues(&planes->updater, updater))
		kvi_update_reset(planes);
	for_each_plane(plane, kvi_update_state_planes(updater, custom))
		if (kvi_planes_add(planes, plane, what))
			return -ENOMEM;
	adopt(planes, updater, custom);
	return 0;
}

static unsigned lasting_planes(const struct planes *planes, const struct updater *next)
{
	return kvi_updater_continues(&planes->updater, next)
		       ? planes->set
		       : planes->set & (1U << PLANE_VALUE | 1U << PLANE_MASTER);
}

/* The memory is mapped as well as charged, so that the kernel too has agreed to it. */
static int reserve_state(struct planes *planes, unsigned rank, const struct updater *updater,
			 const struct custom_updater *custom)
{
	unsigned lasting = lasting_planes(planes, updater);
	uint64_t now = kvi_planes_bytes(planes, planes->set);
	uint64_t then =
		kvi_planes_bytes(planes, lasting | kvi_update_state_planes(updater, custom));
	const struct column_demand demand = {&planes->reserved, max_u64(then, now) - now};

	if (!demand.units)
		return 0;
	if (!planes->reservers &&
	    !(planes->reservers = calloc(planes->store.context->workers, sizeof(bool))))
		return kvi_fail_memory(STATE_TEXT);
	planes->reservers[rank] = true;
	return kvi_columns_grow(planes->store.context, &demand, 1, STATE_TEXT);
}

void kvi_update_release(struct planes *planes)
{
	kvi_column_free(planes->store.context, &planes->reserved);
	free(planes->reservers);
	planes->reservers = NULL;
}

void kvi_update_forget(struct planes *planes, unsigned rank)
{
	if (!planes->reservers)
		return;
	planes->reservers[rank] = false;
	if (!memchr(planes->reservers, true, planes->store.context->workers))
		kvi_update_release(planes);
}

void kvi_update_settle(struct planes *planes, const struct store_request *request)
{
	if (request->record->kind == OP_SET_UPDATER || op_withdraws(request->record->kind))
		kvi_update_forget(planes, request->rank);
}

/* No other lane may take the old state's memory, or what was reserved, before the new state has. */
static int change_as_reserved(struct planes *planes, const struct updater *updater,
			      const struct custom_updater *custom)
{
	struct budget *budget = planes->store.context->budget;
	uint64_t bytes = kvi_planes_bytes(planes, kvi_update_state_planes(updater, custom) &
							  ~lasting_planes(planes, updater));

	kvi_budget_pin(budget, bytes);
	kvi_column_free(planes->store.context, &planes->reserved);
	if (!kvi_updater_continues(&planes->updater, updater))
		kvi_update_reset(planes);
	kvi_budget_give(budget, bytes);
	return kvi_update_change(planes, updater, custom, NULL);
}

int kvi_update_check_rangeless(const struct store *store, struct store_request *request)
{
	const struct request_record *record = request->record;
	bool may_claim = op_withdraws(record->kind) || record->kind == OP_RESERVE_STATE;

	if ((record->offset && !may_claim) ||
	    record->bytes > (record->kind == OP_VETO ? REASON_MAX : 0))
		return kvi_fail(-EPROTO, "it has a range");
	if (record->flags & REQUEST_ASKS)
		return 0;
	request->sizes = request_sizes(&store->spec, record->kind, record->flags, record->bytes);
	request->contributes = record->kind != OP_SET_UPDATER && op_writes(record->kind);
	request->buffered = true;
	return 0;
}

static int apply_updater(struct planes *planes, const struct store_request *request)
{
	const struct updater *updater = (const struct updater *)request->input;
	const struct custom_updater *custom;

	if (kvi_updaters_find(planes->store.context->updaters, updater, &custom))
		return -EPROTO; /* the worker didn't ask first */
	if (request->record->kind == OP_RESERVE_STATE)
		return reserve_state(planes, request->rank, updater, custom);
	return change_as_reserved(planes, updater, custom);
}

int kvi_update_apply_setting(struct planes *planes, const struct store_request *request)
{
	switch (request->record->kind) {
	case OP_GET_STEPS:
		memcpy(request->result, &planes->step, sizeof(planes->step));
		return 0;
	case OP_SET_STEPS:
		planes->step = *(const uint64_t *)request->input & INT64_MAX;
		return 0;
	case OP_SET_UPDATER:
	case OP_RESERVE_STATE:
		return apply_updater(planes, request);
	default: /* a withdrawal, which only has to be settled */
		return 0;
	}
}

int kvi_update_check_has(const struct planes *planes, enum plane plane)
{
	if (planes_have(planes, plane))
		return 0;
	return kvi_fail(-EINVAL, "key \"%s\": its updater, %s, has no %s; set the updater first",
			planes->store.spec.name, kvi_updater_text(&planes->updater).text,
			kvi_plane_name(plane));
}

void kvi_update_reveal_initial(const struct planes *planes, enum plane plane, char *state,
			       uint64_t units)
{
	kvi_updater_reveal_initial(&planes->updater, plane - PLANE_STATE0, planes->store.spec.dtype,
				   state, plane_bytes(planes, plane, units));
}

struct step kvi_update_step(const struct planes *planes, uint64_t number, struct update *scratch)
{
	if (planes->custom || (planes->updater.kind <= KVL_UPDATE_ADD &&
			       !(planes->store.spec.flags & KVL_KEY_MASTER_COPY)))
		return (struct step){number, NULL};
	kvi_update_prepare(&planes->updater, number, scratch);
	return (struct step){number, scratch};
}

/* A 16-bit sum's carry is an array of f32, which nothing has rounded. */
static void finish_in_f32(const struct sum_kernels *kernels, struct sum_pass *pass, char *result)
{
	if (!pass->resume)
		pass->carry = result;
	kvi_sum_run(kernels, pass);
	kvi_sum_run(kernels, &(struct sum_pass){.dtype = KVL_F32,
						.count = pass->count,
						.inputs = {pass->carry},
						.input_count = 1,
						.divisor = pass->divisor,
						.outputs = {result},
						.output_count = 1});
}

/* Leaves a pass that copies the new value. */
static void run_custom(const struct planes *planes, struct step step, uint64_t unit,
		       uint64_t position, struct sum_pass *pass)
{
	const struct store_context *context = planes->store.context;
	const struct kvl_updater settings = kvi_updater_public(&planes->updater);
	char *value = plane_at(planes, PLANE_VALUE, unit);
	char *master = plane_at(planes, PLANE_MASTER, unit);
	const struct kvl_update_call call = {
		.key = planes->store.spec.name,
		.updater = &settings,
		.step = step.number,
		.position = position,
		.count = pass->count,
		.sum = context->sum,
		.value = master ? master : value,
		.state = {plane_at(planes, PLANE_STATE0, unit),
			  plane_at(planes, PLANE_STATE1, unit)},
		.dtype = master ? KVL_F32 : pass->dtype,
	};

	if (master) {
		finish_in_f32(context->kernels, pass, context->sum);
	} else {
		pass->outputs[pass->output_count++] = context->sum;
		kvi_sum_run(context->kernels, pass);
	}
	planes->custom->update(planes->custom->context, &call);
	if (master)
		kvi_sum_convert(context->kernels, value, pass->dtype, master, KVL_F32, pass->count);
	*pass = (struct sum_pass){.dtype = KVL_U8,
				  .count = pass->count * dtype_size(pass->dtype),
				  .inputs = {value},
				  .input_count = 1};
}

void kvi_update_aim(const struct planes *planes, struct step step, uint64_t unit, uint64_t position,
		    struct sum_pass *pass)
{
	char *value = plane_at(planes, PLANE_VALUE, unit);

	if (planes->custom) {
		run_custom(planes, step, unit, position, pass);
		return;
	}
	pass->outputs[pass->output_count++] = value;
	pass->base = planes->updater.kind == KVL_UPDATE_ASSIGN ? NULL : value;
	if (!step.fused)
		return;
	pass->update = step.fused;
	pass->master = (float *)plane_at(planes, PLANE_MASTER, unit);
	pass->state[0] = plane_at(planes, PLANE_STATE0, unit);
	pass->state[1] = plane_at(planes, PLANE_STATE1, unit);
}
