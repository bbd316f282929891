/* SPDX-License-Identifier: Apache-2.0 */
#include "store/state.h"

#include "base/error.h"

static void read_units(const struct tensor *tensor, enum plane plane, struct span units, char *to)
{
	size_t bytes = units.bytes * plane_unit_bytes(&tensor->spec, plane);

	if (tensor->planes[plane])
		memcpy(to, tensor_unit(tensor, plane, units.offset), bytes);
	else
		memset(to, 0, bytes);
}

static void write_units(const struct tensor *tensor, const struct scratch *scratch,
			enum plane plane, struct span units, const char *from)
{
	size_t bytes = units.bytes * plane_unit_bytes(&tensor->spec, plane);

	memcpy(tensor_unit(tensor, plane, units.offset), from, bytes);
	if (plane == PLANE_MASTER)
		kvi_sum_convert(scratch->kernels, tensor_unit(tensor, PLANE_VALUE, units.offset),
				tensor->spec.dtype, from, KVL_F32, bytes / sizeof(float));
}

static struct span units_of(const struct tensor *tensor, struct span part)
{
	return (struct span){dtype_count(tensor->spec.dtype, part.offset - tensor->span.offset),
			     dtype_count(tensor->spec.dtype, part.bytes)};
}

/* The master copy of a row that was never written is its initial value. */
static void read_row(const struct tensor *table, const struct scratch *scratch, enum plane plane,
		     uint64_t id, char *to)
{
	uint64_t unit = kvi_table_find(table, id);

	if (unit != NO_ROW) {
		read_units(table, plane, (struct span){unit, 1}, to);
	} else if (plane == PLANE_MASTER) {
		kvi_table_pull(table, scratch, (struct row_list){&id, scratch->carry, 1});
		kvi_sum_convert(scratch->kernels, to, KVL_F32, scratch->carry, table->spec.dtype,
				table->spec.count);
	} else {
		memset(to, 0, plane_unit_bytes(&table->spec, plane));
	}
}

void kvi_state_pull(const struct tensor *tensor, const struct scratch *scratch,
		    const struct state_access *access)
{
	const struct row_list list = access->list;

	if (!spec_is_table(&tensor->spec))
		read_units(tensor, access->plane, units_of(tensor, access->part), list.rows);
	for (size_t at = 0; at < list.count; at++)
		read_row(tensor, scratch, access->plane, list.ids[at],
			 list.rows + at * plane_unit_bytes(&tensor->spec, access->plane));
}

int kvi_state_set(struct tensor *tensor, const struct scratch *scratch,
		  const struct state_access *access)
{
	const struct row_list list = access->list;

	if (!(tensor->plane_set >> access->plane & 1))
		return kvi_fail(
			-EINVAL,
			"key \"%s\": its updater, %s, has no state%d; set the updater first",
			tensor->spec.name, kvi_updater_text(&tensor->updater).text,
			access->plane == PLANE_STATE1);
	if (!spec_is_table(&tensor->spec))
		write_units(tensor, scratch, access->plane, units_of(tensor, access->part),
			    list.rows);
	else if (!kvi_table_reserve(tensor, list.count))
		return -ENOMEM;
	for (size_t at = 0; at < list.count; at++)
		write_units(tensor, scratch, access->plane,
			    (struct span){kvi_table_touch(tensor, scratch, list.ids[at]), 1},
			    list.rows + at * plane_unit_bytes(&tensor->spec, access->plane));
	return 0;
}
