/* Pushes and pulls that work. */
#include <fstream>
#include <numeric>

#include "scenario.h"

/* Each of several threads of each worker adds to keys on every server, the highest key included. */
SCENARIO(sums)
{
	RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
		const int threads = 3, rounds = 10, count = 9000;
		Keys keys(count);
		Floats vals(count), sums, again;
		std::vector<std::future<void>> pushers(threads);
		std::atomic<int> called(0);

		for (int i = 0; i < count; i++) {
			keys[i] = i + 1 < count ? ps::kMaxKey / count * i : ps::kMaxKey;
			vals[i] = static_cast<float>(i % 100);
		}
		for (auto &pusher : pushers)
			pusher = std::async(std::launch::async, [&] {
				std::vector<int> stamps(rounds);

				for (int &stamp : stamps)
					stamp = worker.Push(keys, vals, {}, 0, [&] { called++; });
				for (int stamp : stamps)
					worker.Wait(stamp);
			});
		for (auto &pusher : pushers)
			pusher.get();
		CHECK_EQ(called, threads * rounds);
		Barrier(ps::kWorkerGroup);
		worker.Wait(worker.Pull(keys, &sums));
		worker.Wait(worker.PushPull(keys, Floats(count), &again));
		for (float &value : vals)
			value *= static_cast<float>(threads * rounds * ps::NumWorkers());
		CHECK(sums == vals && again == vals);
	});
}

/* Of one worker and three servers. */
SCENARIO(lengths)
{
	RunJob(Mirror(), [](Worker &worker) {
		const Keys keys = {0, FirstKey(1) - 1, FirstKey(2), ps::kMaxKey};
		std::vector<int> lens = {2, 0, 300000, 1}, got_lens;
		Floats vals(300003), got;

		std::iota(vals.begin(), vals.end(), 0.0F);
		worker.Push(keys, vals, lens);
		worker.Wait(worker.Pull(keys, &got, &got_lens));
		CHECK(got == vals && got_lens == lens);

		lens = {1, 1, 1, 300000};
		got.assign(got.size(), -1);
		worker.Wait(worker.PushPull(keys, vals, &got, &lens));
		CHECK(got == vals && lens.back() == 300000);

		const ps::SArray<ps::Key> shared_keys(keys);
		ps::SArray<float> shared = {1, 2, 3, 4, 5, 6, 7, 8}, out;
		ps::SArray<int> out_lens;
		float in_place[8] = {};

		worker.Wait(worker.ZPushPull(shared_keys, shared, &out, &out_lens));
		CHECK(out.size() == 8 && out[7] == 8 && out_lens.size() == 4 && out_lens[3] == 2);
		out = ps::SArray<float>(in_place, 8);
		worker.Wait(worker.ZPull(shared_keys, &out));
		CHECK(std::equal(shared.begin(), shared.end(), in_place));

		bool called = false;

		worker.Wait(worker.Push({}, {}, {}, 0, [&] { called = true; }));
		CHECK(called);
	});
}

/* Of two workers and two servers, which answer a round from another thread once it is full. */
SCENARIO(rounds)
{
	using Push = std::pair<ps::KVMeta, Pairs>;
	std::vector<Push> round;
	std::vector<std::future<void>> responders;
	std::thread::id handler_thread;
	Pairs first;

	const auto respond = [](const std::vector<Push> &pushes, Server *server) {
		Pairs sum = pushes[0].second;

		sum.vals = ps::SArray<float>(sum.vals.size());
		for (const Push &push : pushes)
			for (size_t i = 0; i < sum.vals.size(); i++)
				sum.vals[i] += push.second.vals[i];
		for (const Push &push : pushes)
			server->Response(push.first, sum);
	};

	RunJob(
		[&](const ps::KVMeta &meta, const Pairs &pairs, Server *server) {
			CHECK(meta.push && meta.pull && meta.cmd == 7 && pairs.priority == -3);
			CHECK(meta.customer_id == 0 && (meta.sender == 9 || meta.sender == 11));
			if (first.keys.empty()) {
				first = pairs;
				handler_thread = std::this_thread::get_id();
			}
			CHECK(handler_thread == std::this_thread::get_id());
			round.emplace_back(meta, pairs);
			if (round.size() < 2)
				return;
			responders.push_back(
				std::async(std::launch::async, respond, round, server));
			round.clear();
		},
		[](Worker &worker) {
			for (int step = 1; step <= 3; step++) {
				Floats vals(100000, static_cast<float>(step));

				worker.Wait(worker.PushPull({0, ps::kMaxKey}, vals, &vals, nullptr,
							    7, nullptr, -3));
				CHECK(vals == Floats(100000, static_cast<float>(2 * step)));
			}
		});
	for (auto &responder : responders)
		responder.get();
	if (ps::IsServer()) /* kept past Finalize */
		CHECK(first.vals.size() == 50000 && first.vals.back() == 1);
}

