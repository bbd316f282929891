/*
 * Registered memory that lives as long as Python has a view of it.
 *
 * kvl_close unmaps what kvl_alloc gave, so Python never sees those addresses. Where the memory is
 * shared with a server, Python gets a second mapping of the same pages, an alias, and ops on it are
 * given the library's address. When the node ends, a private copy takes the alias's place in one
 * step. Where nothing is shared, a mapping of our own that is registered is just as fast.
 */
#include "core.h"

#include <sys/mman.h>

struct memory {
	PyObject ob_base;
	struct node *node;
	char *data; /* as Python sees it */
	size_t bytes;
	char *block; /* as the library does, if `data` is an alias */
	bool registered, detached;
};

static const char registration[] = "kvlane.registration";

static size_t page_offset(const void *address)
{
	return (uintptr_t)address % (size_t)sysconf(_SC_PAGESIZE);
}

static void *map_private(size_t bytes)
{
	return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* The index of the first alias that ends after `address`. */
static size_t search(const struct node *node, const void *address)
{
	size_t low = 0, high = node->alias_count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;
		const struct memory *memory = node->aliases[middle];

		if ((uintptr_t)memory->data + memory->bytes <= (uintptr_t)address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

void *memory_address(const struct node *node, const struct view *view)
{
	size_t index = search(node, view->data);

	if (index == node->alias_count)
		return view->data;

	const struct memory *memory = node->aliases[index];
	size_t offset = (uintptr_t)view->data - (uintptr_t)memory->data;

	return offset < memory->bytes && view->bytes <= memory->bytes - offset
		       ? memory->block + offset
		       : view->data;
}

static bool list_alias(struct node *node, struct memory *memory)
{
	if (node->alias_count == node->alias_capacity) {
		size_t capacity = 2 * node->alias_capacity + 16;
		void *aliases = PyMem_Realloc(node->aliases, capacity * sizeof(struct memory *));

		if (!aliases)
			return false;
		node->aliases = aliases;
		node->alias_capacity = capacity;
	}

	size_t index = search(node, memory->data);

	memmove(&node->aliases[index + 1], &node->aliases[index],
		(node->alias_count++ - index) * sizeof(struct memory *));
	node->aliases[index] = memory;
	return true;
}

static void unlist_alias(struct node *node, const struct memory *memory)
{
	size_t index = search(node, memory->data);

	if (index < node->alias_count && node->aliases[index] == memory)
		memmove(&node->aliases[index], &node->aliases[index + 1],
			(--node->alias_count - index) * sizeof(struct memory *));
}

static bool detach(struct memory *memory)
{
	size_t slack = page_offset(memory->data), length = slack + memory->bytes;
	char *copy = map_private(length);

	if (copy == MAP_FAILED)
		return false;
	memcpy(copy + slack, memory->data, memory->bytes);
	if (mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, memory->data - slack) !=
	    MAP_FAILED)
		return true;
	munmap(copy, length);
	return false;
}

/* Also when the job fails, since a server that was stopped may wake and write the shared pages. */
void memory_detach_all(struct node *node)
{
	for (size_t i = 0; i < node->alias_count; i++) {
		struct memory *memory = node->aliases[i];

		if (!memory->detached && !detach(memory))
			fprintf(stderr,
				"kvlane: out of memory; an array of %zu bytes from Node.zeros "
				"loses its contents\n",
				memory->bytes);
		memory->detached = true;
	}
}

/* Leaves `data` NULL if the library's memory is private, as when its server is in this process. */
static int map_alias(struct memory *memory, kvl_node *handle, int *error)
{
	void *block;
	int status = kvl_alloc(handle, memory->bytes, &block);

	if (status)
		return status;

	size_t slack = page_offset(block), length = slack + memory->bytes;
	char *alias = mremap((char *)block - slack, 0, length, MREMAP_MAYMOVE);

	if (alias == MAP_FAILED) {
		*error = errno == EINVAL ? 0 : errno;
		return kvl_free(handle, block);
	}
	madvise(alias, length, MADV_DOFORK); /* a child that touched it would crash otherwise */
	memory->block = block;
	memory->data = memset(alias + slack, 0, memory->bytes);
	return 0;
}

static int map_registered(struct memory *memory, kvl_node *handle, int *error)
{
	char *data = map_private(memory->bytes);

	if (data == MAP_FAILED) {
		*error = errno;
		return 0;
	}
	madvise(data, memory->bytes, MADV_HUGEPAGE);
	memory->data = data;

	int status = kvl_register(handle, data, memory->bytes, 0);

	memory->registered = !status;
	return status;
}

static int map(struct node *node, struct memory *memory)
{
	int status = 0, error = 0;

	if (node_enter(node))
		return -1;
	if (node->shares_memory)
		WITHOUT_GIL(status = map_alias(memory, node->handle, &error));
	if (!status && !error && !memory->data) {
		node->shares_memory = false;
		WITHOUT_GIL(status = map_registered(memory, node->handle, &error));
	}
	node_leave(node);
	if (memory->block && !list_alias(node, memory))
		error = ENOMEM;
	if (status)
		node_fail(node, status, kvl_error());
	else if (error)
		fail(-error, "can't map %zu bytes for an array: %s", memory->bytes,
		     strerror(error));
	return status || error;
}

PyObject *node_allocate(struct node *node, PyObject *size)
{
	uint64_t bytes;

	if (to_uint64(size, "the array's size in bytes", &bytes))
		return NULL;

	struct memory *memory = (struct memory *)memory_type.tp_alloc(&memory_type, 0);

	if (!memory)
		return NULL;
	Py_INCREF(node);
	memory->node = node;
	memory->bytes = bytes;
	if (map(node, memory))
		Py_CLEAR(memory);
	return (PyObject *)memory;
}

/* A pending op holds a view, so the library is done with the memory. */
static void memory_dealloc(struct memory *memory)
{
	struct node *node = memory->node;
	size_t slack = page_offset(memory->data);

	if (memory->block)
		unlist_alias(node, memory);
	if (node->handle && node->generation == fork_generation) {
		node->calls++;
		WITHOUT_GIL(memory->registered ? kvl_unregister(node->handle, memory->data)
					       : kvl_free(node->handle, memory->block));
		node_leave(node);
	}
	/* What is registered must stay mapped through a kvl_close that has begun. */
	if (memory->data && (!memory->registered || node->handle || node->closed))
		munmap(memory->data - slack, slack + memory->bytes);
	Py_DECREF(node);
	Py_TYPE(memory)->tp_free(memory);
}

static int memory_get_buffer(PyObject *self, Py_buffer *buffer, int flags)
{
	const struct memory *memory = (struct memory *)self;

	return PyBuffer_FillInfo(buffer, self, memory->data, (Py_ssize_t)memory->bytes, 0, flags);
}

static PyBufferProcs memory_buffer = {.bf_getbuffer = memory_get_buffer};

PyTypeObject memory_type = {TYPE("Memory", struct memory, memory_dealloc),
			    .tp_as_buffer = &memory_buffer};

static void free_view(PyObject *holder)
{
	struct view *view = PyCapsule_GetPointer(holder, registration);

	view_close(view);
	PyMem_Free(view);
}

static PyObject *hold(PyObject *array, struct view **view)
{
	static const struct subject subject = {.argument = "the array"};

	*view = PyMem_Calloc(1, sizeof(**view));
	if (!*view)
		return PyErr_NoMemory();

	PyObject *holder = PyCapsule_New(*view, registration, free_view);

	if (!holder)
		PyMem_Free(*view);
	else if (view_open(*view, array, false, &subject))
		Py_CLEAR(holder);
	return holder;
}

static PyObject *set_registered(struct node *node, PyObject *array, bool wanted)
{
	struct view *view;
	PyObject *holder = hold(array, &view), *result = NULL;
	PyObject *address = holder ? PyLong_FromVoidPtr(view->data) : NULL;
	int status;

	if (address && !node_enter(node)) {
		void *data = memory_address(node, view);

		if (!wanted && PyDict_Contains(node->registered, address) != 1) {
			node_leave(node);
			fail(-EINVAL, "the array was not given to this node's register");
		} else {
			WITHOUT_GIL(
				status = wanted ? kvl_register(node->handle, data, view->bytes, 0)
						: kvl_unregister(node->handle, data));
			result = node_finish(node, status);
		}
	}
	if (result && (wanted ? PyDict_SetItem(node->registered, address, holder)
			      : PyDict_DelItem(node->registered, address)))
		Py_CLEAR(result);
	Py_XDECREF(address);
	Py_XDECREF(holder);
	return result;
}

PyObject *node_register(struct node *node, PyObject *array)
{
	return set_registered(node, array, true);
}

PyObject *node_unregister(struct node *node, PyObject *array)
{
	return set_registered(node, array, false);
}
