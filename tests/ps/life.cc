/* Starting and ending: of jobs, customers and apps. */
#include <set>

#include "scenario.h"

using ps::Postoffice;
using ps::SimpleApp;
using ps::SimpleData;

static int MyId()
{
	return ps::IsWorker()   ? Postoffice::WorkerRankToID(ps::MyRank())
	       : ps::IsServer() ? Postoffice::ServerRankToID(ps::MyRank())
				: ps::kScheduler;
}

/* Of two workers and three servers. */
SCENARIO(who)
{
	Postoffice *office = Postoffice::Get();
	const std::string role = CHECK_NOTNULL(ps::Environment::Get()->find("DMLC_ROLE"));
	const auto check_role = [&] {
		CHECK(ps::NumWorkers() == 2 && ps::NumServers() == 3);
		CHECK(ps::IsWorker() == (role == "worker") && ps::IsServer() == (role == "server"));
		CHECK(ps::IsScheduler() == (role == "scheduler"));
	};
	int exits = 0;

	check_role();
	CHECK(!ps::Environment::Get()->find("DMLC_NO_SUCH_THING"));
	CHECK_THROWS("call ps::Start first", ps::MyRank());
	ps::StartAsync(0, "who");
	check_role();
	std::cout << role << ' ' << ps::MyRank() << " is " << MyId() << std::endl;
	CHECK(Postoffice::IDtoRank(MyId()) == office->my_rank());
	CHECK(office->GetNodeIDs(kEveryone) == std::vector<int>({9, 11, 8, 10, 12, 1}));
	CHECK(office->GetNodeIDs(3) == std::vector<int>({8, 10, 12, 1}));
	CHECK(office->GetNodeIDs(11) == std::vector<int>({11}));
	CHECK_THROWS("the id 13", office->GetNodeIDs(13));
	CHECK(FirstKey(0) == 0 && FirstKey(2) == ps::kMaxKey / 3 * 2);
	CHECK(office->GetServerKeyRanges().back().end() == ps::kMaxKey);
	CHECK(office->GetDeadNodes(1).empty() && !office->is_recovery());
	for (int group = 2; group <= kEveryone; group++) {
		const std::vector<int> &ids = office->GetNodeIDs(group);

		if (std::count(ids.begin(), ids.end(), MyId()))
			Barrier(group);
		else
			CHECK_THROWS("is not in the group", Barrier(group));
	}
	ps::RegisterExitCallback([&] { exits += 10; });
	ps::RegisterExitCallback([&] { exits++; });
	ps::Finalize(0);
	ps::Finalize(0);
	CHECK_EQ(exits, 1);
	check_role();
}

/* Every node asks every group and node, each before the app that answers exists. */
SCENARIO(simple)
{
	std::multiset<int> answered;

	ps::Start(0);

	SimpleApp app(1, 0);

	app.set_response_handle([&](const SimpleData &response, SimpleApp *self) {
		CHECK(self == &app && response.head == MyId() && response.customer_id == 0);
		CHECK(response.body == std::string("a\0b", 3) + std::to_string(response.sender));
		answered.insert(response.sender);
	});
	app.set_request_handle([](const SimpleData &request, SimpleApp *self) {
		CHECK_EQ(request.head, request.sender);
		self->Response(request, request.body + std::to_string(MyId()));
	});
	for (int to : {1, 2, 3, 4, 5, 6, 7, 8, 9, MyId()}) {
		const std::vector<int> &ids = Postoffice::Get()->GetNodeIDs(to);

		app.Wait(app.Request(MyId(), std::string("a\0b", 3), to));
		CHECK(answered == std::multiset<int>(ids.begin(), ids.end()));
		answered.clear();
	}
	CHECK_THROWS("the id 0", app.Request(0, "", 0));
	ps::Finalize(0);
}

/* The server never sets a handle for these, and waits by means of its own. */
SCENARIO(default_handle)
{
	std::promise<void> pushed;

	ps::Start(0);
	if (ps::IsServer()) {
		Server server(0);

		server.set_request_handle([&](const ps::KVMeta &meta, const Pairs &, Server *self) {
			self->Response(meta);
			pushed.set_value();
		});
		pushed.get_future().wait();
	} else if (ps::IsWorker()) {
		Worker worker(0, 0);
		std::string body = "none";

		worker.set_response_handle(
			[&](const SimpleData &got, SimpleApp *) { body = got.body; });
		worker.Wait(worker.Request(1, "anyone?", ps::kServerGroup));
		CHECK_EQ(body, "");
		worker.Wait(worker.Push({1}, {1}));
	}
	ps::Finalize(0);
}

/* The request that the default handle took is lost to the program's own. */
SCENARIO(handle_after_the_default)
{
	ps::Start(0);

	ps::SimpleApp app(0, 0);

	if (ps::IsWorker())
		app.Wait(app.Request(1, "a setting", ps::kServerGroup));
	Barrier(kEveryone);
	if (ps::IsServer())
		CHECK_THROWS("came too late",
			     app.set_request_handle([](const SimpleData &, SimpleApp *) {}));
	ps::Finalize(0);
}

