/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The requests for one app id and customer id, and the thread that runs that app's handlers and
 * callbacks. An inbox lasts as long as the process, so requests can wait in it for their app.
 */
#pragma once

#include <deque>

#include "unanswered.h"

namespace kvlane_ps
{

/* Which requests an app takes, where the ids leave a choice. */
struct Audience {
	/* Of a joint node's two, those that it speaks for. On other nodes it speaks for the node.
	 */
	int groups;
	/* It was made with no customer id, as when ps-lite had none. */
	bool is_sole;
};

class Inbox
{
public:
	using Handler = std::function<void(const Message &)>;

	Inbox(Node *node, Unanswered *unanswered, int app, int customer)
	    : node_(node), unanswered_(unanswered), app_(app),
	      name_(Text("app ", app, " of customer ", customer))
	{
	}

	/* The inbox whose thread this is, if any. */
	__attribute__((visibility("default"))) static Inbox *&Current()
	{
		static thread_local Inbox *current;

		return current;
	}

	void Attach(Audience audience)
	{
		Lock lock(mutex_);

		if (attached_)
			Throw("there is an ", name_, " already");

		const uint64_t generation = generation_;

		thread_ = std::thread([this, generation] { Run(generation); });
		attached_ = true;
		audience_ = audience;
		timed_out_ = false;
		/* A program sets its handlers right after it makes the app, or never. */
		default_from_ = Clock::now() + std::chrono::seconds(2);
	}

	/* Ends the thread, and waits for the code that it is running, unless that is the caller. */
	void Stop()
	{
		Lock lock(mutex_);
		std::thread thread = std::move(thread_);

		generation_++;
		changed_.notify_all();
		lock.unlock();
		if (thread.get_id() == std::this_thread::get_id())
			thread.detach();
		else
			thread.join();
	}

	/* After Stop. Requests stay, for the next app; the program's objects die outside the lock.
	 */
	void Detach()
	{
		decltype(handlers_) handlers;
		decltype(tasks_) tasks;
		Lock lock(mutex_);

		handlers.swap(handlers_);
		tasks.swap(tasks_);
		attached_ = false;
		Stir();
	}

	void SetHandler(Kind kind, Handler handler)
	{
		auto shared = std::make_shared<Handler>(std::move(handler));
		Lock lock(mutex_);

		if (kind == Kind::kSimple && timed_out_) {
			timed_out_ = false;
			Throw("set_request_handle came too late: ", name_,
			      " has answered a request with nothing. Set it right after making the "
			      "app");
		}
		handlers_[kind].swap(shared);
		Stir();
	}

	/* The app is in use, so it has the handlers that it is going to have. */
	void AllowDefault()
	{
		Lock lock(mutex_);

		default_from_ = Clock::time_point();
		if (!requests_.empty())
			Stir();
	}

	/* Whether requests that find no app or no handler are refused, or wait. */
	void Seal(bool sealed)
	{
		Lock lock(mutex_);

		sealed_ = sealed;
		Stir();
	}

	void Deliver(const Message &request)
	{
		Lock lock(mutex_);

		requests_.push_back(request);
		Stir();
	}

	std::deque<Message> TakeRequests()
	{
		Lock lock(mutex_);
		std::deque<Message> taken;

		taken.swap(requests_);
		return taken;
	}

	void Post(std::function<void()> task)
	{
		Lock lock(mutex_);

		tasks_.push_back(std::move(task));
		Stir();
	}

	bool has_tasks()
	{
		Lock lock(mutex_);

		return !tasks_.empty() || busy_ == Busy::kWithTask;
	}

	bool is_attached()
	{
		Lock lock(mutex_);

		return attached_;
	}

	/* All zeros if there is no app. */
	Audience audience()
	{
		Lock lock(mutex_);

		return attached_ ? audience_ : Audience();
	}

	/* Whether this thread runs a joint node's KVServer of that app. */
	static bool IsServing(int app)
	{
		Inbox *inbox = Current();

		return inbox && inbox->app_ == app && inbox->audience().groups == ps::kServerGroup;
	}

