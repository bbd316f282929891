/* SPDX-License-Identifier: Apache-2.0 */
#pragma once

#include "base.h"

namespace ps
{

/* From begin up to, and not including, end. */
class Range
{
public:
	Range() = default;

	Range(uint64_t begin, uint64_t end) : begin_(begin), end_(end)
	{
	}

	uint64_t begin() const
	{
		return begin_;
	}

	uint64_t end() const
	{
		return end_;
	}

	uint64_t size() const
	{
		return end_ - begin_;
	}

private:
	uint64_t begin_ = 0, end_ = 0;
};

} // namespace ps
