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

	/* With no groups, or a negative rank, the environment decides that. */
	void Start(int customer, bool barrier, int groups = 0, int rank = -1)
	{
		const unsigned failed_before = failed_starts_;

		KeyWidths::Check();
		Enrol(customer);

		Lock life(life_);

		if (node.is_open() && groups & ~node.plan().groups)
			Throw("ps::StartPS asks for the role ", RoleOf(groups),
			      ", but this process has started as ", RoleOf(node.plan().groups),
			      ": to be both worker and server, start as Node::JOINT");
		if (node.is_open())
			return;
		if (failed_starts_ != failed_before) /* while we waited for it */
			Throw(start_error_);
		if (finalized_ && customer != 0)
			Throw("ps::Start(", customer, ") came after ps::Finalize(0)");
		start_error_ = ErrorOf([&] { Join(barrier, groups, rank); });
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

	Endpoint *Attach(int app, int customer, Audience audience)
	{
		KeyWidths::Check();

		Lock lock(mutex_);
		const bool is_apart = audience.groups == ps::kServerGroup && node.plan().is_joint();
		Endpoint *endpoint = &EndpointOf(app, customer, is_apart);

		endpoint->inbox.Attach(audience);
		/* Where InboxFor has left the requests that had no app. */
		for (const bool apart : {false, true}) {
			Inbox &usual = EndpointOf(app, app, apart).inbox;

			if (!usual.is_attached())
				for (const Message &request : usual.TakeRequests())
					InboxFor(request).Deliver(request);
		}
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

	void Join(bool barrier, int groups, int rank)
	{
		if (Plan::FromEnvironment().servers < 1)
			Throw("a ps-lite job needs servers of its own: use `kvlane run "
			      "--all-roles`, or "
			      "set DMLC_NUM_SERVER to 1 or more, and the other DMLC_* variables");
		node.Open(groups, rank, TakeMessage, this);
		if (node.plan().works())
			node.Greet();
		if (barrier)
			node.Barrier(kEveryGroup);
	}

	/*
	 * The other roles serve until the last worker has left in any case, so they always come to
	 * the barriers. They spend the whole job here, and so wait for a worker to call them: in a
	 * barrier that would be logged as a stall. The second barrier keeps everyone until
	 * everyone's requests are through. These calls fail only at the job's end, which Close then
	 * reports. A joint node always comes too, but as a worker, with nobody to wait for.
	 */
	void Leave(bool barrier)
	{
		const Plan plan = node.plan();
		const bool meets = barrier || plan.groups != ps::kWorkerGroup;
		const auto meet = [&] {
			if (meets)
				ErrorOf([this] { node.Barrier(kEveryGroup); });
		};

		Seal(true);
		barriers_.Seal();
		if (!plan.works())
			node.AwaitEnding();
		else if (meets)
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

	/* A joint node's KVServer is `apart`, since its KVWorker may have the same ids. */
	Endpoint &EndpointOf(int app, int customer, bool apart)
	{
		const auto ids = std::make_tuple(app, customer, apart);
		const auto found = endpoints_.find(ids);

		if (found != endpoints_.end())
			return *found->second;

		std::unique_ptr<Endpoint> endpoint(new Endpoint(&node, &unanswered, app, customer));

		endpoint->inbox.Seal(sealed_);
		return *(endpoints_[ids] = std::move(endpoint));
	}

	Inbox &InboxFor(const Message &request)
	{
		return request.receiver == ps::kWorkerGroup ? WorkersInboxFor(request)
							    : ServicesInboxFor(request.header);
	}

	/* A worker has an app for each customer. A KVServer's customer is its app's id. */
	Inbox &WorkersInboxFor(const Message &request)
	{
		const Header &header = request.header;
		Inbox &named = EndpointOf(header.app, header.customer, false).inbox;

		if (header.customer != header.app || named.is_attached() ||
		    GroupOf(request.sender) == ps::kWorkerGroup)
			return named;

		Inbox &first = EndpointOf(header.app, 0, false).inbox;

		return first.audience().is_sole ? first : named;
	}

	/* Other roles have one app of an id, usually with that as its customer. */
	Inbox &ServicesInboxFor(const Header &header)
	{
		const bool is_joint = node.plan().is_joint();
		Inbox &usual = EndpointOf(header.app, header.app, is_joint).inbox;

		if (usual.is_attached())
			return usual;
		for (auto &endpoint : endpoints_) {
			if (std::get<0>(endpoint.first) != header.app)
				continue;

			const int groups = endpoint.second->inbox.audience().groups;

			if (is_joint ? groups == ps::kServerGroup ||
					       (groups == kJoint && header.kind == Kind::kSimple)
				     : groups != 0)
				return endpoint.second->inbox;
		}
		return usual;
	}

	/* The scheduler has no keys, so it may be of either width. */
	Message AnswerTo(const Message &ping) const
	{
		const int bits = 8 * sizeof(ps::Key);
		Message response(Kind::kResponse);

		if (ping.receiver == ps::kServerGroup && ping.header.head != bits / 8)
			return Message(Kind::kRefusal,
				       Text("has ", bits, "-bit keys, but ", NameOf(ping.sender),
					    " has ", 8LL * ping.header.head,
					    "-bit keys: build all of a job's programs with "
					    "-DUSE_KEY32=1, or none"));
		response.header.head = node.layout().id;
		return response;
	}

	void Dispatch(kvl_message *received)
	{
		const Message request(*received);
		const Kind kind = request.header.kind;

		if (kind == Kind::kSimple || kind == Kind::kPairs) {
			Lock lock(mutex_);

			unanswered.Add(request, received);
			InboxFor(request).Deliver(request);
		} else if (kind == Kind::kBarrier) {
			barriers_.Admit(request.header, received);
		} else if (kind == Kind::kPing) {
			node.Reply(received, AnswerTo(request));
		} else {
			if (kind == Kind::kGoodbye)
				unanswered.Goodbye(request.sender);
			if (kind == Kind::kGoodbye && request.header.server)
				unanswered.Goodbye(request.header.server);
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
	std::map<std::tuple<int, int, bool>, std::unique_ptr<Endpoint>> endpoints_;
	bool sealed_ = false;
	std::function<void()> exit_callback_;
	CustomerBarriers barriers_{&node};
};

} // namespace kvlane_ps
