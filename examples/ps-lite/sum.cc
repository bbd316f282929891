/* A ps-lite program, with nothing of kvlane's in it: workers add to three keys, and read the sums.
 */
#include "ps/ps.h"

static void Work()
{
	ps::KVWorker<float> worker(0, 0);
	const std::vector<ps::Key> keys = {1, ps::kMaxKey / 2, ps::kMaxKey - 1};
	std::vector<float> sums;

	worker.Wait(worker.Push(keys, {1, 10, 100}));
	ps::Postoffice::Get()->Barrier(0, ps::kWorkerGroup);
	worker.Wait(worker.Pull(keys, &sums));
	std::cout << "rank " << ps::MyRank() << ": " << sums[0] << ' ' << sums[1] << ' ' << sums[2]
		  << std::endl;
}

int main()
{
	try {
		ps::Start(0);
		if (ps::IsServer()) {
			auto *server = new ps::KVServer<float>(0);

			server->set_request_handle(ps::KVServerDefaultHandle<float>());
			ps::RegisterExitCallback([server] { delete server; });
		}
		if (ps::IsWorker())
			Work();
		ps::Finalize(0);
	} catch (const std::exception &error) {
		std::cerr << error.what() << std::endl;
		return 1;
	}
}
