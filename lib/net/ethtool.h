/*
 * What an interface's driver tells. Sysfs would show the network namespace of whoever mounted it.
 */
#pragma once

#include "wire/link_info.h"

/* In Mb/s; 0 if unknown. */
uint32_t kvi_interface_megabits(const char *name);
/* Sets `driver` and `firmware`, as far as they are known. */
void kvi_interface_driver(const char *name, struct link_info *info);
