/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The process's kvlane node. It keeps calls out of kvl_close's way, messages alive while they
 * travel, and exceptions out of the library's threads. Its lock is the last that anyone takes.
 */
#pragma once

#include <cerrno>
#include <list>
#include <set>

#include "message.h"

namespace kvlane_ps
{

class Node
{
public:
	using OnReply = std::function<void(const Message &)>;
	/* The error is "" if every destination has replied. */
	using OnDone = std::function<void(const std::string &error)>;

	/* With no groups, or a negative rank, the environment decides that. */
	void Open(int groups, int rank, void (*handler)(void *, kvl_message *), void *context)
	{
		const std::string role_option = Text("role=", RoleOf(groups));
		const std::string rank_option = Text("rank=", rank);
		std::vector<const char *> options;
		kvl_node *node = nullptr;

		if (groups)
			options.push_back(role_option.c_str());
		if (rank >= 0 && groups != ps::kScheduler)
			options.push_back(rank_option.c_str());
		options.push_back(nullptr);
		if (kvl_open(&node, options.data()))
			Throw(kvl_error());

		const bool is_joint = (groups ? groups : Plan::FromEnvironment().groups) == kJoint;

		{
			Lock lock(mutex_);

			layouts_.emplace_back(
				node, is_joint ? kJoint : GroupOf(IdOf(kvl_node_role(node), 0)));
			layout_ = &layouts_.back();
			node_ = node;
			ending_ = closing_ = false;
			failure_.clear();
			told_.clear();
		}
		Check(kvl_on_message(node, handler, context));
		if (!layout().plan.works())
			watcher_ = std::thread([this, node] { Watch(node); });
	}

	/*
	 * For workers. kvlane's built-in roles fail it, and so does a server with other keys. A
	 * joint node also learns which of the servers it is.
	 */
	void Greet()
	{
		Layout &own = *layout_;

		Call(kServices, Message::Ping(), [&own](const Message &reply) {
			if (reply.header.head == own.id)
				own.joint_server_id = reply.sender;
		});
	}

	/* Any role but a worker first waits for the job's end. */
	void Close()
	{
		if (watcher_.joinable())
			watcher_.join();

		Lock lock(mutex_);
		kvl_node *node = node_;

		closing_ = true;
		lock.unlock();
		Drain();
		lock.lock();
		node_ = nullptr;
		changed_.wait(lock, [this] { return users_ == 0; });
		lock.unlock();
		if (kvl_close(node))
			NoteFailure(kvl_error());
	}

	/* Both run on the library's message thread. If this throws, neither does. */
	void Send(int to, const Message &message, OnReply on_reply, OnDone on_done)
	{
		std::unique_ptr<PendingSend> send(new PendingSend{
			this, to, message, std::move(on_reply), std::move(on_done)});
		const auto parts = send->message.Parts();
		kvl_envelope envelope = KVL_ENVELOPE_INIT;
		const Use use(this);

		envelope.roles = RolesOf(to);
		envelope.rank = to < kFirstServerId ? KVL_EVERY_RANK : RankOf(to);
		envelope.parts = parts.data();
		envelope.part_count = Message::kParts;
		envelope.tag = kMessageTag;
		envelope.on_reply = TakeReply;
		envelope.on_done = TakeResult;
		envelope.context = send.get();
		BeginSend(to, message.header.kind);
		if (const int status = kvl_send(use.node, &envelope, nullptr)) {
			EndSend(to);
			Check(status);
		}
		(void)send.release(); /* NOLINT(bugprone-unused-return-value): TakeResult has it */
	}

	/* Sends, and waits. A refusal is an exception too. */
	void Call(int to, const Message &message, const OnReply &on_response = nullptr)
	{
		std::string error;
		bool done = false;

		Send(
			to, message,
			[&](const Message &reply) {
				if (reply.header.kind == Kind::kRefusal)
					error = Text(NameOf(reply.sender), ' ', reply.Body());
				else if (on_response)
					on_response(reply);
			},
			[&](const std::string &failure) {
				Lock lock(mutex_);

				error = failure.empty() ? error : failure;
				done = true;
				changed_.notify_all();
			});

		Lock lock(mutex_);

		changed_.wait(lock, [&] { return done; });
		if (!error.empty())
			Throw(error);
	}

	/*
	 * It copies, since a handle can't know when it may change its arrays again. Once the job is
	 * over there is nobody to answer, and no error in that.
	 */
	void Reply(kvl_message *request, const Message &message)
	{
		const Use use(this);
		const auto parts = message.Parts();

		if (use.node)
			kvl_reply(use.node, request, parts.data(), parts.size());
	}

	void Barrier(int group)
	{
		const Use use(this);

		if (!use.node)
			Throw("ps::Finalize has been called");
		Check(kvl_barrier_among(use.node, RolesOf(group)));
	}

	void Abort(const std::string &reason)
	{
		const Use use(this);

		NoteFailure(Text(NameOf(layout().id), " aborted: ", reason));
		Report(reason);
		if (use.node)
			kvl_abort(use.node, reason.c_str());
	}

