#pragma once

#include <stddef.h>

/* Reads the file's F32 array of that name and length. Exits, naming the file, if it can't. */
void safetensors_read(const char *path, const char *name, float *values, size_t count);
