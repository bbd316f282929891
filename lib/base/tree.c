#include "base/tree.h"

enum { MAX_HEIGHT = 96 }; /* 1.44 times the bits of an address */

/* The links from the root down to a node. */
struct trail {
	struct tree_node **links[MAX_HEIGHT];
	size_t length;
};

static unsigned height_of(const struct tree_node *node)
{
	return node ? node->height : 0;
}

static void measure(struct tree_node *node)
{
	node->height = 1 + max_u64(height_of(node->children[0]), height_of(node->children[1]));
}

/* Lifts the child on that side into its parent's place. */
static void rotate(struct tree_node **link, bool side)
{
	struct tree_node *parent = *link, *child = parent->children[side];

	parent->children[side] = child->children[!side];
	child->children[!side] = parent;
	measure(parent);
	measure(child);
	*link = child;
}

static void rebalance(struct trail *trail)
{
	while (trail->length) {
		struct tree_node **link = trail->links[--trail->length], *node = *link;
		bool side = height_of(node->children[1]) > height_of(node->children[0]);
		const struct tree_node *taller = node->children[side];

		measure(node);
		if (!taller || taller->height <= height_of(node->children[!side]) + 1)
			continue;
		if (height_of(taller->children[!side]) > height_of(taller->children[side]))
			rotate(&node->children[side], !side);
		rotate(link, side);
	}
}

static bool precedes(const struct tree *tree, const struct tree_node *a, const struct tree_node *b)
{
	if (a->key != b->key)
		return a->key < b->key;
	return tree->breaks_tie ? tree->breaks_tie(a, b) : (uintptr_t)a < (uintptr_t)b;
}

/* Gives the link that holds the node, or would. */
static struct tree_node **descend(struct tree *tree, const struct tree_node *node,
				  struct trail *trail)
{
	struct tree_node **link = &tree->root;

	trail->length = 0;
	for (struct tree_node *at; (at = *link) && at != node;) {
		trail->links[trail->length++] = link;
		link = &at->children[precedes(tree, at, node)];
	}
	return link;
}

void kvi_tree_insert(struct tree *tree, struct tree_node *node)
{
	struct trail trail;

	*node = (struct tree_node){.key = node->key, .height = 1};
	*descend(tree, node, &trail) = node;
	rebalance(&trail);
}

/* Puts the next node in order, which has no left child, in the place of the one at `link`. */
static void promote_successor(struct tree_node **link, struct tree_node *node, struct trail *trail)
{
	struct tree_node **below = &node->children[1];

	trail->links[trail->length++] = link;

	size_t first_below = trail->length;

	for (; (*below)->children[0]; below = &(*below)->children[0])
		trail->links[trail->length++] = below;

	struct tree_node *successor = *link = *below;

	*below = successor->children[1];
	memcpy(successor->children, node->children, sizeof(node->children));
	trail->links[first_below] = &successor->children[1];
}

void kvi_tree_remove(struct tree *tree, struct tree_node *node)
{
	struct trail trail;
	struct tree_node **link = descend(tree, node, &trail);

	if (node->children[1])
		promote_successor(link, node, &trail);
	else
		*link = node->children[0];
	rebalance(&trail);
}
