/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The requests that one app id and customer id has made. Replies are gathered on the library's
 * thread, so a Wait needs the app's own thread only if some of the program's code must run first.
 */
#pragma once

#include <chrono>

#include "inbox.h"

namespace kvlane_ps
{

struct Request {
	std::vector<std::pair<int, Message>> messages; /* with their nodes or groups */
	/* Each is optional. `collect` writes the program's outputs, or throws. */
	std::function<void(std::vector<Message> *replies)> collect;
	std::function<void(const Message &reply)> on_reply;
	std::function<void()> callback;
};

class Outbox
{
public:
	Outbox(Node *node, Inbox *inbox, int app, int customer)
	    : node_(node), inbox_(inbox), app_(app), customer_(customer)
	{
	}

	/* `groups` are those of the node's that the app speaks for. Returns the timestamp. */
	int Submit(Request request, int groups)
	{
		const auto call = std::make_shared<Call>();
		auto messages = std::move(request.messages);

		if (!node_->is_open())
			Throw("a request needs a job: it must come between ps::Start and "
			      "ps::Finalize");
		call->request = std::move(request);
		call->unfinished = messages.size() + 1;
		call->needs_thread = call->request.callback || call->request.on_reply;
		for (auto &message : messages) {
			const Layout &layout = node_->layout();

			call->needs_thread |= layout.Includes(message.first, groups);
			call->needs_own_server |= layout.Includes(message.first, ps::kServerGroup);
			if (groups == ps::kServerGroup && layout.plan.is_joint())
				message.second.header.server = layout.IdIn(groups);
		}
		Register(call);

		std::string error;

		for (auto &message : messages) {
			if (error.empty())
				error = ErrorOf(
					[&] { Send(call, message.first, &message.second); });
			if (!error.empty())
				StepDone(call, error);
		}
		StepDone(call, "");
		if (!error.empty())
			Throw(error);
		return call->timestamp;
	}

	void Wait(int timestamp)
	{
		Lock lock(mutex_);
		const auto found = calls_.find(timestamp);

		if (timestamp < 0 || static_cast<uint64_t>(timestamp) >= issued_)
			Throw("Wait: app ", app_, " has made no request with the timestamp ",
			      timestamp);
		if (found != calls_.end()) {
			const std::shared_ptr<Call> call = found->second;
			const bool on_own_thread = Inbox::Current() == inbox_;

			if ((on_own_thread && call->needs_thread) ||
			    (call->needs_own_server && Inbox::IsServing(app_)))
				Throw("Wait: a handle or callback can't wait for a request that "
				      "needs its thread: one with a callback or response handle, "
				      "or to this node");
			call->changed.wait(
				lock, [&] { return on_own_thread ? call->arrived : call->done; });
		}

		const auto failure = failures_.find(timestamp);

		if (failure != failures_.end()) {
			failure->second.unheard = false;
			heard_.notify_all();
			Throw(failure->second.error);
		}
	}

	/* The app is going. Its requests go on, but touch nothing of the program's any more. */
	void Abandon()
	{
		Lock lock(mutex_);

		for (const auto &call : calls_)
			call.second->abandoned = true;
		calls_.clear();
		collected_.wait(lock, [this] { return collecting_ == 0; });
	}

	/* A mistake that no Wait has thrown, or "". */
	std::string TakeUnheardError()
	{
		Lock lock(mutex_);
		std::string error;

		for (auto &failure : failures_) {
			if (failure.second.unheard && error.empty())
				error = failure.second.error;
			failure.second.unheard = false;
		}
		return error;
	}

private:
	struct Call {
		Request request;
		int timestamp = 0;
		size_t unfinished = 0;
		bool needs_thread = false, needs_own_server = false, abandoned = false;
		bool arrived = false; /* the outputs are written */
		bool done = false;    /* and the callback has run, as have those before it */
		std::vector<Message> replies;
		std::condition_variable changed;
	};

	struct Failure {
		std::string error;
		bool unheard;
	};

	using Shared = std::shared_ptr<Call>;

	void Register(const Shared &call)
	{
		Lock lock(mutex_);

		call->timestamp = static_cast<int>(issued_++ & std::numeric_limits<int>::max());
		failures_.erase(call->timestamp);
		calls_[call->timestamp] = call;
	}

