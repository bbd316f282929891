/* The doctor may run where a job's variables are set. It keeps their tuning, but not their job. */
#pragma once

#include "base/options.h"

/* Unsets the variables that would lead a trial's nodes astray, and that no option can outrank. */
void forget_job(void);

/* Does that, and reads the options that remain. */
int load_settings(struct options *options);
