/* Mistakes and deaths, each of which must become an exception that says what happened. */
#include <csignal>

#include "scenario.h"

SCENARIO(bad_requests)
{
	int handled = 0;

	RunJob([&](const ps::KVMeta &, const Pairs &, Server *) { handled++; },
	       [](Worker &worker) {
		       Floats vals;
		       std::vector<int> lens = {1};

		       CHECK_THROWS("Push: keys must be sorted and unique, but key 2 is 3, after 5",
				    worker.Push({1, 5, 3}, {1, 1, 1}));
		       CHECK_THROWS("Pull: keys must be sorted", worker.Pull({4, 4}, &vals));
		       CHECK_THROWS("3 values must divide evenly among 2",
				    worker.Push({1, 2}, {1, 1, 1}));
		       CHECK_THROWS("among 0 keys", worker.Push({}, {1}));
		       CHECK_THROWS("PushPull: there are 2 keys, but 1 lens",
				    worker.PushPull({1, 2}, {1, 1}, &vals, &lens));
		       CHECK_THROWS("add up to 1, but there are 2", worker.Push({1}, {1, 1}, lens));
		       CHECK_THROWS("lens[1] is -1", worker.Push({1, 2}, {1}, {2, -1}));
		       CHECK_THROWS("null", worker.Pull({1}, nullptr));
		       CHECK_THROWS("null", worker.set_slicer(nullptr));
		       CHECK_THROWS("no request with the timestamp 0", worker.Wait(0));
		       CHECK_THROWS("timestamp -1", worker.Wait(-1));
	       });
	CHECK_EQ(handled, 0);
}

SCENARIO(bad_responses)
{
	enum { kRight, kNoKeys, kOtherKey, kWrongLens, kUneven };

	RunJob(
		[](const ps::KVMeta &meta, const Pairs &pairs, Server *server) {
			Pairs response;

			if (meta.cmd != kNoKeys)
				response.keys.CopyFrom(pairs.keys);
			if (meta.cmd == kOtherKey)
				response.keys[1]++;
			if (meta.cmd == kWrongLens)
				response.lens = {1, 2};
			response.vals.resize(meta.cmd == kUneven ? 3 : 2);
			server->Response(meta, response);
			CHECK_THROWS("exactly one", server->Response(meta));
		},
		[](Worker &worker) {
			Floats vals, too_many(3, 7);
			std::vector<int> lens, too_few(1);
			bool called = false;
			const auto pull = [&](int cmd, Floats *out, std::vector<int> *out_lens) {
				worker.Wait(worker.Pull({1, 2}, out, out_lens, cmd,
							[&] { called = true; }));
			};

			CHECK_THROWS("no response goes on from key 1", pull(kNoKeys, &vals, &lens));
			CHECK_THROWS("from key 1", pull(kOtherKey, &vals, &lens));
			CHECK_THROWS("from server 0: lens add up to 3",
				     pull(kWrongLens, &vals, &lens));
			CHECK_THROWS("divide evenly", pull(kUneven, &vals, &lens));
			CHECK_THROWS("2 values, but the output has 3",
				     pull(kRight, &too_many, &lens));
			CHECK_THROWS("2 lens, but the output has 1", pull(kRight, &vals, &too_few));
			CHECK(vals.empty() && lens.empty() && too_many == Floats(3, 7) && !called);

			ps::KVWorker<double> doubles(0, 1);
			std::vector<double> out;

			CHECK_THROWS("different value types",
				     doubles.Wait(doubles.Pull({1, 2}, &out, nullptr, kUneven)));
			pull(kRight, &vals, &lens);
			CHECK(called);
		});
}

/* App 0 goes while it keeps a request, app 1 gets no handle, and app 2 never comes. */
SCENARIO(missing_apps)
{
	ps::Start(0);
	if (ps::IsServer()) {
		const Server without_handle(1);
		std::promise<void> kept;
		{
			Server server(0);

			server.set_request_handle([&](const ps::KVMeta &, const Pairs &, Server *) {
				kept.set_value();
			});
			kept.get_future().wait();
		}
		ps::Finalize(0);
	} else if (ps::IsWorker()) {
		Worker gone(0, 0), idle(1, 0), absent(2, 0);

		CHECK_THROWS("server 0 destroyed app 0", gone.Wait(gone.Push({1}, {1})));
		CHECK_THROWS("no KVServer request handle in app 1", idle.Wait(idle.Push({1}, {1})));
		CHECK_THROWS("the scheduler reached ps::Finalize with no app 2",
			     absent.Wait(absent.Request(0, "", ps::kScheduler)));
		absent.Push({1}, {1});
		CHECK_THROWS("nobody waited for failed: server 0 reached", ps::Finalize(0));
	} else {
		ps::Finalize(0);
	}
}

SCENARIO(missed_barrier)
{
	RunJob(Mirror(), [](Worker &) {
		if (ps::MyRank() == 0)
			CHECK_THROWS(
				"worker 1 reached ps::Finalize, and not the barrier of customer 1",
				ps::Postoffice::Get()->Barrier(1, ps::kWorkerGroup));
	});
}

/* In those below, the job fails, and each role that lives hears why. */

SCENARIO(throwing_handle)
{
	const char *const reason = "a request handle threw: out of luck";

	CHECK_THROWS(reason, RunJob([](const ps::KVMeta &, const Pairs &,
				       Server *) { throw std::range_error("out of luck"); },
				    [&](Worker &worker) {
					    CHECK_THROWS(reason,
							 worker.Wait(worker.Push({1}, {1})));
				    }));
}

SCENARIO(throwing_callback)
{
	const char *const reason = "a callback threw: an exception that is no std::exception";

	CHECK_THROWS(reason, RunJob(Mirror(), [&](Worker &worker) {
			     CHECK_THROWS(reason, worker.Wait(worker.Push({1}, {1}, {}, 0,
									  [] { throw 1; })));
		     }));
}

/* The worker waits for the callback by its own means, and only the job's end can stop that. */
SCENARIO(failure_that_nobody_waits_for)
{
	const char *const reason = "its callback won't run, and no Wait has thrown";

	CHECK_THROWS(reason, RunJob([](const ps::KVMeta &meta, const Pairs &,
				       Server *server) { server->Response(meta); },
				    [&](Worker &worker) {
					    Floats vals;
					    std::atomic<bool> called(false);
					    const auto spin = [&] {
						    while (!called)
							    worker.Wait(worker.Push({1}, {1}));
					    };

					    worker.Pull({1}, &vals, nullptr, 0,
							[&] { called = true; });
					    CHECK_THROWS(reason, spin());
				    }));
}

SCENARIO(dead_server)
{
	bool called = false, exited = false;

	ps::RegisterExitCallback([&] { exited = true; });
	CHECK_THROWS(
		"server 0",
		RunJob([](const ps::KVMeta &, const Pairs &, Server *) { std::raise(SIGKILL); },
		       [&](Worker &worker) {
			       CHECK_THROWS("server 0",
					    worker.Wait(worker.Push({1}, {1}, {}, 0,
								    [&] { called = true; })));
			       CHECK_THROWS("server 0", worker.Push({1}, {1}));
			       CHECK_THROWS("server 0", Barrier(kEveryone));
			       CHECK_THROWS("server 0", ps::Postoffice::Get()->GetDeadNodes(1));
		       }));
	CHECK(!called && exited);
}

SCENARIO(worker_that_forgets_finalize)
{
	if (ps::IsWorker())
		return ps::Start(0);
	CHECK_THROWS("worker 0", RunJob(Mirror(), nullptr));
}
