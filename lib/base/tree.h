/* An intrusive AVL tree, ordered by a number that several nodes may share. */
#pragma once

#include "base/util.h"

struct tree_node {
	struct tree_node *children[2];
	uint64_t key; /* the caller's; fixed while the node is in a tree */
	unsigned height;
};

/* All zeros is an empty one. */
struct tree {
	struct tree_node *root;
	/* Optional: whether `a` comes before `b`, which has the same key. By default, by address.
	 */
	bool (*breaks_tie)(const struct tree_node *a, const struct tree_node *b);
};

void kvi_tree_insert(struct tree *tree, struct tree_node *node);
/* The node must be in the tree. */
void kvi_tree_remove(struct tree *tree, struct tree_node *node);

/* A node with the least key that is `key` or more; NULL if there is none. */
static inline struct tree_node *tree_at_least(const struct tree *tree, uint64_t key)
{
	struct tree_node *found = NULL;

	for (struct tree_node *at = tree->root; at;) {
		if (at->key < key) {
			at = at->children[1];
		} else {
			found = at;
			at = at->children[0];
		}
	}
	return found;
}
