/* SPDX-License-Identifier: Apache-2.0 */
/* Workers that push and pull key-value pairs, and servers that handle them. */
#pragma once

#include <climits>

#include "internal/pairs.h"
#include "simple_app.h"

namespace ps
{

/*
 * Each call returns at once, with a timestamp for Wait. The callback runs on the app's thread
 * before Wait returns, unless the request failed. Outputs must stay alive until then; an empty one
 * is resized. The calls on vectors copy their inputs, and those on SArrays share them.
 */
template <typename Val>
class KVWorker : public SimpleApp
{
public:
	using Callback = std::function<void()>;
	/* For each server: whether it gets a message, and what is in it. */
	using SlicedKVs = std::vector<std::pair<bool, KVPairs<Val>>>;
	using Slicer = std::function<void(const KVPairs<Val> &pairs,
					  const std::vector<Range> &ranges, SlicedKVs *sliced)>;

	explicit KVWorker(int app_id, int customer_id)
	    : SimpleApp(app_id, customer_id, {kWorkerGroup, false})
	{
	}

	/* Of customer 0. */
	explicit KVWorker(int app_id) : SimpleApp(app_id, 0, {kWorkerGroup, true})
	{
	}

	~KVWorker() override
	{
		Retire();
	}

	int Push(const std::vector<Key> &keys, const std::vector<Val> &vals,
		 const std::vector<int> &lens = {}, int cmd = 0, const Callback &callback = nullptr,
		 int priority = 0)
	{
		return ZPush(SArray<Key>(keys), SArray<Val>(vals), SArray<int>(lens), cmd, callback,
			     priority);
	}

	int Pull(const std::vector<Key> &keys, std::vector<Val> *vals,
		 std::vector<int> *lens = nullptr, int cmd = 0, const Callback &callback = nullptr,
		 int priority = 0)
	{
		const SArray<Key> copy(keys);

		return Issue(false, Pairs(copy, {}, {}, priority), cmd, Collector(copy, vals, lens),
			     callback);
	}

	/* `lens` gives the lengths of the push, if it isn't empty, and gets those of the pull. */
	int PushPull(const std::vector<Key> &keys, const std::vector<Val> &vals,
		     std::vector<Val> *outs, std::vector<int> *lens = nullptr, int cmd = 0,
		     const Callback &callback = nullptr, int priority = 0)
	{
		const SArray<Key> copy(keys);

		return Issue(true,
			     Pairs(copy, SArray<Val>(vals),
				   lens ? SArray<int>(*lens) : SArray<int>(), priority),
			     cmd, Collector(copy, outs, lens), callback);
	}

	int ZPush(const SArray<Key> &keys, const SArray<Val> &vals, const SArray<int> &lens = {},
		  int cmd = 0, const Callback &callback = nullptr, int priority = 0)
	{
		return Issue(true, Pairs(keys, vals, lens, priority), cmd, nullptr, callback);
	}

	int ZPull(const SArray<Key> &keys, SArray<Val> *vals, SArray<int> *lens = nullptr,
		  int cmd = 0, const Callback &callback = nullptr, int priority = 0)
	{
		return Issue(false, Pairs(keys, {}, {}, priority), cmd, Collector(keys, vals, lens),
			     callback);
	}

	int ZPushPull(const SArray<Key> &keys, const SArray<Val> &vals, SArray<Val> *outs,
		      SArray<int> *lens = nullptr, int cmd = 0, const Callback &callback = nullptr,
		      int priority = 0)
	{
		return Issue(true, Pairs(keys, vals, lens ? *lens : SArray<int>(), priority), cmd,
			     Collector(keys, outs, lens), callback);
	}

	/* The slicer runs on the thread that makes the request. */
	void set_slicer(const Slicer &slicer)
	{
		CheckGiven(slicer, "set_slicer");
		slicer_.set(slicer);
	}

private:
	using Collect = decltype(kvlane_ps::Request::collect);

	static KVPairs<Val> Pairs(const SArray<Key> &keys, const SArray<Val> &vals,
				  const SArray<int> &lens, int priority)
	{
		KVPairs<Val> pairs;

		pairs.keys = keys;
		pairs.vals = vals;
		pairs.lens = lens;
		pairs.priority = priority;
		return pairs;
	}

