/* A folder for a test's checkpoints. */
#pragma once

/* An empty folder, until the next call or the program's end. Later processes inherit the name. */
void make_scratch(void);
/* A path in it, valid until the next call. */
const char *in_scratch(const char *name);
