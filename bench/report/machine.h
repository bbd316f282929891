/* This host, as the report lists it. */
#pragma once

/* The report starts itself with this flag once on every host, outside the job. */
#define DESCRIBE_HOST_FLAG "--describe-host"

/* Has the doctor examine the host, and prints a row of a run's "hosts". */
int machine_describe(void);
