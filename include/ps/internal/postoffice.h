/* SPDX-License-Identifier: Apache-2.0 */
/* What a program can ask about its job. Roles and counts are known before Start; the rest isn't. */
#pragma once

#include "environment.h"
#include "process.h"

namespace ps
{

class Postoffice
{
public:
	static Postoffice *Get()
	{
		return Of<kvlane_ps::kEveryGroup>();
	}

	/* These differ from Get only in `my_rank`, on a joint node. */
	static Postoffice *GetWorker()
	{
		return Of<kWorkerGroup>();
	}

	static Postoffice *GetServer()
	{
		return Of<kServerGroup>();
	}

	static Postoffice *GetScheduler()
	{
		return Of<kScheduler>();
	}

	void Barrier(int node_group) const
	{
		Barrier(0, node_group);
	}

	void Barrier(int customer_id, int node_group) const
	{
		kvlane_ps::Process::Get().Barrier(customer_id, node_group);
	}

	/* By rank. The last server also owns kMaxKey, where its range ends. */
	const std::vector<Range> &GetServerKeyRanges() const
	{
		kvlane_ps::KeyWidths::Check(); /* a library may have been loaded since Start */
		return node().layout().ranges;
	}

	const std::vector<int> &GetNodeIDs(int node_or_group) const
	{
		return node().layout().Members(node_or_group);
	}

	/* A death fails the whole job, so this is empty, or throws the failure. */
	std::vector<int> GetDeadNodes(int /* seconds */ = 60) const
	{
		const int self = node().layout().id;

		kvlane_ps::ErrorOf([&] { node().Call(self, kvlane_ps::Message::Ping()); });

		const std::string failure = node().failure();

		if (!failure.empty())
			kvlane_ps::Throw(failure);
		return {};
	}

	int num_workers() const
	{
		return node().plan().workers;
	}

	int num_servers() const
	{
		return node().plan().servers;
	}

	int my_rank() const
	{
		return IDtoRank(node().layout().IdIn(group_));
	}

	bool is_worker() const
	{
		return node().plan().groups & kWorkerGroup;
	}

	bool is_server() const
	{
		return node().plan().groups & kServerGroup;
	}

	bool is_scheduler() const
	{
		return node().plan().groups & kScheduler;
	}

	/* No node ever joins a running job. */
	bool is_recovery() const
	{
		return false;
	}

	int verbose() const
	{
		return kvlane_ps::Verbosity();
	}

	static int WorkerRankToID(int rank)
	{
		return kvlane_ps::IdOf(KVL_ROLE_WORKER, rank);
	}

	static int ServerRankToID(int rank)
	{
		return kvlane_ps::IdOf(KVL_ROLE_SERVER, rank);
	}

	static int IDtoRank(int id)
	{
		return kvlane_ps::RankOf(id);
	}

private:
	explicit Postoffice(int group) : group_(group)
	{
	}

	template <int Group>
	static Postoffice *Of()
	{
		static Postoffice office(Group);

		return &office;
	}

	static kvlane_ps::Node &node()
	{
		return kvlane_ps::Process::Get().node;
	}

	int group_;
};

} // namespace ps
