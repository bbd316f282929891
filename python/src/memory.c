/*
 * Registered memory that lives as long as Python has a view of it.
 *
 * kvl_close unmaps what kvl_alloc gave, so Python never sees those addresses. Where the memory is
 * shared with a server, Python gets a second mapping of the same pages, an alias, and ops on it are
 * given the library's address. When the node ends, a private copy takes the alias's place in one
 * step. Where nothing is shared, a mapping of our own that is registered is just as fast.
 *
 * A forked child would share an alias with its parent, so it gets a copy, made before the fork.
 *
 * A process can have only some 65,000 mappings, so arrays of about one size share one, in slots.
 */
#include "core.h"

#include <sys/mman.h>
#include <sys/queue.h>

enum {
	ALIGNMENT = 64,
	CLASSES_PER_DOUBLING = 8,
	MAX_SLOT_BYTES = 1 << 20, /* a larger array has a mapping to itself */
	CLASS_COUNT = 12 * CLASSES_PER_DOUBLING,
	MIN_SHARED_BYTES = 64 << 10,
	MAX_SHARED_BYTES = 8 << 20,
	SPARE_MAPPINGS = 16,
};

/* The sizes that round up to one size of slot. */
struct size_class {
	LIST_HEAD(, memory) open; /* with a free slot, of any node */
	size_t bytes;             /* of all its mappings */
};

/* One mapping. It lives as long as it has an array. */
struct memory {
	struct node *node;
	char *data; /* as Python sees it */
	size_t bytes;
	char *block; /* as the library does, if `data` is an alias */
	bool registered, detached;
	bool is_staging;              /* no child uses it, so none needs a copy */
	LIST_ENTRY(memory) fork_link; /* if it has a block */
	char *copy;                   /* for the child, during a fork */

	struct size_class *class; /* NULL for a large array */
	LIST_ENTRY(memory) link;
	bool open;
	size_t slot_bytes;
	uint32_t slots, touched, freed_count;
	uint32_t freed[]; /* slots below `touched` that are free again */
};

struct array {
	PyObject ob_base;
	struct memory *memory;
	char *data;
	size_t bytes;
};

static struct size_class classes[CLASS_COUNT];
static LIST_HEAD(, memory) all_aliases;
static char *spare_mappings;

static size_t page_size(void)
{
	return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t page_offset(const void *address)
{
	return (uintptr_t)address % page_size();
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

/* Detaching needs a few mappings for a moment, also when the program has used up the rest. */
static void hold_spare_mappings(void)
{
	if (spare_mappings)
		return;

	char *pages = map_private(SPARE_MAPPINGS * page_size());

	if (pages == MAP_FAILED)
		return;
	for (size_t i = 0; i < SPARE_MAPPINGS; i++)
		mprotect(pages + i * page_size(), page_size(), i % 2 ? PROT_READ : PROT_NONE);
	spare_mappings = pages;
}

static void release_spare_mappings(void)
{
	if (spare_mappings)
		munmap(spare_mappings, SPARE_MAPPINGS * page_size());
	spare_mappings = NULL;
}

/* With no room for a whole copy. A thread that reads meanwhile may see zeros for a moment. */
static bool detach_in_pieces(const struct memory *memory)
{
	static char piece[256 << 10]; /* a whole number of pages of any size */
	char *end = memory->data + memory->bytes;

	for (char *at = memory->data - page_offset(memory->data); at < end; at += sizeof(piece)) {
		size_t bytes = Py_MIN((size_t)(end - at), sizeof(piece));

		memcpy(piece, at, bytes);
		if (mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
			 -1, 0) == MAP_FAILED)
			return false;
		memcpy(at, piece, bytes);
	}
	return true;
}

static size_t mapped_bytes(const struct memory *memory)
{
	return page_offset(memory->data) + memory->bytes;
}

static void make_copy(struct memory *memory)
{
	if (memory->copy)
		return;

	char *copy = map_private(mapped_bytes(memory));

	if (copy == MAP_FAILED)
		return;
	madvise(copy, mapped_bytes(memory), MADV_HUGEPAGE);
	memcpy(copy + page_offset(memory->data), memory->data, memory->bytes);
	memory->copy = copy;
}

static void drop_copy(struct memory *memory)
{
	if (memory->copy)
		munmap(memory->copy, mapped_bytes(memory));
	memory->copy = NULL;
}

/* Puts a private copy in the alias's place. */
static void detach(struct memory *memory)
{
	size_t length = mapped_bytes(memory);

	if (memory->detached)
		return;
	memory->detached = true;
	make_copy(memory);
	if (memory->copy && mremap(memory->copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED,
				   memory->data - page_offset(memory->data)) != MAP_FAILED) {
		memory->copy = NULL;
		return;
	}
	drop_copy(memory);
	if (!detach_in_pieces(memory))
		fprintf(stderr,
			"kvlane: out of memory; %zu bytes of arrays from Node.zeros lose their "
			"contents\n",
			memory->bytes);
}

/* Also when the job fails, since a server that was stopped may wake and write the shared pages. */
void memory_detach_all(struct node *node)
{
	release_spare_mappings();
	for (size_t i = 0; i < node->alias_count; i++) {
		drop_copy(node->aliases[i]); /* of another thread's fork, and so out of date */
		detach(node->aliases[i]);
	}
	hold_spare_mappings(); /* for other nodes */
}

static PyObject *for_each_inherited(void (*action)(struct memory *))
{
	for (struct memory *each = LIST_FIRST(&all_aliases); each;
	     each = LIST_NEXT(each, fork_link))
		if (!each->is_staging && !each->detached)
			action(each);
	Py_RETURN_NONE;
}

PyObject *memory_before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
	return for_each_inherited(make_copy);
}

