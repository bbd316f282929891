/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The one object behind ps-lite's global functions: Start, Finalize, and which app gets a request.
 *
 * Locks are taken in this order: the process, an outbox, an inbox, the unanswered requests, the
 * node.
 */
#pragma once

#include "barriers.h"
#include "outbox.h"

namespace kvlane_ps
{

struct Endpoint {
	Endpoint(Node *node, Unanswered *unanswered, int app, int customer)
	    : inbox(node, unanswered, app, customer), outbox(node, &inbox, app, customer)
	{
	}

	Inbox inbox;
	Outbox outbox;
};

class Process
{
public:
	/* One for all of a program's libraries. Never destroyed, so static apps may outlive main.
	 */
	__attribute__((visibility("default"))) static Process &Get()
	{
		static Process *const process = new Process;

		return *process;
	}

	void Start(int customer, bool barrier)
	{
		const unsigned failed_before = failed_starts_;

		Enrol(customer);

		Lock life(life_);

		if (node.is_open())
			return;
		if (failed_starts_ != failed_before) /* while we waited for it */
			Throw(start_error_);
		if (finalized_ && customer != 0)
			Throw("ps::Start(", customer, ") came after ps::Finalize(0)");
		start_error_ = ErrorOf([&] { Join(barrier); });
		if (start_error_.empty())
			return;
		if (node.is_open()) {
			node.Abort(start_error_);
			Close();
		}
		failed_starts_++;
		Throw(start_error_);
	}

	void Finalize(int customer, bool barrier)
	{
		if (customer == 0 && Inbox::Current())
			Throw("a handle or callback can't call ps::Finalize(0), which waits for "
			      "it");
		Withdraw(customer);
		if (customer != 0)
			return;

		Lock life(life_);

		if (!node.is_open())
			return;
		Leave(barrier);

		const std::string error = Close();
		const std::function<void()> callback = SwapExitCallback(nullptr);

		finalized_ = true;
		life.unlock();
		if (callback)
			callback();
		if (!error.empty())
			Throw(error);
	}

	void Barrier(int customer, int group)
	{
		const Layout &layout = node.layout();

		if (layout.Members(group).size() == 1)
			return;
		if (!layout.Includes(group))
			Throw("Barrier: ", NameOf(layout.id), " is not in the group ", group);
		if (customer != 0 && group == ps::kWorkerGroup)
			barriers_.Wait(customer);
		else
			node.Barrier(group);
	}

	std::function<void()> SwapExitCallback(std::function<void()> callback)
	{
		Lock lock(mutex_);

		exit_callback_.swap(callback);
		return callback;
	}

	Endpoint *Attach(int app, int customer)
	{
		Lock lock(mutex_);
		Endpoint *endpoint = &EndpointOf(app, customer);
		Inbox &usual = EndpointOf(app, app).inbox;

		endpoint->inbox.Attach();
		if (node.plan().group != ps::kWorkerGroup && !usual.is_attached())
			for (const Message &request : usual.TakeRequests())
				endpoint->inbox.Deliver(request);
		return endpoint;
	}

	Node node;
	Unanswered unanswered{&node};

private:
	/* A thread that has ended will call no Finalize. */
	struct Farewell {
		~Farewell()
		{
			Process &process = Get();
			Lock lock(process.mutex_);

			process.ForgetThisThread();
		}
	};

	void Enrol(int customer)
	{
		static thread_local Farewell farewell;
		Lock lock(mutex_);

		customers_[customer] = std::this_thread::get_id();
	}

	void ForgetThisThread()
	{
		for (auto one = customers_.begin(); one != customers_.end();)
			one = one->second == std::this_thread::get_id() ? customers_.erase(one)
									: std::next(one);
		customers_changed_.notify_all();
	}

	/* Customer 0 waits for those of other threads, and speaks for those of its own. */
	void Withdraw(int customer)
	{
		Lock lock(mutex_);

		customers_.erase(customer);
		customers_changed_.notify_all();
		if (customer != 0)
			return;
		ForgetThisThread();
		while (!customers_.empty()) {
			const int other = customers_.begin()->first;

			Await(customers_changed_, lock, Text("ps::Finalize(", other, ")"),
			      [&] { return !customers_.count(other); });
		}
	}

	void Join(bool barrier)
	{
		if (Plan::FromEnvironment().servers < 1)
			Throw("a ps-lite job needs servers of its own: use `kvlane run "
			      "--all-roles`, or "
			      "set DMLC_NUM_SERVER to 1 or more, and the other DMLC_* variables");
		if (Setting("KVLANE_ROLE", "DMLC_ROLE") == "joint")
			Throw("DMLC_ROLE is joint, but ps-lite's API has one role for each "
			      "process");
		node.Open(TakeMessage, this);
		/* kvlane's built-in roles would never come to a barrier. */
		if (node.plan().group == ps::kWorkerGroup)
			node.Call(kServices, Message(Kind::kPing));
		if (barrier)
			node.Barrier(kEveryGroup);
	}

