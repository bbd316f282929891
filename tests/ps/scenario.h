/*
 * A scenario is a whole ps-lite program, which every role of a job runs: `scenarios NAME`. It fails
 * by throwing. The scripts beside this file give each its job.
 */
#pragma once

#include <future>
#include <map>

#include "ps/ps.h"

using Keys = std::vector<ps::Key>;
using Floats = std::vector<float>;
using Pairs = ps::KVPairs<float>;
using Server = ps::KVServer<float>;
using Worker = ps::KVWorker<float>;

const int kEveryone = ps::kScheduler + ps::kServerGroup + ps::kWorkerGroup;

bool Register(const char *name, void (*scenario)());

#define SCENARIO(name)                                                                             \
	static void name();                                                                        \
	static const bool name##_is_registered = Register(#name, name);                            \
	static void name()

void CheckThrows(const std::string &part, const std::function<void()> &code);
#define CHECK_THROWS(part, ...) CheckThrows(part, [&] { __VA_ARGS__; })

/* Start; the handle on each server, and `work` on each worker, both as app 0; Finalize. */
void RunJob(const Server::ReqHandle &handle, const std::function<void(Worker &)> &work);

/* A handle that returns the pairs that were last pushed. */
Server::ReqHandle Mirror();

inline void Barrier(int group)
{
	ps::Postoffice::Get()->Barrier(0, group);
}

inline ps::Key FirstKey(int server)
{
	return ps::Postoffice::Get()->GetServerKeyRanges()[server].begin();
}
