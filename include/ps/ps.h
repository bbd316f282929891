/* SPDX-License-Identifier: Apache-2.0 */
/* ps-lite's API, on kvlane. Errors are std::runtime_error. docs/porting.md has the differences. */
#pragma once

#include "kv_app.h"

namespace ps
{

inline int NumWorkers()
{
	return Postoffice::Get()->num_workers();
}

inline int NumServers()
{
	return Postoffice::Get()->num_servers();
}

inline bool IsWorker()
{
	return Postoffice::Get()->is_worker();
}

inline bool IsServer()
{
	return Postoffice::Get()->is_server();
}

inline bool IsScheduler()
{
	return Postoffice::Get()->is_scheduler();
}

/* From 0 within the role. */
inline int MyRank()
{
	return Postoffice::Get()->my_rank();
}

/* Joins the job, and meets all roles in a barrier. A process's later calls only add a customer. */
inline void Start(int customer_id, const char * /* argv0 */ = nullptr)
{
	kvlane_ps::Process::Get().Start(customer_id, true);
}

/* The same, without the barrier. */
inline void StartAsync(int customer_id, const char * /* argv0 */ = nullptr)
{
	kvlane_ps::Process::Get().Start(customer_id, false);
}

/*
 * Customer 0 leaves the job, once the customers of other threads have called this. On a server or
 * the scheduler it returns when the last worker has left. Throws if the job has failed.
 */
inline void Finalize(int customer_id, bool do_barrier = true)
{
	kvlane_ps::Process::Get().Finalize(customer_id, do_barrier);
}

/* Runs at the end of Finalize(0). Replaces the callback before it. */
inline void RegisterExitCallback(const std::function<void()> &callback)
{
	kvlane_ps::Process::Get().SwapExitCallback(callback);
}

} // namespace ps