	void Send(const Shared &call, int to, Message *message)
	{
		message->header.app = app_;
		message->header.customer = customer_;
		message->header.timestamp = call->timestamp;
		node_->Send(
			to, *message,
			[this, call](const Message &reply) { TakeReply(call, reply); },
			[this, call](const std::string &error) { StepDone(call, error); });
	}

	/* A mistake is for Finalize to throw if Wait doesn't; that the others have gone is none. */
	void Fail(const Shared &call, const std::string &error, bool is_mistake)
	{
		const bool first = failures_.insert({call->timestamp, {error, is_mistake}}).second;

		/* Its program may be waiting for the callback by means of its own. */
		if (first && (call->request.callback || call->request.on_reply) && !reported_) {
			reported_ = true;
			node_->Report("a request failed, so its callback won't run: " + error);
		}
	}

	void TakeReply(const Shared &call, const Message &reply)
	{
		Lock lock(mutex_);

		if (reply.header.kind == Kind::kRefusal) {
			Fail(call, Text(NameOf(reply.sender), ' ', reply.Body()), true);
		} else if (reply.header.kind == Kind::kDismissal) {
			Fail(call, NameOf(reply.sender) + " gave no response before ps::Finalize",
			     false);
		} else if (call->request.collect) {
			call->replies.push_back(reply);
		} else if (call->request.on_reply && !call->abandoned) {
			Message stamped = reply;

			stamped.header.timestamp = call->timestamp;
			inbox_->Post([this, call, stamped] {
				RunForProgram(call, "a response handle",
					      [&] { call->request.on_reply(stamped); });
			});
		}
	}

	void StepDone(const Shared &call, const std::string &error)
	{
		Lock lock(mutex_);

		if (!error.empty())
			Fail(call, error, false);
		if (--call->unfinished)
			return;
		if (call->request.collect && IsWanted(call))
			Collect(lock, call);
		call->arrived = true;
		call->changed.notify_all();
		if (call->abandoned ||
		    (!call->request.callback && !IsUnheard(call) && !inbox_->has_tasks())) {
			Finish(call);
			return;
		}
		inbox_->Post([this, call] {
			if (call->request.callback)
				RunForProgram(call, "a callback", call->request.callback);

			Lock relock(mutex_);

			Finish(call);
			FailJobUnlessHeard(relock, call);
		});
	}

	/* Whether a mistake has cost the program a callback, and nothing has thrown it. */
	bool IsUnheard(const Shared &call) const
	{
		const auto failure = failures_.find(call->timestamp);

		return (call->request.callback || call->request.on_reply) &&
		       failure != failures_.end() && failure->second.unheard;
	}

	/* The program may be waiting for the callback by its own means. ps-lite would crash here.
	 */
	void FailJobUnlessHeard(Lock &lock, const Shared &call)
	{
		if (call->abandoned || heard_.wait_for(lock, std::chrono::seconds(2),
						       [&] { return !IsUnheard(call); }))
			return;

		const std::string error = failures_.at(call->timestamp).error;

		lock.unlock();
		node_->Abort("a request failed, so its callback won't run, and no Wait has thrown "
			     "that: " +
			     error);
	}

	bool IsWanted(const Shared &call) const
	{
		return !call->abandoned && !failures_.count(call->timestamp);
	}

	void Collect(Lock &lock, const Shared &call)
	{
		collecting_++;
		lock.unlock();

		const std::string error = ErrorOf([&] { call->request.collect(&call->replies); });

		call->replies.clear();
		lock.lock();
		if (--collecting_ == 0)
			collected_.notify_all();
		if (!error.empty())
			Fail(call, error, true);
	}

	void RunForProgram(const Shared &call, const char *what, const std::function<void()> &code)
	{
		Lock lock(mutex_);

		if (!IsWanted(call))
			return;
		lock.unlock();

		const std::string error = node_->Guard(what, code);

		lock.lock();
		if (!error.empty())
			failures_.insert({call->timestamp, {error, false}});
	}

	void Finish(const Shared &call)
	{
		calls_.erase(call->timestamp);
		call->done = true;
		call->changed.notify_all();
	}

	Node *node_;
	Inbox *inbox_;
	const int app_, customer_;

	std::mutex mutex_; /* before the inbox's */
	std::condition_variable collected_, heard_;
	uint64_t issued_ = 0;
	size_t collecting_ = 0;
	bool reported_ = false;
	std::unordered_map<int, Shared> calls_;
	std::map<int, Failure> failures_;
};

} // namespace kvlane_ps
