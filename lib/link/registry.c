/*
 * A poll group's registered memory. Its devices are opened by the links that need them, at any
 * time, so it remembers every region, for the devices that come later.
 *
 * Registrations share `nics_lock`, so that a slow one holds up no other. Only the poll group's
 * owner adds a NIC, so it reads them with no lock.
 */
#include "link/driver.h"

/* The rings of a role get a quarter of the limit, and so do its pools. */
uint64_t kvi_poll_group_memlock(const struct poll_group *group)
{
	return kvi_memlock_limit() / 4 / (group->siblings + 1);
}

uint64_t kvi_poll_group_pool_limit(const struct poll_group *group, bool may_get_nic)
{
	return group->registry.nic_count || may_get_nic ? kvi_poll_group_memlock(group)
							: UINT64_MAX;
}

bool kvi_poll_group_nic_cpus(struct poll_group *group, cpu_set_t *cpus)
{
	struct registry *registry = &group->registry;
	unsigned in_use = 0;
	bool agree = true;

	CPU_ZERO(cpus);
	pthread_rwlock_rdlock(&registry->nics_lock);
	for (unsigned i = 0; i < registry->nic_count; i++) {
		const struct link_nic *nic = registry->nics[i];

		if (!nic->caught_up)
			continue;
		if (!in_use++)
			*cpus = nic->cpus;
		agree = agree && CPU_EQUAL(cpus, &nic->cpus);
	}
	pthread_rwlock_unlock(&registry->nics_lock);
	return agree && CPU_COUNT(cpus);
}

static int register_with(struct link_nic *nic, struct region *region)
{
	kvi_region_prepare_to_pin(region);

	int status = nic->ops->register_region(nic, region, region->access);

	/* Constants and read-only files can still be sent. */
	if (status == -EFAULT && region->access == REGION_ALL_ACCESS) {
		region->access = REGION_REMOTE_READ;
		status = nic->ops->register_region(nic, region, region->access);
	}
	return status;
}

int kvi_poll_group_register(struct poll_group *group, struct region *region, unsigned access)
{
	struct registry *registry = &group->registry;
	int status = 0;

	region->access = access;
	pthread_rwlock_rdlock(&registry->nics_lock);
	pthread_mutex_lock(&registry->regions_lock);
	list_append(&registry->regions, &region->registry_node);
	pthread_mutex_unlock(&registry->regions_lock);
	for (unsigned i = 0; !status && i < registry->nic_count; i++)
		if (registry->nics[i]->caught_up)
			status = register_with(registry->nics[i], region);
	pthread_rwlock_unlock(&registry->nics_lock);
	return status;
}

void kvi_poll_group_deregister(struct poll_group *group, struct region *region)
{
	struct registry *registry = &group->registry;

	if (!region->access)
		return;
	pthread_rwlock_rdlock(&registry->nics_lock);
	pthread_mutex_lock(&registry->regions_lock);
	list_remove(&region->registry_node);
	pthread_mutex_unlock(&registry->regions_lock);
	for (unsigned i = 0; i < registry->nic_count; i++)
		if (region->mrs[i].mr)
			registry->nics[i]->ops->deregister_region(registry->nics[i], region);
	region->access = 0;
	pthread_rwlock_unlock(&registry->nics_lock);
}

void kvi_poll_group_add_nic(struct poll_group *group, struct link_nic *nic)
{
	struct registry *registry = &group->registry;

	pthread_rwlock_wrlock(&registry->nics_lock);
	nic->index = registry->nic_count++;
	registry->nics[nic->index] = nic;
	pthread_rwlock_unlock(&registry->nics_lock);
}

void kvi_poll_group_catch_up(struct poll_group *group, struct link_nic *nic)
{
	struct registry *registry = &group->registry;
	bool refused = false;

	if (nic->caught_up)
		return;
	pthread_rwlock_wrlock(&registry->nics_lock);
	nic->caught_up = true;
	list_for_each(struct region, region, &registry->regions, registry_node)
		refused |= register_with(nic, region) != 0;
	pthread_rwlock_unlock(&registry->nics_lock);
	if (refused)
		kvi_log(group->logger, LOG_WARN,
			"%s. Until then this memory is copied by the CPUs, where it could go "
			"one-sided",
			kvl_error());
}
