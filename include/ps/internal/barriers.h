/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Barriers of one customer across the workers. The library's barrier is of whole nodes, and would
 * let one worker's customer 1 pass with another's customer 2. Here each worker asks all the others,
 * and each answers once it has come as far.
 */
#pragma once

#include "node.h"

namespace kvlane_ps
{

class CustomerBarriers
{
public:
	explicit CustomerBarriers(Node *node) : node_(node)
	{
	}

	void Wait(int customer)
	{
		Message message(Kind::kBarrier);
		Lock lock(mutex_);

		message.header.customer = customer;
		message.header.timestamp = ++reached_[customer];
		Release();
		lock.unlock();
		node_->Call(ps::kWorkerGroup, message);
	}

	void Admit(const Header &header, kvl_message *received)
	{
		Lock lock(mutex_);

		waiting_.emplace_back(header, received);
		Release();
	}

	void Seal()
	{
		Lock lock(mutex_);

		sealed_ = true;
		Release();
	}

	void Clear()
	{
		Lock lock(mutex_);

		sealed_ = false;
		reached_.clear();
		waiting_.clear();
	}

private:
	using Guest = std::pair<Header, kvl_message *>;

	void Release()
	{
		waiting_.remove_if([this](const Guest &guest) {
			const int customer = guest.first.customer;
			const bool met = reached_[customer] >= guest.first.timestamp;

			if (met)
				node_->Reply(guest.second, Message(Kind::kResponse));
			else if (sealed_)
				node_->Reply(
					guest.second,
					Message(Kind::kRefusal,
						Text("reached ps::Finalize, and not the barrier of "
						     "customer ",
						     customer)));
			return met || sealed_;
		});
	}

	Node *node_;
	std::mutex mutex_;
	bool sealed_ = false;
	std::map<int, int> reached_; /* barriers, by customer */
	std::list<Guest> waiting_;
};

} // namespace kvlane_ps
