/* Between a stripe and a checkpoint. Nothing else may use the stripe meanwhile. */
#pragma once

#include "store/tensor.h"

struct shard kvi_tensor_shard(const struct tensor *tensor);

/* -EINVAL, naming both, if the saved key can't become this one. */
int kvi_tensor_check_saved(const struct tensor *tensor, const struct saved_key *saved);
/* Takes its own part, however the key was cut when it was saved. An error leaves it undefined. */
int kvi_tensor_load(struct tensor *tensor, const struct sum_kernels *kernels,
		    const struct checkpoint *checkpoint, const struct saved_key *saved,
		    const struct custom_updater *custom);
