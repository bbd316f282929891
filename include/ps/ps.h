/* SPDX-License-Identifier: Apache-2.0 */
/* ps-lite's API, on kvlane. Errors are dmlc::Error. docs/porting.md has the differences. */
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

/* From 0 within the role. A joint node's is its worker's. */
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

/*
 * From before ps-lite had customers: each means customer 0. They are templates so as to lose a tie
 * with the calls above, as over Start(0u) or a Finalize of a size_t.
 */
template <typename = void>
void Start(const char *argv0 = nullptr)
{
	Start(0, argv0);
}

template <typename = void>
void StartAsync(const char *argv0 = nullptr)
{
	StartAsync(0, argv0);
}

template <typename = void>
void Finalize(bool do_barrier = true)
{
	Finalize(0, do_barrier);
}

/* From ByteDance's fork, where a JOINT process is both a worker and a server. */
struct Node {
	enum Role { SERVER, WORKER, SCHEDULER, JOINT };
};

} // namespace ps

namespace kvlane_ps
{

inline int GroupsOf(ps::Node::Role role)
{
	return role == ps::Node::SERVER      ? ps::kServerGroup
	       : role == ps::Node::WORKER    ? ps::kWorkerGroup
	       : role == ps::Node::SCHEDULER ? ps::kScheduler
					     : kJoint;
}

} // namespace kvlane_ps

namespace ps
{

/* Of a name as DMLC_ROLE has it. */
inline Node::Role GetRole(const std::string &name)
{
	for (const Node::Role role : {Node::SERVER, Node::WORKER, Node::SCHEDULER, Node::JOINT})
		if (kvlane_ps::Keyword(name.c_str()) ==
		    kvlane_ps::RoleOf(kvlane_ps::GroupsOf(role)))
			return role;
	kvlane_ps::Throw("GetRole: \"", name, "\" must be worker, server, scheduler or joint");
}

/* As Start. The role overrides the environment's, and so does the rank unless it is -1. */
inline void StartPS(int customer_id, Node::Role role, int rank, bool do_barrier,
		    const char * /* argv0 */ = nullptr)
{
	kvlane_ps::Process::Get().Start(customer_id, do_barrier, kvlane_ps::GroupsOf(role), rank);
}

/* A node leaves in all its roles at once. */
inline void Finalize(int customer_id, Node::Role /* role */, bool do_barrier = true)
{
	Finalize(customer_id, do_barrier);
}

/* Runs at the end of Finalize(0). Replaces the callback before it. */
inline void RegisterExitCallback(const std::function<void()> &callback)
{
	kvlane_ps::Process::Get().SwapExitCallback(callback);
}

} // namespace ps
