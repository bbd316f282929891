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
