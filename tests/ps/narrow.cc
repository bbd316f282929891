/*
 * A program as they were written before ps-lite had customers, built with -DUSE_KEY32=1. Workers
 * count words under hashed keys. Each server prints how many keys it got, and tells the workers.
 */
#include <future>

#include "dmlc/logging.h"
#include "ps/ps.h"

using namespace ps;

const int kApp = 3, kWords = 6;

static void Serve()
{
	auto *server = new KVServer<int>(kApp);
	auto counts = std::make_shared<std::unordered_map<Key, int>>();

	server->set_request_handle(
		[counts](const KVMeta &meta, const KVPairs<int> &request, KVServer<int> *self) {
			KVPairs<int> response;

			for (size_t i = 0; i < request.keys.size(); i++) {
				if (meta.push)
					(*counts)[request.keys[i]] += request.vals[i];
				else
					response.vals.push_back((*counts)[request.keys[i]]);
			}
			response.keys = request.keys;
			self->Response(meta, response);
		});
	Postoffice::Get()->Barrier(kServerGroup + kWorkerGroup);
	std::cout << "has " << counts->size() << " keys" << std::endl;
	server->Wait(server->Request(0, "done", kWorkerGroup));
	RegisterExitCallback([server] { delete server; });
}

static void Work()
{
	std::vector<Key> keys;
	std::vector<int> counts;
	std::promise<void> told;
	int servers_done = 0;
	KVWorker<int> worker(kApp);

	worker.set_request_handle([&](const SimpleData &request, SimpleApp *self) {
		self->Response(request);
		if (++servers_done == NumServers())
			told.set_value();
	});
	for (uint32_t word = 1; word <= kWords; word++)
		keys.push_back(word * (UINT32_MAX / kWords) + (word == kWords ? 3 : -3));
	worker.Wait(worker.Push(keys, std::vector<int>(kWords, 1)));
	Postoffice::Get()->Barrier(kWorkerGroup);
	worker.Wait(worker.Pull(keys, &counts));
	CHECK(counts == std::vector<int>(kWords, NumWorkers()));
	Postoffice::Get()->Barrier(kServerGroup + kWorkerGroup);
	told.get_future().wait();
}

int main(int /* argc */, char **argv)
{
	try {
		Start(argv[0]);
		if (IsServer())
			Serve();
		if (IsWorker())
			Work();
		Finalize();
	} catch (const std::exception &error) {
		std::cerr << error.what() << std::endl;
		return 1;
	}
}
