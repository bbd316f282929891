#pragma once

/* `kvlane-bench rows`; argv[0] is "rows". Returns the exit status. */
int bench_rows(int argc, char **argv);
