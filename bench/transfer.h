/* kvlane-bench pushpull, push and pull. */
#pragma once

/* argv[0] is the operation. Returns the exit status. */
int bench_transfer(int argc, char **argv);
