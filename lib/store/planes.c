#include "store/planes.h"

void kvi_planes_init(struct planes *planes)
{
	const struct spec *spec = &planes->store.spec;

	for (enum plane plane = 0; plane < PLANE_IDS; plane++) {
		size_t bytes = plane_unit_bytes(spec, plane);

		planes->data[plane] =
			spec_is_table(spec) ? kvi_column_chunked(bytes) : kvi_column_whole(bytes);
	}
	planes->reserved = kvi_column_whole(1);
}

int kvi_planes_add(struct planes *planes, enum plane plane, const char *what)
{
	const struct column_demand demand = {&planes->data[plane], planes->capacity};
	int status = kvi_columns_grow(planes->store.context, &demand, 1, what);

	if (!status)
		planes->set |= 1U << plane;
	return status;
}

void kvi_planes_drop(struct planes *planes, enum plane plane)
{
	kvi_column_free(planes->store.context, &planes->data[plane]);
	planes->set &= ~(1U << plane);
}

uint64_t kvi_planes_bytes(const struct planes *planes, unsigned set)
{
	uint64_t bytes = 0;

	for_each_plane(plane, set)
		bytes += kvi_column_bytes_for(&planes->data[plane], planes->capacity);
	return bytes;
}

void kvi_planes_read(const struct planes *planes, enum plane plane, struct span units, char *to)
{
	size_t bytes = plane_bytes(planes, plane, units.bytes);

	if (planes_have(planes, plane))
		memcpy(to, plane_at(planes, plane, units.offset), bytes);
	else
		memset(to, 0, bytes);
}

void kvi_planes_write(const struct planes *planes, enum plane plane, struct span units,
		      const char *from)
{
	size_t bytes = plane_bytes(planes, plane, units.bytes);

	memcpy(plane_at(planes, plane, units.offset), from, bytes);
	if (plane == PLANE_MASTER)
		kvi_sum_convert(planes->store.context->kernels,
				plane_at(planes, PLANE_VALUE, units.offset),
				planes->store.spec.dtype, from, KVL_F32, bytes / sizeof(float));
}

void kvi_planes_refresh_master(const struct planes *planes, struct span units)
{
	if (planes_have(planes, PLANE_MASTER))
		kvi_sum_convert(planes->store.context->kernels,
				plane_at(planes, PLANE_MASTER, units.offset), KVL_F32,
				plane_at(planes, PLANE_VALUE, units.offset),
				planes->store.spec.dtype,
				plane_bytes(planes, PLANE_MASTER, units.bytes) / sizeof(float));
}
