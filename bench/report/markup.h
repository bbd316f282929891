/* Text and figures as HTML and SVG take them. Write errors are left to the stream's ferror. */
#pragma once

#include "stats.h"
#include "support/json.h"

/* The format's own text and all that it formats are escaped: none of it can become markup. */
void put_text(FILE *out, const char *format, ...) PRINTF_LIKE(2, 3);
/* <tag>text</tag>. `tag` is ours, and may have attributes. */
void put_element(FILE *out, const char *tag, const char *format, ...) PRINTF_LIKE(3, 4);
/* Says "emulated", if the row or series is. */
void put_emulated_tag(FILE *out, const json_t *object);
/* A table's cell, which says so if the row's data was wrong. */
void put_figure(FILE *out, const json_t *row, const char *classes, const char *figure);

/* A run's number, from 1, if there are several. */
struct phrase run_suffix(const json_t *runs, size_t run);

struct phrase show_size(double bytes);
struct phrase show_time(double microseconds);
struct phrase show_count(double count);
/* "10.0 GB/s" gives "10 GB/s". */
struct phrase without_zeros(struct phrase cell);
