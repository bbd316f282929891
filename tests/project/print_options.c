/* Prints the table of docs/options.md. */
#include <stdio.h>

#include "base/option_table.h"
#include "base/text.h"

static void print_values(const struct option_row *row)
{
	if (row->type == OPTION_INT) {
		printf("%ld to %ld", row->low, row->high);
		return;
	}
	if (row->type == OPTION_BYTES) {
		printf("%s to %s", kvi_bytes_text((uint64_t)row->low).text,
		       kvi_bytes_text((uint64_t)row->high).text);
		return;
	}
	putchar('`');
	for (const char *letter = row->doc.values; *letter; letter++) {
		if (*letter == '|') /* it would end the cell */
			printf("`, `");
		else
			putchar(*letter);
	}
	putchar('`');
}

int main(void)
{
	const struct option_row *row;

	puts("| Option | Values | Default | Meaning | ps-lite's variable |");
	puts("|---|---|---|---|---|");
	for (size_t i = 0; (row = kvi_option_row(i)); i++) {
		printf("| `%s` | ", row->doc.name);
		print_values(row);
		printf(" | %s | %s |", row->doc.fallback, row->doc.help);
		if (row->dmlc)
			printf(" `%s`", row->dmlc);
		puts(" |");
	}
	return 0;
}