	/* Of a sealed inbox. Returns whether it had to wait. */
	bool AwaitIdle()
	{
		Lock lock(mutex_);
		const auto idle = [this] {
			return busy_ == Busy::kNo && tasks_.empty() && requests_.empty();
		};

		if (idle())
			return false;
		Await(changed_, lock, "a handler or callback of " + name_, idle);
		return true;
	}

private:
	using Clock = std::chrono::steady_clock;
	enum class Busy { kNo, kWithTask, kWithRequest };

	/* Follows every change. A running handler may yet set the one that is missing. */
	void Stir()
	{
		while (sealed_ && busy_ == Busy::kNo && !requests_.empty() && !CanHandleNext()) {
			unanswered_->Refuse(Unanswered::RequestIdOf(requests_.front()),
					    Text("reached ps::Finalize with no ",
						 attached_ ? "KVServer request handle in " : "",
						 name_));
			requests_.pop_front();
		}
		changed_.notify_all();
	}

	bool CanHandleNext() const
	{
		const Kind kind = requests_.front().header.kind;

		return handlers_.count(kind) || (attached_ && kind == Kind::kSimple &&
						 (sealed_ || Clock::now() >= default_from_));
	}

	void Run(uint64_t generation)
	{
		Lock lock(mutex_);

		Current() = this;
		while (generation == generation_) {
			const bool is_free = busy_ == Busy::kNo; /* of an app that deleted itself */
			const bool has_request = is_free && !requests_.empty();

			if (is_free && !tasks_.empty())
				RunTask(lock);
			else if (has_request && CanHandleNext())
				RunHandler(lock);
			else if (has_request && requests_.front().header.kind == Kind::kSimple)
				changed_.wait_until(lock, Clock::time_point(default_from_));
			else
				changed_.wait(lock);
		}
		unanswered_->RefuseKept(this, Text("destroyed ", name_, " without responding"));
	}

	void RunTask(Lock &lock)
	{
		std::function<void()> task = std::move(tasks_.front());

		tasks_.pop_front();
		busy_ = Busy::kWithTask;
		lock.unlock();
		task();
		task = nullptr;
		lock.lock();
		busy_ = Busy::kNo;
		Stir();
	}

	void RunHandler(Lock &lock)
	{
		{
			const Message request = requests_.front();
			const auto id = Unanswered::RequestIdOf(request);
			const auto found = handlers_.find(request.header.kind);
			const auto handler = found == handlers_.end() ? nullptr : found->second;

			if (!handler && !sealed_ && default_from_ != Clock::time_point()) {
				node_->Report(name_ + " still has no request handle, and so "
						      "responds with nothing");
				default_from_ = Clock::time_point();
				timed_out_ = true;
			}
			requests_.pop_front();
			busy_ = Busy::kWithRequest;
			lock.unlock();
			/* After a failure the handlers' state may be half changed. */
			if (node_->failure().empty())
				node_->Guard("a request handle", [&] {
					if (handler)
						(*handler)(request);
					else
						unanswered_->Answer(id, Message(Kind::kResponse));
					unanswered_->Handled(id, this);
				});
		}
		lock.lock();
		busy_ = Busy::kNo;
		Stir();
	}

	Node *node_;
	Unanswered *unanswered_;
	const int app_;
	const std::string name_;

	std::mutex mutex_;
	std::condition_variable changed_;
	std::thread thread_;
	uint64_t generation_ = 0; /* counts the apps that have gone */
	bool attached_ = false, sealed_ = false;
	bool timed_out_ = false; /* the default took a request, though the app may be setting up */
	Audience audience_ = Audience();
	Busy busy_ = Busy::kNo;
	Clock::time_point default_from_;
	std::map<Kind, std::shared_ptr<Handler>> handlers_;
	std::deque<Message> requests_;
	std::deque<std::function<void()>> tasks_;
};

} // namespace kvlane_ps
