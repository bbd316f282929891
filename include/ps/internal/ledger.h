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

class Ledger
{
public:
	/* The app, and the sender with its customer and timestamp. */
	using Ticket = std::tuple<int, int, int, int>;

	static Ticket TicketOf(const Letter &request)
	{
		const Header &header = request.header;

		return Ticket(header.app, request.sender, header.customer, header.timestamp);
	}

	explicit Ledger(Node *node) : node_(node)
	{
	}

	void Add(const Letter &request, kvl_message *message)
	{
		Lock lock(mutex_);

		debts_[TicketOf(request)] = Debt{message, nullptr};
	}

	void Answer(const Ticket &ticket, const Letter &reply)
	{
		Lock lock(mutex_);
		const auto debt = debts_.find(ticket);
		const int sender = std::get<1>(ticket);

		if (debt == debts_.end()) {
			if (leaving_.count(sender) || !node_->is_open())
				return;
			Throw("Response: app ", std::get<0>(ticket), " owes none to sender ",
			      sender, ", customer ", std::get<2>(ticket), ", timestamp ",
			      std::get<3>(ticket), ": each request takes exactly one");
		}
		Settle(debt, reply);
	}

	/* A handler of `keeper` has returned, and may have left the response for later. */
	void Handled(const Ticket &ticket, const void *keeper)
	{
		Lock lock(mutex_);
		const auto debt = debts_.find(ticket);

		if (debt == debts_.end())
			return;
		debt->second.keeper = keeper;
		if (leaving_.count(std::get<1>(ticket)))
			Settle(debt, Letter(Kind::kDismissal));
	}

	void Goodbye(int sender)
	{
		Lock lock(mutex_);

		leaving_.insert(sender);
		for (auto debt = debts_.begin(); debt != debts_.end();) {
			const auto one = debt++;

			if (one->second.keeper && std::get<1>(one->first) == sender)
				Settle(one, Letter(Kind::kDismissal));
		}
	}

	void Refuse(const Ticket &ticket, const std::string &reason)
	{
		Lock lock(mutex_);
		const auto debt = debts_.find(ticket);

		if (debt != debts_.end())
			Settle(debt, Letter(Kind::kRefusal, reason));
	}

	void RefuseKept(const void *keeper, const std::string &reason)
	{
		Lock lock(mutex_);

		for (auto debt = debts_.begin(); debt != debts_.end();) {
			const auto one = debt++;

			if (one->second.keeper == keeper)
				Settle(one, Letter(Kind::kRefusal, reason));
		}
	}

	/* After kvl_close, which has freed the messages. */
	void Clear()
	{
		Lock lock(mutex_);

		debts_.clear();
		leaving_.clear();
	}

private:
	struct Debt {
		kvl_message *message;
		const void *keeper; /* null until it has been through a handler */
	};

	void Settle(std::map<Ticket, Debt>::iterator debt, const Letter &reply)
	{
		node_->Reply(debt->second.message, reply);
		debts_.erase(debt);
	}

	Node *node_;
	std::mutex mutex_;
	std::map<Ticket, Debt> debts_;
	std::set<int> leaving_;
};

} // namespace kvlane_ps