	/*
	 * The other roles serve until the last worker has left in any case, so they always come to
	 * the barriers. They spend the whole job here, and so wait for a worker to call them: in a
	 * barrier that would be logged as a stall. The second barrier keeps everyone until
	 * everyone's requests are through. These calls fail only at the job's end, which Close then
	 * reports.
	 */
	void Leave(bool barrier)
	{
		const bool is_worker = node.plan().group == ps::kWorkerGroup;
		const auto meet = [&] {
			if (barrier || !is_worker)
				ErrorOf([this] { node.Barrier(kEveryGroup); });
		};

		Seal(true);
		barriers_.Seal();
		if (!is_worker)
			node.AwaitEnding();
		else if (barrier)
			ErrorOf([this] { node.Call(kServices, Message(Kind::kEnding)); });
		meet();
		for (bool stirred = true; stirred;) {
			stirred = node.Drain();
			stirred |= AwaitIdle();
		}
		meet();
	}

	/* Returns what Finalize should throw, or "". */
	std::string Close()
	{
		node.Close();
		Seal(true);
		AwaitIdle();
		Seal(false);
		unanswered.Clear();
		barriers_.Clear();

		std::string error = node.failure();

		for (Endpoint *endpoint : Endpoints()) {
			const std::string unheard = endpoint->outbox.TakeUnheardError();

			if (error.empty() && !unheard.empty())
				error = "a request that nobody waited for failed: " + unheard;
		}
		return error;
	}

	void Seal(bool sealed)
	{
		Lock lock(mutex_);

		sealed_ = sealed;
		for (auto &endpoint : endpoints_)
			endpoint.second->inbox.Seal(sealed);
	}

	bool AwaitIdle()
	{
		bool waited = false;

		for (Endpoint *endpoint : Endpoints())
			waited |= endpoint->inbox.AwaitIdle();
		return waited;
	}

	std::vector<Endpoint *> Endpoints()
	{
		Lock lock(mutex_);
		std::vector<Endpoint *> endpoints;

		endpoints.reserve(endpoints_.size());
		for (auto &endpoint : endpoints_)
			endpoints.push_back(endpoint.second.get());
		return endpoints;
	}

	Endpoint &EndpointOf(int app, int customer)
	{
		const auto found = endpoints_.find({app, customer});

		if (found != endpoints_.end())
			return *found->second;

		std::unique_ptr<Endpoint> endpoint(new Endpoint(&node, &unanswered, app, customer));

		endpoint->inbox.Seal(sealed_);
		return *(endpoints_[{app, customer}] = std::move(endpoint));
	}

	/* A worker has an app for each customer. Other roles have one, usually with the app's id.
	 */
	Inbox &InboxFor(const Header &header)
	{
		if (node.plan().group == ps::kWorkerGroup)
			return EndpointOf(header.app, header.customer).inbox;

		Inbox &usual = EndpointOf(header.app, header.app).inbox;

		if (!usual.is_attached())
			for (auto &endpoint : endpoints_)
				if (endpoint.first.first == header.app &&
				    endpoint.second->inbox.is_attached())
					return endpoint.second->inbox;
		return usual;
	}

	void Dispatch(kvl_message *received)
	{
		const Message request(*received);
		const Kind kind = request.header.kind;

		if (kind == Kind::kSimple || kind == Kind::kPairs) {
			Lock lock(mutex_);

			unanswered.Add(request, received);
			InboxFor(request.header).Deliver(request);
		} else if (kind == Kind::kBarrier) {
			barriers_.Admit(request.header, received);
		} else {
			if (kind == Kind::kGoodbye)
				unanswered.Goodbye(request.sender);
			if (kind == Kind::kEnding)
				node.NoteEnding();
			node.Reply(received, Message(Kind::kResponse));
		}
	}

	static void TakeMessage(void *context, kvl_message *received)
	{
		Process *process = static_cast<Process *>(context);

		process->node.Guard("taking a request", [&] { process->Dispatch(received); });
	}

	std::mutex life_; /* held through a Start or a Finalize, and taken before all others */
	std::atomic<unsigned> failed_starts_{0};
	std::string start_error_;
	bool finalized_ = false;

	std::mutex mutex_;
	std::condition_variable customers_changed_;
	std::map<int, std::thread::id> customers_; /* between their Start and their Finalize */
	std::map<std::pair<int, int>, std::unique_ptr<Endpoint>> endpoints_;
	bool sealed_ = false;
	std::function<void()> exit_callback_;
	CustomerBarriers barriers_{&node};
};

} // namespace kvlane_ps
