/*
 * A list of objects in the making. Each round takes a page from every lane, and keeps the names up
 * to where the first page with more behind it ends, since no lane can have another before that.
 */
#pragma once

#include "wire/object.h"

struct listing;

/* The prefix and the entries must outlast it. NULL when memory runs out. */
struct listing *kvi_listing_new(const char *prefix, const char *after,
				struct kvl_object_entry *entries, size_t room);
/* Harmless on NULL. */
void kvi_listing_free(struct listing *listing);

/* What to ask of each of so many lanes in the next round; no entries if the list is complete. */
uint64_t kvi_listing_page_entries(const struct listing *listing, unsigned lanes);
const char *kvi_listing_after(const struct listing *listing);

/* -EPROTO if the page makes no sense. Or -ENOMEM. */
int kvi_listing_add_page(struct listing *listing, const char *page, size_t bytes, bool has_more);
void kvi_listing_end_round(struct listing *listing);
size_t kvi_listing_count(const struct listing *listing);
