/* SPDX-License-Identifier: Apache-2.0 */
/* Keys and node ids. */
#pragma once

/* Programs written for ps-lite count on all of these. */
#include <algorithm>
#include <atomic>
#include <cassert>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <iostream>
#include <limits>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "internal/key_width.h"
#include "internal/logging.h"

namespace ps
{

#if defined(USE_KEY32) && USE_KEY32
using Key = uint32_t;
#else
using Key = uint64_t;
#endif
const Key kMaxKey = std::numeric_limits<Key>::max();

/* Groups of nodes; add them for a union. Server r has the id 8 + 2r, and worker r 9 + 2r. */
const int kScheduler = 1;
const int kServerGroup = 2;
const int kWorkerGroup = 4;

} // namespace ps

namespace kvlane_ps
{

/* One in each translation unit. */
__attribute__((unused)) static const bool key_width_is_noted =
	KeyWidths::Note(sizeof(ps::Key), __BASE_FILE__);

} // namespace kvlane_ps
