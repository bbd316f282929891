#pragma once

/* `kvlane-bench sum`. argv[0] is "sum"; returns the exit status. */
int bench_sum(int argc, char **argv);