/* Of one worker and two servers, each of which counts its requests. */
SCENARIO(slicers)
{
	float requests = 0;

	RunJob(
		[&](const ps::KVMeta &meta, const Pairs &pairs, Server *server) {
			Pairs response = pairs;

			response.vals.resize(pairs.keys.size(), 10.0F * ps::MyRank() + ++requests);
			server->Response(meta, response);
		},
		[](Worker &worker) {
			Floats one, both, swapped;

			worker.Wait(worker.Pull({1}, &one));
			worker.Wait(worker.Pull({1, ps::kMaxKey}, &both));
			CHECK(one == Floats({1}) && both == Floats({2, 11}));
			worker.set_slicer([](const Pairs &pairs,
					     const std::vector<ps::Range> &ranges,
					     Worker::SlicedKVs *sliced) {
				sliced->resize(ranges.size());
				for (const ps::Key key : pairs.keys) {
					(*sliced)[key % 2].first = true;
					(*sliced)[key % 2].second.keys.push_back(key);
				}
			});
			worker.Wait(worker.Pull({1, 3, 4}, &swapped));
			CHECK(swapped == Floats({12, 12, 3}));
			CHECK_THROWS("one run of the keys",
				     worker.Wait(worker.Pull({1, 2, 3}, &swapped)));
			worker.set_slicer([](const Pairs &, const std::vector<ps::Range> &,
					     Worker::SlicedKVs *sliced) { sliced->resize(3); });
			CHECK_THROWS("3 slices for 2 servers", worker.Push({1}, {1}));
		});
}

SCENARIO(callbacks)
{
	RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
		Worker other(0, 1);
		std::vector<int> order;
		Floats pulled;
		int inner = -1;

		for (int i = 0; i < 20; i++)
			worker.Push({1}, {1}, {}, 0, [&order, i] { order.push_back(i); });
		worker.Wait(worker.Push({1}, {1}));
		CHECK(order.size() == 20 && std::is_sorted(order.begin(), order.end()));

		const int outer = worker.Push({1}, {1}, {}, 0, [&] {
			worker.Wait(worker.Pull({1}, &pulled));
			other.Wait(other.Push({1}, {1}, {}, 0, [&] { order.clear(); }));
			inner = worker.Push({1}, {1}, {}, 0, [] {});
			CHECK_THROWS("needs its thread", worker.Wait(inner));
			CHECK_THROWS("can't call ps::Finalize", ps::Finalize(0));
		});

		worker.Wait(outer);
		worker.Wait(outer);
		worker.Wait(inner);
		CHECK(pulled == Floats({22}) && order.empty());
	});
}

static double PeakBytes()
{
	std::ifstream status("/proc/self/status");
	std::string word;
	double kib = 0;

	while (status >> word && word != "VmHWM:") {
	}
	status >> kib;
	CHECK_GT(kib, 0);
	return kib * 1024;
}

/*
 * A copy of a large value shows in a process's peak size. The server may hold it once, from the
 * push to the end of the pull. The worker pushes it with none; the library receives it in one
 * buffer and hands it over in another, and from there it goes straight to the output.
 */
SCENARIO(copies)
{
	const size_t count = size_t(24) << 20;
	const double bytes = count * sizeof(float);
	const double at_start = PeakBytes();
	const bool maps_the_workers_buffer =
		std::string(CHECK_NOTNULL(std::getenv("KVLANE_TRANSPORT"))) == "shm";

	RunJob(Mirror(), [&](Worker &worker) {
		ps::SArray<float> vals(count, 1);
		const double before = PeakBytes();

		vals.back() = 2;
		worker.Wait(worker.ZPush({1}, vals));
		std::cout << "push: " << (PeakBytes() - before) / bytes << " copies" << std::endl;
		CHECK_LT(PeakBytes() - before, 0.5 * bytes);
		vals.back() = 0;
		worker.Wait(worker.ZPull({1}, &vals));
		std::cout << "pull: " << (PeakBytes() - before) / bytes << " copies" << std::endl;
		CHECK_LT(PeakBytes() - before, 2.5 * bytes);
		CHECK_EQ(vals.back(), 2);
	});
	if (ps::IsServer()) { /* It keeps the push, and copies the response. */
		std::cout << "server: " << (PeakBytes() - at_start) / bytes << " copies"
			  << std::endl;
		CHECK_LT(PeakBytes() - at_start, (maps_the_workers_buffer ? 3.5 : 2.5) * bytes);
	}
}

/* As a server does that applies the next push to the array with which it answered a pull. */
SCENARIO(response_that_changes)
{
	const size_t count = size_t(1) << 20;
	Pairs stored;

	stored.keys = ps::SArray<ps::Key>(1, 1);
	stored.vals.resize(count, 1);
	RunJob(
		[&](const ps::KVMeta &meta, const Pairs &, Server *server) {
			server->Response(meta, stored);
			std::fill(stored.vals.begin(), stored.vals.end(), 2.0F);
		},
		[&](Worker &worker) {
			Floats vals;

			worker.Wait(worker.Pull({1}, &vals));
			CHECK(vals == Floats(count, 1));
		});
}
