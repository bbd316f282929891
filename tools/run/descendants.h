/*
 * Everything below this process. In a subreaper that is all it ever started, directly or not:
 * a process can leave its group and its session, but not its ancestry.
 */
#pragma once

void descendants_signal(int signal_number);

/* Kills and reaps them all, giving up after some seconds on any that can't be killed. */
void descendants_kill(void);
