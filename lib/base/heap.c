#include "base/heap.h"

static struct heap_entry *meld(struct heap_entry *a, struct heap_entry *b)
{
	if (!a || !b)
		return a ? a : b;

	struct heap_entry *parent = heap_precedes(b, a) ? b : a;
	struct heap_entry *child = parent == a ? b : a;

	child->sibling = parent->child;
	parent->child = child;
	return parent;
}

void kvi_heap_push(struct heap *heap, struct heap_entry *entry)
{
	entry->child = entry->sibling = NULL;
	heap->top = meld(heap->top, entry);
}

struct heap_entry *kvi_heap_pop(struct heap *heap)
{
	struct heap_entry *top = heap->top;
	struct heap_entry *pairs = NULL;

	for (struct heap_entry *first = top->child, *rest; first; first = rest) {
		struct heap_entry *second = first->sibling;

		rest = second ? second->sibling : NULL;
		first = meld(first, second);
		first->sibling = pairs;
		pairs = first;
	}
	heap->top = NULL;
	for (struct heap_entry *rest; pairs; pairs = rest) {
		rest = pairs->sibling;
		heap->top = meld(heap->top, pairs);
	}
	return top;
}
