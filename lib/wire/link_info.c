#include "wire/link_info.h"

#include "base/text.h"

void kvi_link_info_sanitize(struct link_info *info)
{
	kvi_text_sanitize(info->host, sizeof(info->host));
	kvi_text_sanitize(info->address, sizeof(info->address));
	kvi_text_sanitize(info->device, sizeof(info->device));
	info->counter_count = min_u64(info->counter_count, MAX_LINK_INFO_COUNTERS);
	for (unsigned i = 0; i < info->counter_count; i++)
		kvi_text_sanitize(info->counters[i].name, sizeof(info->counters[i].name));
}

void kvi_link_info_publish(const struct link_info *info, struct kvl_link_end *end)
{
	*end = (struct kvl_link_end){.size = end->size,
				     .megabits = info->megabits,
				     .mtu = info->mtu,
				     .emulated = info->emulated,
				     .counter_count = info->counter_count};
	kvi_text_copy(end->host, sizeof(end->host), info->host);
	kvi_text_copy(end->address, sizeof(end->address), info->address);
	kvi_text_copy(end->device, sizeof(end->device), info->device);
	_Static_assert(sizeof(end->counters) == sizeof(info->counters), "as many counters");
	memcpy(end->counters, info->counters, sizeof(end->counters));
}
