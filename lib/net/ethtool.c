#include "net/ethtool.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/text.h"

static bool ask(const char *interface, void *command)
{
	struct ifreq request = {.ifr_data = command};
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return false;
	kvi_text_copy(request.ifr_name, sizeof(request.ifr_name), interface);

	bool answered = ioctl(fd, SIOCETHTOOL, &request) == 0;

	close(fd);
	return answered;
}

uint32_t kvi_interface_megabits(const char *name)
{
	struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};

	if (!ask(name, &settings))
		return 0;

	uint32_t megabits = (uint32_t)settings.speed_hi << 16 | settings.speed;

	return megabits == (uint32_t)SPEED_UNKNOWN ? 0 : megabits;
}

void kvi_interface_driver(const char *name, struct link_info *info)
{
	struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};

	if (!ask(name, &driver))
		return;
	snprintf(info->driver, sizeof(info->driver), "%.31s %.31s", driver.driver, driver.version);
	if (strcmp(driver.fw_version, "N/A") != 0)
		snprintf(info->firmware, sizeof(info->firmware), "%.31s", driver.fw_version);
}
