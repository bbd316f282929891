#include "base/updater.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "base/dtype.h"
#include "base/error.h"

#define KIND(name) (1U << (KVL_UPDATE_##name - KVL_UPDATE_ASSIGN))
#define ADAMS (KIND(ADAM) | KIND(ADAMW) | KIND(CUSTOM))
#define ADAGRADS (KIND(ADAGRAD) | KIND(ROWWISE_ADAGRAD))
#define FTRLS (KIND(FTRL) | KIND(CUSTOM))
#define OPTIMIZERS (KIND(SGD) | ADAGRADS | ADAMS | FTRLS)
#define FLAGS (KVL_UPDATER_PYTORCH | KVL_UPDATER_NESTEROV | KVL_UPDATER_DECOUPLED_DECAY)
#define SETTING(name) #name, offsetof(struct updater, name), offsetof(struct kvl_updater, name)

static const struct setting {
	const char *name;
	size_t offset, public_offset;
	unsigned kinds; /* that have it */
	double fallback;
	double low, high; /* it must be below `high` */
} settings[] = {
	{SETTING(learning_rate), OPTIMIZERS, 0, 0, INFINITY},
	{SETTING(weight_decay), OPTIMIZERS & ~KIND(FTRL), 0, 0, INFINITY},
	{SETTING(rescale), OPTIMIZERS, 1, -INFINITY, INFINITY},
	{SETTING(clip), OPTIMIZERS, 0, 0, INFINITY},
	{SETTING(momentum), KIND(SGD) | KIND(CUSTOM), 0, 0, INFINITY},
	{SETTING(beta1), ADAMS, 0.9, 0, 1},
	{SETTING(beta2), ADAMS, 0.999, 0, 1},
	{SETTING(epsilon), ADAMS | ADAGRADS, 1e-8, 0, INFINITY},
	{SETTING(initial_accumulator), ADAGRADS | FTRLS, 0, 0, INFINITY},
	{SETTING(l1), FTRLS, 0, 0, INFINITY},
	{SETTING(l2), FTRLS, 0, 0, INFINITY},
	{SETTING(beta), FTRLS, 0, 0, INFINITY},
};

/* The flags that are settings, and so don't change what the state means. */
static const struct option {
	const char *name;
	uint32_t flag;
	unsigned kinds;
} options[] = {
	{"nesterov", KVL_UPDATER_NESTEROV, KIND(SGD) | KIND(CUSTOM)},
	{"decoupled_decay", KVL_UPDATER_DECOUPLED_DECAY, KIND(ROWWISE_ADAGRAD) | KIND(CUSTOM)},
};

const char *kvi_update_name(uint32_t kind)
{
	static const char *const names[] = {"assign", "add",     "sgd",    "adam",
					    "adamw",  "adagrad", "custom", "rowwise_adagrad",
					    "ftrl"};

	return kind - KVL_UPDATE_ASSIGN < ARRAY_SIZE(names) ? names[kind - KVL_UPDATE_ASSIGN]
							    : NULL;
}

const char *kvi_updater_setting_name(unsigned index)
{
	return index < ARRAY_SIZE(settings) ? settings[index].name : NULL;
}

double *kvi_updater_setting(struct updater *updater, unsigned index)
{
	return (double *)((char *)updater + settings[index].offset);
}

static double value_of(const struct updater *updater, const struct setting *setting)
{
	return *(const double *)((const char *)updater + setting->offset);
}

static bool is_one_of(const struct updater *updater, unsigned kinds)
{
	return kvi_update_name(updater->kind) && kinds >> (updater->kind - KVL_UPDATE_ASSIGN) & 1;
}

static bool has(const struct updater *updater, const struct setting *setting)
{
	return is_one_of(updater, setting->kinds);
}

int kvi_updater_make(const struct kvl_updater *given, uint32_t dtype, bool table,
		     struct updater *updater)
{
	*updater = (struct updater){.kind = given->kind ? given->kind : KVL_UPDATE_SGD,
				    .flags = given->flags};
	if (given->reserved)
		return kvi_fail(-EINVAL, "the updater's reserved field must be 0");
	if (given->name)
		memcpy(updater->name, given->name, strnlen(given->name, sizeof(updater->name)));
	for (unsigned i = 0; i < ARRAY_SIZE(settings); i++) {
		double value = *(const double *)((const char *)given + settings[i].public_offset);

		*kvi_updater_setting(updater, i) = value != 0 ? value
						   : has(updater, &settings[i])
							   ? settings[i].fallback
							   : 0;
	}
	if (updater->kind == KVL_UPDATE_ADAGRAD && given->epsilon == 0)
		updater->epsilon = updater->flags & KVL_UPDATER_PYTORCH ? 1e-10 : 1e-7;
	if (updater->kind == KVL_UPDATE_ADAMW)
		updater->flags |= KVL_UPDATER_PYTORCH;
	/* These have one form, which asking for PyTorch's must not make another updater. */
	if (is_one_of(updater, KIND(ROWWISE_ADAGRAD) | KIND(FTRL)))
		updater->flags &= ~KVL_UPDATER_PYTORCH;
	return kvi_updater_check(updater, dtype, table);
}