	/* Runs code whose failure leaves the job in a state that nobody can trust. */
	template <typename Work>
	std::string Guard(const char *what, Work work)
	{
		std::string error = ErrorOf(work);

		if (!error.empty()) {
			error = Text(what, " threw: ", error);
			Abort(error);
		}
		return error;
	}

	/*
	 * Waits until nothing is under way, and returns whether anything was. A ps-lite handler
	 * need not respond to what nobody waits for, so each destination is told to write that off.
	 */
	bool Drain()
	{
		Message goodbye(Kind::kGoodbye);
		Lock lock(mutex_);
		const bool any = !sends_.empty();

		goodbye.header.server = layout().joint_server_id;
		while (!sends_.empty()) {
			const auto untold =
				std::find_if(sends_.begin(), sends_.end(),
					     [this](const std::pair<const int, size_t> &to) {
						     return !told_.count(to.first);
					     });

			if (untold == sends_.end()) {
				changed_.wait(lock);
				continue;
			}

			const int to = untold->first;

			told_.insert(to);
			lock.unlock();
			/* If this can't be sent, the sends before it fail as well. */
			ErrorOf([&] { Send(to, goodbye, nullptr, nullptr); });
			lock.lock();
		}
		return any;
	}

	void NoteEnding()
	{
		Lock lock(mutex_);

		ending_ = true;
		changed_.notify_all();
	}

	/* Not for workers: until that, or the job's end. */
	void AwaitEnding()
	{
		Lock lock(mutex_);

		changed_.wait(lock, [this] { return ending_; });
	}

	bool is_open()
	{
		Lock lock(mutex_);

		return node_ != nullptr;
	}

	std::string failure()
	{
		Lock lock(mutex_);

		return failure_;
	}

	/* That of the last job, after Finalize. */
	const Layout &layout() const
	{
		const Layout *known = layout_;

		if (!known)
			Throw("call ps::Start first");
		return *known;
	}

	Plan plan() const
	{
		return layout_ ? layout().plan : Plan::FromEnvironment();
	}

	void Report(const std::string &error) const
	{
		PrintLine(Text("kvlane: ", NameOf(layout().id), ": ", error));
	}

private:
	struct PendingSend {
		Node *node;
		int to;
		Message message;
		OnReply on_reply;
		OnDone on_done;
	};

	/* Holds Close back. `node` is null if that came first. */
	struct Use {
		explicit Use(Node *used) : owner(used)
		{
			Lock lock(owner->mutex_);

			node = owner->node_;
			owner->users_++;
		}

		~Use()
		{
			Lock lock(owner->mutex_);

			if (--owner->users_ == 0 && !owner->node_)
				owner->changed_.notify_all();
		}

		Node *owner;
		kvl_node *node;
	};

	void BeginSend(int to, Kind kind)
	{
		Lock lock(mutex_);

		if (closing_ && kind != Kind::kGoodbye)
			Throw("ps::Finalize has been called");
		sends_[to]++;
		if (!told_.empty())
			changed_.notify_all();
	}

	void EndSend(int to)
	{
		Lock lock(mutex_);

		if (--sends_[to] == 0) {
			sends_.erase(to);
			changed_.notify_all();
		}
	}

	static void TakeReply(void *context, const kvl_message *reply)
	{
		PendingSend *send = static_cast<PendingSend *>(context);

		if (send->on_reply)
			send->node->Guard("taking a reply",
					  [&] { send->on_reply(Message(*reply)); });
	}

	static void TakeResult(void *context, int status)
	{
		const std::unique_ptr<PendingSend> send(static_cast<PendingSend *>(context));
		Node *node = send->node;

		node->Guard("ending a request", [&] {
			const std::string error = status ? node->Explain(status) : "";

			if (send->on_done)
				send->on_done(error);
		});
		node->EndSend(send->to);
	}

	/* The program's main thread may be waiting for a request that will now never come. */
	void Watch(kvl_node *node)
	{
		if (kvl_serve(node) && NoteFailure(kvl_error()))
			Report(failure());
		NoteEnding();
	}

	bool NoteFailure(const std::string &error)
	{
		Lock lock(mutex_);
		const bool first = failure_.empty();

		if (first)
			failure_ = error;
		return first;
	}

	std::string Explain(int status)
	{
		std::string error = kvl_error();

		if (status == -ENOSYS)
			return Text("a ps-lite program must run in every role, as with `kvlane run "
				    "--all-roles`, but ",
				    error);
		if ((status == -ECONNRESET || status == -ETIMEDOUT) && layout().plan.works())
			NoteFailure(error);
		return error;
	}

	void Check(int status)
	{
		if (status)
			Throw(Explain(status));
	}

	std::mutex mutex_;
	std::condition_variable changed_;
	kvl_node *node_ = nullptr;
	size_t users_ = 0;
	bool ending_ = false, closing_ = false;
	std::string failure_;
	std::map<int, size_t> sends_; /* how many are under way, by node or group */
	std::set<int> told_;          /* goodbye */
	std::thread watcher_;
	std::list<Layout> layouts_;
	std::atomic<Layout *> layout_{nullptr};
};

} // namespace kvlane_ps
