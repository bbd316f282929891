/* `kvlane-bench links`. argv[0] is the subcommand. Returns the exit status. */
#pragma once

int bench_links(int argc, char **argv);
