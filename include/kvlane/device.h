/* SPDX-License-Identifier: Apache-2.0 */
/* Device memory. */
#ifndef KVLANE_DEVICE_H
#define KVLANE_DEVICE_H

#include "requests.h"

/*
 * With these in its `on_device`, a kvl_op's src or dst is memory of a CUDA device. That suits the
 * ops that move a value, its state or rows, and the ops on a group. Of an all-to-all they describe
 * the entries' data. The arrays of entries, and a table's ids, are always in host memory. An op's
 * device buffers are on one device, and each worker chooses for itself, op by op.
 *
 * It suits a put, a get and a read of an object too. Any of their parts may still be host memory,
 * which doesn't wait for the stream.
 *
 * `stream` is a CUstream or cudaStream_t of that device's primary context, which is the one that
 * the CUDA runtime uses. NULL is the legacy default stream. The op reads and writes its buffers
 * only after the work that the stream has at the call. It never makes the stream wait. When it is
 * complete, also with an error, all of its copies are over, and any stream may use the buffers.
 *
 * The driver, libcuda.so.1, is loaded by the first such op. A call that issues one fails with
 *   -ENODEV   if there is no driver or no device, or the process was forked after it used CUDA
 *   -EINVAL   if a buffer isn't device memory, or the stream is capturing a graph or is another's
 *   -ENOMEM   if host memory can't be pinned for it
 *   -EIO      if the device has had a fault. A fault under a pending op fails the job with this.
 */
#define KVL_SRC_ON_DEVICE 0x1000u
#define KVL_DST_ON_DEVICE 0x2000u
#define KVL_ON_DEVICE (KVL_SRC_ON_DEVICE | KVL_DST_ON_DEVICE)

#endif
