/* A server's base: the last file in which it saved all that it has. Changes are saved beside it. */
#pragma once

#include "checkpoint/checkpoint.h"

/* All zeros is none. */
struct base {
	struct saved_file file;
	struct file_version verified; /* the file, as it was when its checksum was found right */
};

struct base kvi_base_of(const struct saved_file *written);

/*
 * Links it into the draft, from the generation before. False if that hasn't got it, if it is
 * damaged, or if the file system has no hard links. It is read once, and again only if written to.
 */
bool kvi_base_link(struct base *base, const struct draft *draft);
