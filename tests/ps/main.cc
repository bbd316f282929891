#include "scenario.h"

static std::map<std::string, void (*)()> &Scenarios()
{
	static std::map<std::string, void (*)()> scenarios;

	return scenarios;
}

bool Register(const char *name, void (*scenario)())
{
	return Scenarios().emplace(name, scenario).second;
}

/* Not by CHECK, which is itself tested with this. */
void CheckThrows(const std::string &part, const std::function<void()> &code)
{
	std::string got = "no exception";

	try {
		code();
	} catch (const dmlc::Error &error) {
		got = error.what();
		if (got.find(part) != std::string::npos)
			return;
	}
	throw std::logic_error("wanted \"" + part + "\", but got: " + got);
}

void RunJob(const Server::ReqHandle &handle, const std::function<void(Worker &)> &work)
{
	std::unique_ptr<Server> server;

	ps::Start(0);
	if (ps::IsServer()) {
		server.reset(new Server(0));
		server->set_request_handle(handle);
	}
	if (ps::IsWorker()) {
		Worker worker(0, 0);

		work(worker);
	}
	ps::Finalize(0);
}

Server::ReqHandle Mirror()
{
	const auto kept = std::make_shared<Pairs>();

	return [kept](const ps::KVMeta &meta, const Pairs &pairs, Server *server) {
		if (meta.push)
			*kept = pairs;
		server->Response(meta, meta.pull ? *kept : Pairs());
	};
}

int main(int argc, char **argv)
{
	try {
		CHECK(argc == 2 && Scenarios().count(argv[1])) << "usage: scenarios NAME";
		Scenarios()[argv[1]]();
		std::cout << "passed" << std::endl;
	} catch (const std::exception &error) {
		std::cerr << error.what() << std::endl;
		return 1;
	}
}
