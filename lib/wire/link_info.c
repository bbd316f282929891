#include "wire/link_info.h"

#include "base/text.h"

void kvi_link_info_sanitize(struct link_info *info)
{
	kvi_text_sanitize(info->host, sizeof(info->host));
	kvi_text_sanitize(info->address, sizeof(info->address));
	kvi_text_sanitize(info->device, sizeof(info->device));
	kvi_text_sanitize(info->firmware, sizeof(info->firmware));
	kvi_text_sanitize(info->driver, sizeof(info->driver));
	kvi_text_sanitize(info->gid, sizeof(info->gid));
	info->counter_count = min_u64(info->counter_count, MAX_LINK_INFO_COUNTERS);
	for (unsigned i = 0; i < info->counter_count; i++)
		kvi_text_sanitize(info->counters[i].name, sizeof(info->counters[i].name));
}

void kvi_link_info_publish(const struct link_info *info, struct kvl_link_end *end)
{
	struct kvl_link_end whole = {.size = end->size,
				     .megabits = info->megabits,
				     .mtu = info->mtu,
				     .emulated = info->emulated,
				     .counter_count = info->counter_count};

	kvi_text_copy(whole.host, sizeof(whole.host), info->host);
	kvi_text_copy(whole.address, sizeof(whole.address), info->address);
	kvi_text_copy(whole.device, sizeof(whole.device), info->device);
	kvi_text_copy(whole.firmware, sizeof(whole.firmware), info->firmware);
	kvi_text_copy(whole.driver, sizeof(whole.driver), info->driver);
	kvi_text_copy(whole.gid, sizeof(whole.gid), info->gid);
	_Static_assert(sizeof(whole.counters) == sizeof(info->counters), "as many counters");
	memcpy(whole.counters, info->counters, sizeof(whole.counters));
	memcpy(end, &whole, min_u64(whole.size, sizeof(whole)));
}
