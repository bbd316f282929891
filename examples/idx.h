/* Labelled images in MNIST's IDX files. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { CLASSES = 10 };

struct dataset {
	size_t count, pixels; /* of images, and in each; neither is 0 */
	uint8_t *images;
	uint8_t *labels; /* each below CLASSES */
};

/*
 * Reads FOLDER/SET-images-idx3-ubyte and FOLDER/SET-labels-idx1-ubyte, each with or without .gz.
 * The images must have that many pixels, unless it is 0. Exits, naming the file, if one is bad.
 */
struct dataset dataset_read(const char *folder, const char *set, size_t pixels);
void dataset_free(struct dataset *data);
