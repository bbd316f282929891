/* The subcommands of kvlane-bench. argv[0] is the name; each returns the exit status. */
#pragma once

int bench_collective(int argc, char **argv);
int bench_compare(int argc, char **argv);
int bench_growth(int argc, char **argv);
int bench_links(int argc, char **argv);
int bench_objects(int argc, char **argv);
int bench_report(int argc, char **argv);
int bench_rows(int argc, char **argv);
int bench_sum(int argc, char **argv);
int bench_transfer(int argc, char **argv); /* pushpull, push and pull */
