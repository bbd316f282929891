/* SPDX-License-Identifier: Apache-2.0 */
/* Who is in the job, and ps-lite's ids for them. */
#pragma once

#include <cctype>
#include <map>

#include <kvlane.h>

#include "../range.h"

namespace kvlane_ps
{

const int kServices = ps::kScheduler + ps::kServerGroup;
const int kJoint = ps::kServerGroup + ps::kWorkerGroup; /* the groups of a joint node */
const int kEveryGroup = kServices + ps::kWorkerGroup;
const int kFirstServerId = 8, kFirstWorkerId = 9;

inline int IdOf(uint32_t role, int rank)
{
	if (role == KVL_ROLE_SCHEDULER)
		return ps::kScheduler;
	return (role == KVL_ROLE_SERVER ? kFirstServerId : kFirstWorkerId) + 2 * rank;
}

inline int RankOf(int id)
{
	return id < kFirstServerId ? 0 : (id - kFirstServerId) / 2;
}

/* The group that a node is in, or a group itself. */
inline int GroupOf(int id)
{
	if (id < kFirstServerId)
		return id;
	return id % 2 ? ps::kWorkerGroup : ps::kServerGroup;
}

inline uint32_t RolesOf(int id)
{
	const int group = GroupOf(id);

	return (group & ps::kWorkerGroup ? KVL_WORKERS : 0) |
	       (group & ps::kServerGroup ? KVL_SERVERS : 0) |
	       (group & ps::kScheduler ? KVL_SCHEDULER : 0);
}

inline std::string NameOf(int id)
{
	if (id == ps::kScheduler)
		return "the scheduler";
	return Text(GroupOf(id) == ps::kWorkerGroup ? "worker " : "server ", RankOf(id));
}

/* In lower case and without spaces. Null is "". */
inline std::string Keyword(const char *text)
{
	std::string word;

	for (; text && *text; text++)
		if (!std::isspace(static_cast<unsigned char>(*text)))
			word += static_cast<char>(std::tolower(static_cast<unsigned char>(*text)));
	return word;
}

/* The first of two variables that is set. */
inline std::string Setting(const char *ours, const char *theirs)
{
	const std::string value = Keyword(std::getenv(ours));

	return value.empty() ? Keyword(std::getenv(theirs)) : value;
}

/* What the environment says, for programs that ask before Start. kvl_open checks it. */
struct Plan {
	int groups; /* that this node is in */
	int workers, servers;

	static Plan FromEnvironment()
	{
		const std::string role = Setting("KVLANE_ROLE", "DMLC_ROLE");

		return {role == "scheduler" ? ps::kScheduler
			: role == "server"  ? ps::kServerGroup
			: role == "joint"   ? kJoint
					    : ps::kWorkerGroup,
			std::atoi(Setting("KVLANE_WORKERS", "DMLC_NUM_WORKER").c_str()),
			std::atoi(Setting("KVLANE_SERVERS", "DMLC_NUM_SERVER").c_str())};
	}

	bool works() const
	{
		return groups & ps::kWorkerGroup;
	}

	bool is_joint() const
	{
		return groups == kJoint;
	}
};

/* As the option `role` spells it. */
inline const char *RoleOf(int groups)
{
	return groups == kJoint             ? "joint"
	       : groups == ps::kScheduler   ? "scheduler"
	       : groups == ps::kServerGroup ? "server"
					    : "worker";
}

/* Never freed, nor changed after Start, since programs keep references into it. */
struct Layout {
	Layout(const kvl_node *node, int groups)
	    : id(IdOf(kvl_node_role(node), kvl_rank(node))), plan{groups, kvl_num_workers(node),
								  kvl_num_servers(node)}
	{
		const ps::Key share = ps::kMaxKey / static_cast<ps::Key>(plan.servers);

		for (int rank = 0; rank < plan.workers; rank++)
			Enrol(IdOf(KVL_ROLE_WORKER, rank));
		for (int rank = 0; rank < plan.servers; rank++) {
			const ps::Key begin = share * static_cast<ps::Key>(rank);

			Enrol(IdOf(KVL_ROLE_SERVER, rank));
			ranges.emplace_back(begin,
					    rank + 1 < plan.servers ? begin + share : ps::kMaxKey);
		}
		Enrol(ps::kScheduler);
	}

	const std::vector<int> &Members(int node_or_group) const
	{
		const auto found = members.find(node_or_group);

		if (found == members.end())
			Throw("no node or group has the id ", node_or_group, " in a job of ",
			      plan.workers, " workers and ", plan.servers, " servers");
		return found->second;
	}

	/* This node's id in one of its groups. */
	int IdIn(int group) const
	{
		if (!plan.is_joint() || group != ps::kServerGroup)
			return id;
		if (!joint_server_id)
			Throw("a joint node knows its server's rank only once ps::Start has "
			      "returned");
		return joint_server_id;
	}

	/* Whether that takes in this node, as a member of one of `groups`. */
	bool Includes(int node_or_group, int groups = kEveryGroup) const
	{
		return GroupOf(node_or_group) & groups & plan.groups &&
		       (node_or_group < kFirstServerId || node_or_group == id ||
			node_or_group == joint_server_id);
	}

	int id; /* of a joint node, its worker's */
	std::atomic<int> joint_server_id{0};
	Plan plan;
	std::vector<ps::Range> ranges;
	std::map<int, std::vector<int>> members;

private:
	void Enrol(int node)
	{
		for (int group = 1; group <= kEveryGroup; group++)
			if (group & GroupOf(node))
				members[group].push_back(node);
		members[node] = {node};
	}
};

} // namespace kvlane_ps