PyObject *memory_after_fork_in_parent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
	return for_each_inherited(drop_copy);
}

PyObject *memory_after_fork_in_child(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
	release_spare_mappings();
	return for_each_inherited(detach);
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

	if (node->shares_memory) {
		hold_spare_mappings();
		WITHOUT_GIL(status = map_alias(memory, node->handle, &error));
	}
	if (!status && !error && !memory->data) {
		node->shares_memory = false;
		WITHOUT_GIL(status = map_registered(memory, node->handle, &error));
	}
	if (memory->block)
		LIST_INSERT_HEAD(&all_aliases, memory, fork_link);
	if (memory->block && !list_alias(node, memory))
		error = ENOMEM;
	if (status)
		node_fail(node, status, kvl_error());
	else if (error)
		fail(-error, "can't map %zu bytes for an array: %s", memory->bytes,
		     strerror(error));
	return status || error;
}

static void set_open(struct memory *memory, bool open)
{
	if (open && !memory->open)
		LIST_INSERT_HEAD(&memory->class->open, memory, link);
	else if (!open && memory->open)
		LIST_REMOVE(memory, link);
	memory->open = open;
}

/* A pending op holds a view, so the library is done with the memory. */
static void memory_free(struct memory *memory)
{
	struct node *node = memory->node;
	size_t slack = page_offset(memory->data);

	set_open(memory, false);
	if (memory->class)
		memory->class->bytes -= memory->bytes;
	if (memory->block) {
		unlist_alias(node, memory);
		LIST_REMOVE(memory, fork_link);
		drop_copy(memory);
	}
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
	PyMem_Free(memory);
}

/* A class grows by a quarter at a time, so its mappings are few and little of them is idle. */
static struct memory *memory_new(struct node *node, struct size_class *class, size_t slot_bytes,
				 bool is_staging)
{
	size_t wanted =
		class ? Py_MIN(Py_MAX(class->bytes / 4, MIN_SHARED_BYTES), MAX_SHARED_BYTES) : 0;
	size_t slots = Py_MAX(wanted / slot_bytes, 1);
	struct memory *memory = PyMem_Malloc(sizeof(*memory) + slots * sizeof(memory->freed[0]));

	if (!memory) {
		PyErr_NoMemory();
		return NULL;
	}
	Py_INCREF((PyObject *)node);
	*memory = (struct memory){.node = node,
				  .bytes = slots * slot_bytes,
				  .is_staging = is_staging,
				  .class = class,
				  .slot_bytes = slot_bytes,
				  .slots = (uint32_t)slots};
	if (class)
		class->bytes += memory->bytes;
	if (!map(node, memory))
		return memory;
	memory_free(memory);
	return NULL;
}

/* Finds or makes a mapping with a free slot for so many bytes. */
static struct memory *memory_for(struct node *node, size_t bytes, bool is_staging)
{
	size_t units = bytes ? (bytes - 1) / ALIGNMENT : 0, doublings = 0;

	if (bytes > MAX_SLOT_BYTES)
		return memory_new(node, NULL, bytes, is_staging);
	for (; units / CLASSES_PER_DOUBLING > 1; units /= 2)
		doublings++;

	struct size_class *class = &classes[doublings * CLASSES_PER_DOUBLING + units];

	for (struct memory *memory = LIST_FIRST(&class->open), *next; memory; memory = next) {
		if (memory->node == node && memory->is_staging == is_staging)
			return memory;
		next = LIST_NEXT(memory, link);
		if (!memory->node->handle)
			set_open(memory, false);
	}
	return memory_new(node, class, (units + 1) * ALIGNMENT << doublings, is_staging);
}

static char *take_slot(struct memory *memory)
{
	bool used = memory->freed_count;
	uint32_t index = used ? memory->freed[--memory->freed_count] : memory->touched++;
	char *slot = memory->data + index * memory->slot_bytes;

	set_open(memory, memory->freed_count || memory->touched < memory->slots);
	return used ? memset(slot, 0, memory->slot_bytes) : slot;
}

static void give_slot(struct memory *memory, const char *slot)
{
	memory->freed[memory->freed_count++] = (size_t)(slot - memory->data) / memory->slot_bytes;
	if (memory->freed_count == memory->touched)
		memory_free(memory);
	else
		set_open(memory, true);
}

PyObject *node_allocate(struct node *node, PyObject *args)
{
	PyObject *size;
	int is_staging;
	uint64_t bytes;

	if (!PyArg_ParseTuple(args, "Op", &size, &is_staging) ||
	    to_uint64(size, "the array's size in bytes", &bytes))
		return NULL;

	struct array *array = (struct array *)PyType_GenericAlloc(memory_type, 0);

	if (array && !node_enter(node)) {
		array->bytes = bytes;
		array->memory = memory_for(node, bytes, is_staging);
		if (array->memory)
			array->data = take_slot(array->memory);
		node_leave(node);
	}
	if (array && !array->memory)
		Py_CLEAR(array);
	return (PyObject *)array;
}

static void array_dealloc(struct array *array)
{
	if (array->memory)
		give_slot(array->memory, array->data);
	free_object(array);
}

static int array_get_buffer(PyObject *self, Py_buffer *buffer, int flags)
{
	const struct array *array = (struct array *)self;

	return PyBuffer_FillInfo(buffer, self, array->data, (Py_ssize_t)array->bytes, 0, flags);
}

static PyType_Slot memory_slots[] = {
	{Py_tp_new, refuse_new},
	{Py_tp_dealloc, array_dealloc},
	{Py_bf_getbuffer, array_get_buffer},
	{0},
};

PyType_Spec memory_type_spec = {TYPE("Memory", struct array), .slots = memory_slots};
