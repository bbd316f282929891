/*
 * Linked into a copy of kvlane with --wrap=kvi_objects_output_add, this keeps a save from writing
 * an object while the file "stall" exists, and shows that by the file "stalled".
 */
#include <fcntl.h>
#include <unistd.h>

#include "checkpoint/objects.h"

__typeof__(kvi_objects_output_add) __real_kvi_objects_output_add, __wrap_kvi_objects_output_add;

int __wrap_kvi_objects_output_add(struct objects_output *output, struct object_record record,
				  const char *name, const void *data)
{
	while (!access("stall", F_OK)) {
		close(creat("stalled", 0600));
		usleep(10000);
	}
	return __real_kvi_objects_output_add(output, record, name, data);
}
