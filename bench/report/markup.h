/* Text and figures as HTML and SVG take them. Write errors are left to the stream's ferror. */
#pragma once

#include <stdio.h>

#include "stats.h"

/* The format's own text and all that it formats are escaped: none of it can become markup. */
void put_text(FILE *out, const char *format, ...) PRINTF_LIKE(2, 3);
/* <tag>text</tag>. `tag` is ours, and may have attributes. */
void put_element(FILE *out, const char *tag, const char *format, ...) PRINTF_LIKE(3, 4);
/* Says "emulated", if the row or series is. */
void put_emulated_tag(FILE *out, const json_t *object);
/* A table's cell, which says so if the row's data was wrong. */
void put_figure(FILE *out, const json_t *row, const char *classes, const char *figure);

/* A run's number, from 1, if there are several. */
struct cell run_suffix(const json_t *runs, size_t run);

struct cell show_size(double bytes);
struct cell show_time(double microseconds);
struct cell show_count(double count);
/* "10.0 GB/s" gives "10 GB/s". */
struct cell without_zeros(struct cell cell);
