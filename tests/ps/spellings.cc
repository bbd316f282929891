/* Other spellings: from before ps-lite had customers, and from ByteDance's fork. */
#include "scenario.h"

using namespace ps;

SCENARIO(variables)
{
	const char *const name = "PS_TEST";
	const auto set = [&](const char *value) { Environment::Init({{name, value}}); };

	CHECK(GetEnv(name, 3) == 3 && GetEnv(name, std::string("none")) == "none");
	setenv(name, "outer", 1);
	set(" -12 ");
	CHECK(GetEnv(name, 3) == -12 && !strcmp(GetEnv(name, "none"), " -12 "));
	CHECK_THROWS("PS_TEST is \" -12 \", but must be a whole number from 0", GetEnv(name, 3U));
	set("0.25");
	CHECK_EQ(GetEnv(name, 1.0F), 0.25F);
	CHECK_THROWS("whole number", GetEnv(name, 3));
	set("18446744073709551615");
	CHECK_EQ(GetEnv(name, Key()), kMaxKey);
	set("1x");
	CHECK_THROWS("must be a number", GetEnv(name, 1.0));
	set("");
	CHECK(GetEnv(name, true));
	CHECK_THROWS("no name", Environment::Init({{name, "1"}, {"A=B", "C"}}));
	CHECK(!strcmp(Environment::Get()->find(name), ""));
	CHECK(!strcmp(Environment::Init({})->find(name), "outer"));
	CHECK(GetRole("Joint ") == Node::JOINT && GetRole("server") == Node::SERVER);
	CHECK_THROWS("\"chief\" must be", GetRole("chief"));
}

/* The environment has a wrong role and wrong counts. */
SCENARIO(initialized)
{
	Environment::Init({{"DMLC_ROLE", GetEnv("ROLE", "")},
			   {"DMLC_NUM_WORKER", "1"},
			   {"DMLC_NUM_SERVER", "1"}});
	RunJob(Mirror(), [](Worker &worker) { worker.Wait(worker.Push({1}, {1})); });
	CHECK(NumWorkers() == 1 && IsServer() == (GetRole(GetEnv("ROLE", "")) == Node::SERVER));
}

SCENARIO(who_has_no_keys)
{
	Start();
	Finalize();
}

SCENARIO(no_customer)
{
	bool has_left = false;

	StartAsync("name");
	RegisterExitCallback([&] { has_left = true; });

	SimpleApp app(1);

	app.set_request_handle([](const SimpleData &request, SimpleApp *self) {
		CHECK_EQ(request.customer_id, 0);
		self->Response(request);
	});
	app.Wait(app.Request(0, "", kEveryone));
	CHECK_THROWS("already", SimpleApp twin(1, 0));
	Postoffice::Get()->Barrier(kEveryone);
	Finalize(size_t(1)); /* a customer */
	CHECK(!has_left);
	Finalize(true); /* a barrier */
	CHECK(has_left);
}

/* The environment says that all are workers. */
SCENARIO(chosen)
{
	const std::string name = GetEnv("ROLE", "");
	const Node::Role role = GetRole(name);

	StartPS(0, role, GetEnv("RANK", -1), true, "name");
	CHECK_EQ(IsScheduler(), role == Node::SCHEDULER);
	std::cout << name << ' ' << (IsWorker() ? Postoffice::GetWorker()->my_rank() : -1) << ' '
		  << (IsServer() ? Postoffice::GetServer()->my_rank() : -1) << std::endl;
	if (role == Node::WORKER)
		CHECK_THROWS("has started as worker", StartPS(0, Node::SERVER, -1, true));
	Finalize(0, role);
}

static int MyServerId()
{
	return Postoffice::ServerRankToID(Postoffice::GetServer()->my_rank());
}

/* Each of a worker's keys is on another server. */
static void AddAndRead(Worker &worker)
{
	const size_t servers = static_cast<size_t>(NumServers());
	Keys keys;
	Floats sums;

	for (int server = 0; server < NumServers(); server++)
		keys.push_back(FirstKey(server));
	/* The node's own server doesn't need the worker's thread. */
	worker.Wait(worker.Push(keys, Floats(servers, 1), {}, 0,
				[&] { worker.Wait(worker.Push(keys, Floats(servers, 2))); }));
	Barrier(kWorkerGroup);
	worker.Wait(worker.Pull(keys, &sums));
	CHECK(sums == Floats(servers, 3.0F * static_cast<float>(NumWorkers())));
}

/* An app answers with its name, and asks every worker and server for theirs. */
static void Introduce(SimpleApp &app, const std::string &name)
{
	app.set_request_handle([name](const SimpleData &request, SimpleApp *self) {
		self->Response(request, name + " to " + std::to_string(request.sender));
	});
}

static void AskAround(SimpleApp &app, int own_id, const char *on_workers, const char *on_servers)
{
	const auto answered = std::make_shared<std::vector<int>>();
	const std::vector<int> &ids = Postoffice::Get()->GetNodeIDs(kServerGroup + kWorkerGroup);

	app.set_response_handle([=](const SimpleData &response, SimpleApp *) {
		CHECK_EQ(response.body, (response.sender % 2 ? on_workers : on_servers) +
						(" to " + std::to_string(own_id)));
		answered->push_back(response.sender);
	});
	app.Wait(app.Request(0, "", kServerGroup + kWorkerGroup));
	CHECK(answered->size() == ids.size() &&
	      std::is_permutation(ids.begin(), ids.end(), answered->begin()));
}

SCENARIO(joint)
{
	const Node::Role role = GetRole(CHECK_NOTNULL(Environment::Get()->find("DMLC_ROLE")));
	std::unique_ptr<Server> server;
	std::unique_ptr<Worker> worker;

	CHECK_EQ(IsWorker() && IsServer(), role == Node::JOINT);
	StartPS(0, role, -1, true);

	SimpleApp simple(1, 0);

	Introduce(simple, "simple");
	if (IsWorker()) {
		worker.reset(new Worker(0, 0));
		Introduce(*worker, "worker");
	}
	if (IsServer()) {
		KVServerDefaultHandle<float> add;

		server.reset(new Server(0));
		Introduce(*server, "server");
		server->set_request_handle([add](const KVMeta &meta, const Pairs &pairs,
						 Server *self) mutable {
			CHECK_EQ(meta.val_len, meta.push ? 1 : 0);
			CHECK_EQ(pairs.keys[0], FirstKey(Postoffice::IDtoRank(MyServerId())));
			add(meta, pairs, self);
		});
		AskAround(*server, MyServerId(), "worker", "server");
	}
	if (IsWorker()) {
		const int id = Postoffice::WorkerRankToID(MyRank());

		AskAround(*worker, id, "worker", "server");
		AskAround(simple, id, "simple", "simple");
		AddAndRead(*worker);
	}
	Finalize(0, role, true);
}

/* The joint node is the only server, and wants no barrier. */
SCENARIO(joint_in_haste)
{
	Start(0);

	std::unique_ptr<Server> server(IsServer() ? new Server(0) : nullptr);
	Worker worker(0, 0);
	bool is_first = true;

	if (IsServer())
		server->set_request_handle([&](const KVMeta &meta, const Pairs &, Server *self) {
			if (is_first) {
				is_first = false;
				CHECK_THROWS("needs its thread",
					     worker.Wait(worker.Push({1}, {1})));
			}
			self->Response(meta);
		});
	if (!IsScheduler())
		Barrier(kWorkerGroup);
	if (IsWorker() && !IsServer())
		for (int i = 0; i < 100; i++)
			worker.Wait(worker.Push({1}, {1}));
	Finalize(false);
}
