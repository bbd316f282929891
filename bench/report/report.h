#pragma once

/* `kvlane-bench report`; argv[0] is "report". Returns the exit status. */
int bench_report(int argc, char **argv);
