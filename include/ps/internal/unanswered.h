/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The requests that this node has yet to answer. A program names one by the fields of a KVMeta or
 * a SimpleData, which it may have copied one by one, so those are the key.
 */
#pragma once

#include <tuple>

#include "node.h"

namespace kvlane_ps
{

class Unanswered
{
public:
	/* The app, the sender with its customer and timestamp, and the group that it came to. */
	using RequestId = std::tuple<int, int, int, int, int>;

	static RequestId RequestIdOf(const Message &request)
	{
		const Header &header = request.header;

		return RequestId(header.app, request.sender, header.customer, header.timestamp,
				 request.receiver);
	}

	explicit Unanswered(Node *node) : node_(node)
	{
	}

	void Add(const Message &request, kvl_message *received)
	{
		Lock lock(mutex_);

		entries_[RequestIdOf(request)] = Entry{received, nullptr};
	}

	/* The id's last field may be several groups, of which the first with such a request counts.
	 */
	void Answer(const RequestId &id, const Message &reply)
	{
		Lock lock(mutex_);
		const auto entry = Find(id);
		const int sender = std::get<1>(id);

		if (entry == entries_.end()) {
			if (leaving_.count(sender) || !node_->is_open())
				return;
			Throw("Response: app ", std::get<0>(id), " owes none to sender ", sender,
			      ", customer ", std::get<2>(id), ", timestamp ", std::get<3>(id),
			      ": each request takes exactly one");
		}
		Settle(entry, reply);
	}

	/* A handler of `keeper` has returned, and may have left the response for later. */
	void Handled(const RequestId &id, const void *keeper)
	{
		Lock lock(mutex_);
		const auto entry = entries_.find(id);

		if (entry == entries_.end())
			return;
		entry->second.keeper = keeper;
		if (leaving_.count(std::get<1>(id)))
			Settle(entry, Message(Kind::kDismissal));
	}

	void Goodbye(int sender)
	{
		Lock lock(mutex_);

		leaving_.insert(sender);
		for (auto entry = entries_.begin(); entry != entries_.end();) {
			const auto one = entry++;

			if (one->second.keeper && std::get<1>(one->first) == sender)
				Settle(one, Message(Kind::kDismissal));
		}
	}

	void Refuse(const RequestId &id, const std::string &reason)
	{
		Lock lock(mutex_);
		const auto entry = entries_.find(id);

		if (entry != entries_.end())
			Settle(entry, Message(Kind::kRefusal, reason));
	}

	void RefuseKept(const void *keeper, const std::string &reason)
	{
		Lock lock(mutex_);

		for (auto entry = entries_.begin(); entry != entries_.end();) {
			const auto one = entry++;

			if (one->second.keeper == keeper)
				Settle(one, Message(Kind::kRefusal, reason));
		}
	}

	/* After kvl_close, which has freed the messages. */
	void Clear()
	{
		Lock lock(mutex_);

		entries_.clear();
		leaving_.clear();
	}

private:
	struct Entry {
		kvl_message *received;
		const void *keeper; /* null until it has been through a handler */
	};

	std::map<RequestId, Entry>::iterator Find(RequestId id)
	{
		const int groups = std::get<4>(id);

		for (const int group : {ps::kServerGroup, ps::kWorkerGroup, ps::kScheduler}) {
			if (!(group & groups))
				continue;
			std::get<4>(id) = group;

			const auto entry = entries_.find(id);

			if (entry != entries_.end())
				return entry;
		}
		return entries_.end();
	}

	void Settle(std::map<RequestId, Entry>::iterator entry, const Message &reply)
	{
		node_->Reply(entry->second.received, reply);
		entries_.erase(entry);
	}

	Node *node_;
	std::mutex mutex_;
	std::map<RequestId, Entry> entries_;
	std::set<int> leaving_;
};

} // namespace kvlane_ps
