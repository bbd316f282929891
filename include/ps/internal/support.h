/* SPDX-License-Identifier: Apache-2.0 */
/* Errors and waits, for the rest of these headers, which use none of the macros. */
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>

#include "dmlc.h"

namespace kvlane_ps
{

template <typename... Pieces>
std::string Text(const Pieces &...pieces)
{
	std::ostringstream text;
	const bool in_order[] = {!(text << pieces)...};

	(void)in_order;
	return text.str();
}

template <typename... Pieces>
[[noreturn]] void Throw(const Pieces &...pieces)
{
	throw ::dmlc::Error(Text(pieces...));
}

/* One write, so that the lines of several threads don't mix. */
inline void PrintLine(const std::string &line)
{
	std::fputs((line + '\n').c_str(), stderr);
}

using Lock = std::unique_lock<std::mutex>;

/* For waits on the program's own threads, whose stalls the library can't see. */
template <typename Condition>
void Await(std::condition_variable &changed, Lock &lock, const std::string &what, Condition holds)
{
	for (long waited = 0, step = 10; !changed.wait_for(lock, std::chrono::seconds(step), holds);
	     step = waited) {
		waited += step;
		PrintLine(Text("kvlane: ps::Finalize has waited ", waited, " s for ", what));
	}
}

/* The message of the exception that `work` throws, or "". */
template <typename Work>
std::string ErrorOf(Work work)
{
	try {
		work();
		return "";
	} catch (const std::exception &error) {
		return *error.what() ? error.what() : "an exception with no message";
	} catch (...) {
		return "an exception that is no std::exception";
	}
}

/* A function of the program's, which one thread may replace while another runs it. */
template <typename Function>
class Slot
{
public:
	void set(const Function &function)
	{
		auto shared = std::make_shared<Function>(function);
		Lock lock(mutex_);

		function_.swap(shared);
	}

	/* Null until it is set. */
	std::shared_ptr<Function> get()
	{
		Lock lock(mutex_);

		return function_;
	}

private:
	std::mutex mutex_;
	std::shared_ptr<Function> function_;
};

} // namespace kvlane_ps
