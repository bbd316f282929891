/* Device memory, and pinned host memory. */
#include <stdio.h>

#include "internal.h"

struct range {
	struct list node;
	uintptr_t start;
	size_t bytes;
	cu_context context;

	/* Of pinned memory. */
	unsigned flags, copies;
	char mapping[96];
};

static struct list allocations = {&allocations, &allocations}, pins = {&pins, &pins};
static _Atomic bool adopts_host_memory;

static struct range *find_overlap(const struct list *ranges, uintptr_t start, size_t bytes)
{
	list_for_each(struct range, range, ranges, node)
		if (start < range->start + range->bytes && range->start < start + bytes)
			return range;
	return NULL;
}

static struct range *find(const struct list *ranges, uintptr_t start, size_t bytes)
{
	struct range *range = find_overlap(ranges, start, 1);

	return range && bytes <= range->start + range->bytes - start ? range : NULL;
}

/* NULL unless all of it is one device's memory. */
static cu_context owner_of(cu_address address, size_t bytes)
{
	const struct range *range = find(&allocations, address, bytes);

	if (range)
		return range->context;
	return adopts_host_memory && address & STAND_IN_DEVICE_BIT ? driver.contexts : NULL;
}

char *device_memory(cu_address address, size_t bytes)
{
	if (owner_of(address, bytes) != current_context())
		violation("%zu bytes at %#llx are not memory of the current device", bytes,
			  address);
	return (char *)(uintptr_t)(address & ~STAND_IN_DEVICE_BIT);
}

unsigned *pinned_memory(const void *start, size_t bytes)
{
	struct range *range = find(&pins, (uintptr_t)start, bytes);

	if (!range || (!(range->flags & CU_PIN_PORTABLE) && range->context != current_context()))
		violation("an asynchronous copy would block: its host memory isn't pinned for this "
			  "context");
	return &range->copies;
}

cu_result cuda_stand_in_adopt_host_memory(void)
{
	adopts_host_memory = true;
	return CU_OK;
}

cu_result cuPointerGetAttributes(unsigned count, unsigned *questions, void **answers,
				 cu_address address)
{
	BEGIN_CALL(0);

	const struct range *pin = find(&pins, address, 1);
	cu_context context = pin ? pin->context : owner_of(address, 1);

	for (unsigned i = 0; context && i < count; i++) {
		if (questions[i] == CU_ASK_MEMORY_TYPE)
			*(unsigned *)answers[i] = pin ? CU_HOST_MEMORY : CU_DEVICE_MEMORY;
		else if (questions[i] == CU_ASK_DEVICE)
			*(int *)answers[i] = (int)(context - driver.contexts);
		else
			violation("attribute %u of a pointer isn't modelled", questions[i]);
	}
	return end_call(CU_OK);
}

cu_result cuMemAlloc_v2(cu_address *address, size_t bytes)
{
	BEGIN_CALL(NEEDS_CONTEXT | SPOILS_CAPTURE);

	struct range *range = bytes ? calloc(1, sizeof(*range) + bytes) : NULL;

	if (!range)
		return end_call(bytes ? CU_OUT_OF_MEMORY : CU_INVALID_VALUE);
	*address = (uintptr_t)(range + 1) | STAND_IN_DEVICE_BIT;
	*range = (struct range){.start = *address, .bytes = bytes, .context = current_context()};
	list_append(&allocations, &range->node);
	return end_call(CU_OK);
}

cu_result cuMemFree_v2(cu_address address)
{
	BEGIN_CALL(NEEDS_CONTEXT | SPOILS_CAPTURE);

	struct range *range = find(&allocations, address, 1);

	if (!range || range->start != address)
		return end_call(CU_INVALID_VALUE);
	finish_context(range->context);
	list_remove(&range->node);
	free(range);
	return end_call(CU_OK);
}

cu_result cuMemcpyHtoD_v2(cu_address to, const void *from, size_t bytes)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	finish_stream(&current_context()->legacy);
	memcpy(device_memory(to, bytes), from, bytes);
	return end_call(CU_OK);
}

cu_result cuMemcpyDtoH_v2(void *to, cu_address from, size_t bytes)
{
	BEGIN_CALL(NEEDS_CONTEXT);
	finish_stream(&current_context()->legacy);
	memcpy(to, device_memory(from, bytes), bytes);
	return end_call(CU_OK);
}

/* Whether the mapping at an address is shared, and of which file. Empty if there is none. */
static void describe_mapping(uintptr_t address, char *text, size_t size)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char *line = NULL, access[8], device[16], inode[32];
	size_t room = 0;

	if (!maps)
		violation("can't read /proc/self/maps");
	text[0] = '\0';
	while (!text[0] && getline(&line, &room, maps) > 0) {
		char *rest;
		uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);

		if (start <= address && address < end &&
		    sscanf(rest, "%7s %*s %15s %31s", access, device, inode) == 3)
			snprintf(text, size, "%s %s %s", access, device, inode);
	}
	free(line);
	fclose(maps);
}

cu_result cuMemHostRegister_v2(void *start, size_t bytes, unsigned flags)
{
	BEGIN_CALL(NEEDS_CONTEXT | SPOILS_CAPTURE);
	if (find_overlap(&pins, (uintptr_t)start, bytes))
		return end_call(CU_ALREADY_PINNED);
	if (driver.counts.pinned_bytes + bytes > driver.pin_limit)
		return end_call(CU_OUT_OF_MEMORY);

	struct range *range = new_object(sizeof(*range), &driver.counts.pins);

	*range = (struct range){.start = (uintptr_t)start,
				.bytes = bytes,
				.context = current_context(),
				.flags = flags};
	describe_mapping(range->start, range->mapping, sizeof(range->mapping));
	driver.counts.pinned_bytes += bytes;
	list_append(&pins, &range->node);
	return end_call(CU_OK);
}

cu_result cuMemHostUnregister(void *start)
{
	BEGIN_CALL(NEEDS_CONTEXT | SPOILS_CAPTURE);

	struct range *range = find(&pins, (uintptr_t)start, 1);
	char mapping[sizeof(range->mapping)];

	if (!range || range->start != (uintptr_t)start)
		violation("memory is unpinned that wasn't pinned");
	if (range->copies)
		violation("memory is unpinned with %u copies in flight", range->copies);
	describe_mapping(range->start, mapping, sizeof(mapping));
	if (strcmp(mapping, range->mapping) != 0)
		violation("memory was unmapped, or mapped again, while it was pinned");
	driver.counts.pinned_bytes -= range->bytes;
	list_remove(&range->node);
	free_object(range, range->context, &driver.counts.pins);
	return end_call(CU_OK);
}

cu_result cuMemHostGetDevicePointer_v2(cu_address *address, void *start, unsigned flags)
{
	BEGIN_CALL(NEEDS_CONTEXT);

	const struct range *range = find(&pins, (uintptr_t)start, 1);

	*address = (uintptr_t)start;
	return end_call(range && range->flags & CU_PIN_MAPPED && !flags ? CU_OK : CU_INVALID_VALUE);
}