/* App 9's response shows that the requests before it have reached the server. */
SCENARIO(early_requests)
{
	std::string order;
	Worker early(0, 7); /* an app may come before Start */

	ps::Start(0);

	SimpleApp probe(9, 0);
	std::unique_ptr<Server> server;

	probe.set_request_handle(
		[](const SimpleData &request, SimpleApp *app) { app->Response(request); });
	if (ps::IsWorker()) {
		Worker worker(1, 0);

		worker.Request(0, "a", ps::kServerGroup);
		worker.Push({1}, {1}, {}, 'b');

		const int last = worker.Request(0, "c", ps::kServerGroup);

		probe.Wait(probe.Request(0, "", ps::kServerGroup));
		Barrier(kEveryone);
		Barrier(kEveryone);
		worker.Wait(last);
	} else {
		Barrier(kEveryone);
		if (ps::IsServer())
			server.reset(new Server(1));
		Barrier(kEveryone);
	}
	if (server) {
		server->set_request_handle(
			[&](const ps::KVMeta &meta, const Pairs &, Server *self) {
				order += static_cast<char>(meta.cmd);
				self->Response(meta);
			});
		server->SimpleApp::set_request_handle(
			[&](const SimpleData &request, SimpleApp *app) {
				order += request.body;
				app->Response(request);
			});
	}
	ps::Finalize(0);
	CHECK_EQ(order, server ? "abc" : "");
}

static void BeCustomer(int customer, std::promise<void> *started, std::atomic<int> *finished)
{
	const Keys keys = {static_cast<ps::Key>(customer)};
	Floats sum;

	ps::Start(customer);
	started->set_value();

	Worker worker(0, customer);

	CHECK_THROWS("already", Worker twin(0, customer));
	for (int round = 1; round <= 10 + 10 * customer; round++) {
		worker.Wait(worker.Push(keys, {1}));
		Postoffice::Get()->Barrier(customer, ps::kWorkerGroup);
		worker.Wait(worker.Pull(keys, &sum));
		CHECK_EQ(sum[0], static_cast<float>(round * ps::NumWorkers()));
		Postoffice::Get()->Barrier(customer, ps::kWorkerGroup);
	}
	++*finished;
	ps::Finalize(customer);
	CHECK(customer != 0 || *finished == 3);
}

SCENARIO(customers)
{
	if (!ps::IsWorker())
		return RunJob(ps::KVServerDefaultHandle<float>(), nullptr);

	std::promise<void> started[3];
	std::atomic<int> finished(0);
	auto second = std::async(std::launch::async, BeCustomer, 2, &started[2], &finished);
	auto first = std::async(std::launch::async, BeCustomer, 1, &started[1], &finished);

	started[1].get_future().wait();
	started[2].get_future().wait();
	/* Neither of these ever calls Finalize. */
	std::thread([] { ps::Start(3); }).join();
	ps::Start(4);
	BeCustomer(0, &started[0], &finished);
	first.get();
	second.get();
	CHECK_THROWS("came after ps::Finalize(0)", ps::Start(5));
}

/* Nobody waits, one request gets no response at all, and the apps are leaked or static. */
static void LeaveInHaste(bool worker_barrier, bool other_barrier)
{
	static Worker worker(1, 0);
	int handled = 0, called = 0;

	ps::Start(0);
	if (ps::IsServer()) {
		static Server *const server = new Server(2);

		server->set_request_handle(
			[&](const ps::KVMeta &meta, const Pairs &, Server *self) {
				handled++;
				if (!meta.cmd)
					self->Response(meta);
			});
	}
	if (ps::IsWorker()) {
		static Worker *const leaked = new Worker(2, 0);

		leaked->Push({1}, {1}, {}, 1);
		for (int i = 0; i < 20; i++)
			leaked->Push({1}, Floats(100000), {}, 0, [&] { called++; });
	}
	ps::Finalize(0, ps::IsWorker() ? worker_barrier && ps::MyRank() == 0 : other_barrier);
	CHECK_EQ(called, ps::IsWorker() ? 20 : 0);
	CHECK_EQ(handled, ps::IsServer() ? 21 * ps::NumWorkers() : 0);
	CHECK_THROWS("between ps::Start and ps::Finalize", worker.Push({1}, {1}));
}

SCENARIO(haste_with_a_barrier)
{
	LeaveInHaste(true, true);
}

SCENARIO(haste_without_a_barrier)
{
	LeaveInHaste(false, false);
}

SCENARIO(haste_with_half_a_barrier)
{
	LeaveInHaste(true, false);
}

/* The server holds a pull back until the next request, by when its app and its output are gone. */
SCENARIO(worker_apps_that_go)
{
	std::function<void()> held;

	RunJob(
		[&](const ps::KVMeta &meta, const Pairs &pairs, Server *server) {
			Pairs response = pairs;

			response.vals = {5};
			if (held)
				held();
			held = [=] { server->Response(meta, response); };
			if (!meta.cmd) {
				held();
				held = nullptr;
			}
		},
		[](Worker &) {
			Floats abandoned, pulled;
			bool called = false;
			const auto deleted = std::make_shared<std::promise<void>>();

			Worker(0, 1).Pull({1}, &abandoned, nullptr, 1, [&] { called = true; });

			Worker *successor = new Worker(0, 1);

			successor->Wait(successor->Pull({1}, &pulled));
			CHECK(pulled == Floats({5}) && abandoned.empty() && !called);

			std::promise<void> submitted;

			successor->Push({1}, {1}, {}, 0, [&, deleted] {
				submitted.get_future().wait();
				delete successor;
				deleted->set_value();
			});
			submitted.set_value();
			deleted->get_future().wait();
		});
}

/* The script reads the log: servers spend a job in Finalize, and that must not pass for a stall. */
SCENARIO(long_job)
{
	ps::StartAsync(0);
	if (ps::IsWorker())
		std::this_thread::sleep_for(std::chrono::milliseconds(500));
	ps::Finalize(0, !ps::IsWorker());
}