	template <typename Values, typename Lengths>
	static Collect Collector(const SArray<Key> &keys, Values *vals, Lengths *lens)
	{
		CheckGiven(vals, "Pull");
		return [keys, vals, lens](std::vector<kvlane_ps::Message> *replies) {
			kvlane_ps::Assemble<Val>(keys, replies, vals, lens);
		};
	}

	SlicedKVs Slice(const char *call, const KVPairs<Val> &pairs)
	{
		const std::vector<Range> &ranges = Postoffice::Get()->GetServerKeyRanges();
		const auto slicer = slicer_.get();
		SlicedKVs slices;

		if (slicer)
			(*slicer)(pairs, ranges, &slices);
		else
			kvlane_ps::SliceByRange(call, pairs, ranges, &slices);
		if (slices.size() > ranges.size())
			kvlane_ps::Throw(call, ": the slicer made ", slices.size(), " slices for ",
					 ranges.size(), " servers");
		return slices;
	}

	int Issue(bool push, const KVPairs<Val> &pairs, int cmd, Collect collect,
		  const Callback &callback)
	{
		const bool pull = collect != nullptr;
		const SlicedKVs slices = Slice(!pull ? "Push" : push ? "PushPull" : "Pull", pairs);
		kvlane_ps::Request request;

		for (size_t server = 0; server < slices.size(); server++) {
			if (!slices[server].first)
				continue;

			kvlane_ps::Message message = kvlane_ps::MessageOf(kvlane_ps::Kind::kPairs,
									  slices[server].second);

			message.header.head = cmd;
			message.header.priority = pairs.priority;
			message.header.push = push;
			message.header.pull = pull;
			request.messages.emplace_back(
				Postoffice::ServerRankToID(static_cast<int>(server)), message);
		}
		request.collect = std::move(collect);
		request.callback = callback;
		return Submit(std::move(request));
	}

	kvlane_ps::Slot<Slicer> slicer_;
};

struct KVMeta {
	int cmd;
	bool push, pull;
	int sender; /* a node id */
	int timestamp;
	int customer_id;
	int val_len; /* how many values the request has, or -1 if an int can't say */
};

template <typename Val>
class KVServer : public SimpleApp
{
public:
	using ReqHandle = std::function<void(const KVMeta &meta, const KVPairs<Val> &pairs,
					     KVServer *server)>;

	explicit KVServer(int app_id) : SimpleApp(app_id, app_id, {kServerGroup, false})
	{
	}

	~KVServer() override
	{
		Retire();
	}

	/* The handle may keep the pairs, which share the memory that they arrived in. */
	void set_request_handle(const ReqHandle &handle)
	{
		CheckGiven(handle, "set_request_handle");
		SetHandler(kvlane_ps::Kind::kPairs,
			   [this, handle](const kvlane_ps::Message &request) {
				   const kvlane_ps::Header &header = request.header;
				   const KVPairs<Val> pairs = kvlane_ps::PairsOf<Val>(request);
				   const size_t values = pairs.vals.size();

				   handle({header.head, header.push != 0, header.pull != 0,
					   request.sender, header.timestamp, header.customer,
					   values <= INT_MAX ? static_cast<int>(values) : -1},
					  pairs, this);
			   });
	}

	/* Once for each request, at any time. The pairs are copied. */
	void Response(const KVMeta &meta, const KVPairs<Val> &pairs = KVPairs<Val>())
	{
		Answer(meta.sender, meta.customer_id, meta.timestamp,
		       kvlane_ps::MessageOf(kvlane_ps::Kind::kResponse, pairs));
	}
};

/* Keeps one number for each key: a push adds to it, and a pull returns it. */
template <typename Val>
struct KVServerDefaultHandle {
	void operator()(const KVMeta &meta, const KVPairs<Val> &pairs, KVServer<Val> *server)
	{
		const size_t count = pairs.keys.size();
		KVPairs<Val> response;

		if (meta.push && pairs.vals.size() != count)
			kvlane_ps::Throw(
				"KVServerDefaultHandle takes one value for each key, but got ",
				pairs.vals.size(), " for ", count);
		if (meta.pull) {
			response.keys = pairs.keys;
			response.vals.resize(count);
		}
		for (size_t i = 0; i < count; i++) {
			Val &value = store[pairs.keys[i]];

			if (meta.push)
				value += pairs.vals[i];
			if (meta.pull)
				response.vals[i] = value;
		}
		server->Response(meta, response);
	}

	std::unordered_map<Key, Val> store;
};

} // namespace ps
