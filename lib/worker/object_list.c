#include "worker/object_list.h"

#include "base/array.h"
#include "base/error.h"

struct listing {
	const char *prefix;
	char after[KVL_OBJECT_NAME_MAX + 1];
	struct kvl_object_entry *entries;
	size_t count, room;
	bool has_ended;

	/* Of this round. */
	struct kvl_object_entry *found;
	size_t found_count, found_capacity;
	char bound[KVL_OBJECT_NAME_MAX + 1]; /* empty while no page has more behind it */
};

struct listing *kvi_listing_new(const char *prefix, const char *after,
				struct kvl_object_entry *entries, size_t room)
{
	struct listing *listing = malloc(sizeof(*listing));

	if (listing) {
		*listing = (struct listing){.prefix = prefix, .entries = entries, .room = room};
		kvi_text_copy(listing->after, sizeof(listing->after), after);
	}
	return listing;
}

void kvi_listing_free(struct listing *listing)
{
	if (!listing)
		return;
	free(listing->found);
	free(listing);
}

/* Names are spread by their hashes, so twice a lane's share seldom falls short. */
uint64_t kvi_listing_page_entries(const struct listing *listing, unsigned lanes)
{
	uint64_t wanted = listing->has_ended ? 0 : listing->room - listing->count;

	return min_u64(min_u64(wanted, wanted / lanes * 2 + 16), UINT32_MAX);
}

const char *kvi_listing_after(const struct listing *listing)
{
	return listing->after;
}

size_t kvi_listing_count(const struct listing *listing)
{
	return listing->count;
}

/* Returns how many bytes it took, or 0. */
static size_t read_entry(const char *from, size_t bytes, struct kvl_object_entry *read)
{
	struct object_entry entry;

	if (bytes < sizeof(entry))
		return 0;
	memcpy(&entry, from, sizeof(entry));
	*read = (struct kvl_object_entry){.info = {entry.version, entry.bytes}};
	if (bytes - sizeof(entry) < entry.name_bytes ||
	    !kvi_object_name_read(read->name, from + sizeof(entry), entry.name_bytes))
		return 0;
	return sizeof(entry) + entry.name_bytes;
}

int kvi_listing_add_page(struct listing *listing, const char *page, size_t bytes, bool has_more)
{
	size_t first = listing->found_count;

	for (size_t at = 0, taken; at < bytes; at += taken, listing->found_count++) {
		if (!array_reserve(listing->found, listing->found_capacity,
				   listing->found_count + 1))
			return kvi_fail_memory("a list");

		struct kvl_object_entry *entry = &listing->found[listing->found_count];

		taken = read_entry(page + at, bytes - at, entry);
		if (!taken || strcmp(entry->name, at ? entry[-1].name : listing->after) <= 0 ||
		    strncmp(entry->name, listing->prefix, strlen(listing->prefix)) != 0)
			return kvi_fail(-EPROTO, "a server's page has a name out of place");
	}
	if (!has_more)
		return 0;
	if (listing->found_count == first)
		return kvi_fail(-EPROTO, "a server's page is empty, and yet not its last");

	const char *last = listing->found[listing->found_count - 1].name;

	if (!listing->bound[0] || strcmp(last, listing->bound) < 0)
		kvi_text_copy(listing->bound, sizeof(listing->bound), last);
	return 0;
}

static int compare_names(const void *left, const void *right)
{
	const struct kvl_object_entry *a = left, *b = right;

	return strcmp(a->name, b->name);
}

void kvi_listing_end_round(struct listing *listing)
{
	if (listing->found_count)
		qsort(listing->found, listing->found_count, sizeof(*listing->found), compare_names);
	for (size_t i = 0; i < listing->found_count && listing->count < listing->room; i++) {
		if (listing->bound[0] && strcmp(listing->found[i].name, listing->bound) > 0)
			break;
		listing->entries[listing->count++] = listing->found[i];
	}
	listing->has_ended = !listing->bound[0];
	memcpy(listing->after, listing->bound, sizeof(listing->after));
	listing->bound[0] = '\0';
	listing->found_count = 0;
}