static int check_settings(const struct updater *updater, const char *kind)
{
	for (const struct option *option = options; option < options + ARRAY_SIZE(options);
	     option++)
		if (updater->flags & option->flag && !is_one_of(updater, option->kinds))
			return kvi_fail(-EINVAL, "%s has no %s", kind, option->name);
	for (const struct setting *setting = settings; setting < settings + ARRAY_SIZE(settings);
	     setting++) {
		double value = value_of(updater, setting);

		if (!has(updater, setting) && value != 0)
			return kvi_fail(-EINVAL, "%s has no %s", kind, setting->name);
		if (!isfinite(value) || value < setting->low || value >= setting->high)
			return kvi_fail(-EINVAL, "%s is %g, but must be a number in [%g, %g)",
					setting->name, value, setting->low, setting->high);
	}
	if (updater->kind == KVL_UPDATE_FTRL && updater->learning_rate < FLT_MIN)
		return kvi_fail(-EINVAL,
				"learning_rate is %g, but ftrl divides by it: give one above 0",
				updater->learning_rate);
	return 0;
}

int kvi_updater_check(const struct updater *updater, uint32_t dtype, bool table)
{
	const char *kind = kvi_update_name(updater->kind);
	size_t length = strnlen(updater->name, sizeof(updater->name));
	bool custom = updater->kind == KVL_UPDATE_CUSTOM;

	if (!kind)
		return kvi_fail(-EINVAL,
				"the updater's kind is %#x, but must be one of enum kvl_update",
				updater->kind);
	if (updater->flags & ~FLAGS)
		return kvi_fail(
			-EINVAL,
			"the updater's flags is %#x, but may have only KVL_UPDATER_PYTORCH, "
			"KVL_UPDATER_NESTEROV and KVL_UPDATER_DECOUPLED_DECAY",
			updater->flags);
	if (!custom && length)
		return kvi_fail(-EINVAL, "only KVL_UPDATE_CUSTOM takes a name; this updater is %s",
				kind);
	if (custom && !kvi_text_is_name(updater->name, sizeof(updater->name)))
		return kvi_fail(
			-EINVAL,
			"a custom updater's name must have 1 to %d bytes of printable UTF-8",
			UPDATER_NAME_MAX);
	if (updater->kind > KVL_UPDATE_ADD && !custom && !dtype_is_float(dtype))
		return kvi_fail(-EINVAL, "%s needs a floating-point key, and this one is %s", kind,
				dtype_name(dtype));
	if (updater->kind == KVL_UPDATE_ROWWISE_ADAGRAD && !table)
		return kvi_fail(-EINVAL, "%s needs a table, and this key has no rows: use adagrad",
				kind);
	return check_settings(updater, kind);
}

struct kvl_updater kvi_updater_public(const struct updater *updater)
{
	struct kvl_updater given = {.size = sizeof(given),
				    .flags = updater->flags,
				    .kind = updater->kind,
				    .name = updater->name[0] ? updater->name : NULL};

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		*(double *)((char *)&given + settings[i].public_offset) =
			value_of(updater, &settings[i]);
	return given;
}

unsigned kvi_updater_states(const struct updater *updater)
{
	if (is_one_of(updater, KIND(ADAM) | KIND(ADAMW) | KIND(FTRL)))
		return 2;
	return updater->kind == KVL_UPDATE_ADAGRAD ||
	       (updater->kind == KVL_UPDATE_SGD && updater->momentum != 0);
}

static bool is_accumulator(const struct updater *updater, unsigned state)
{
	return (updater->kind == KVL_UPDATE_ADAGRAD && state == 0) ||
	       (updater->kind == KVL_UPDATE_FTRL && state == 1) ||
	       (updater->kind == KVL_UPDATE_ROWWISE_ADAGRAD && state == ROW_STATE);
}

void kvi_updater_reveal_initial(const struct updater *updater, unsigned state, uint32_t dtype,
				void *numbers, size_t bytes)
{
	const double f64 = updater->initial_accumulator;
	const float f32 = (float)f64;
	const size_t size = dtype == KVL_F64 ? sizeof(f64) : sizeof(f32);

	if (f64 == 0 || !is_accumulator(updater, state))
		return;
	for (char *at = numbers; at < (char *)numbers + bytes; at += size) {
		if (dtype == KVL_F64) {
			double stored;

			memcpy(&stored, at, sizeof(stored));
			memcpy(at, stored == 0 ? &f64 : &stored, sizeof(stored));
		} else {
			float stored;

			memcpy(&stored, at, sizeof(stored));
			memcpy(at, stored == 0 ? &f32 : &stored, sizeof(stored));
		}
	}
}

bool kvi_updater_continues(const struct updater *before, const struct updater *after)
{
	return before->kind == after->kind &&
	       !((before->flags ^ after->flags) & KVL_UPDATER_PYTORCH) &&
	       strcmp(before->name, after->name) == 0;
}

struct phrase kvi_updater_text(const struct updater *updater)
{
	struct phrase phrase;
	const char *separator = "";

	snprintf(phrase.text, sizeof(phrase.text), "%s%s(",
		 updater->flags & KVL_UPDATER_PYTORCH ? "PyTorch's " : "",
		 updater->name[0] ? updater->name : kvi_update_name(updater->kind));
	for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
		if (!(updater->flags & options[i].flag))
			continue;
		kvi_text_append(phrase.text, sizeof(phrase.text), "%s%s", separator,
				options[i].name);
		separator = ", ";
	}
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
		double value = value_of(updater, &settings[i]);

		if (value == (has(updater, &settings[i]) ? settings[i].fallback : 0))
			continue;
		/* Settings may differ in their last digit. */
		kvi_text_append(phrase.text, sizeof(phrase.text), "%s%s=%.16g", separator,
				settings[i].name, value);
		separator = ", ";
	}
	kvi_text_append(phrase.text, sizeof(phrase.text), ")");
	return phrase;
}
