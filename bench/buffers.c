#include "buffers.h"

enum { PAGE = 4096 };

const char *const memory_names[] = {"alloc", "registered", "plain", NULL};

int memory_acquire(kvl_node *node, enum memory kind, size_t bytes, char **buffer)
{
	void *memory = NULL;
	int status = 0;

	if (kind == MEMORY_ALLOC)
		status = kvl_alloc(node, bytes, &memory);
	else if (posix_memalign(&memory, PAGE, bytes))
		status = kvi_fail_memory("the benchmark's buffers");
	else if (kind == MEMORY_REGISTERED)
		status = kvl_register(node, memory, bytes, 0);
	*buffer = memory;
	return status;
}

int memory_give_back(kvl_node *node, enum memory kind, char *buffer)
{
	if (kind == MEMORY_ALLOC)
		return kvl_free(node, buffer);
	return kind == MEMORY_REGISTERED ? kvl_unregister(node, buffer) : 0;
}

void memory_free(enum memory kind, char *buffer)
{
	if (kind != MEMORY_ALLOC)
		free(buffer);
}
