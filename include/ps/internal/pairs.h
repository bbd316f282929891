/* SPDX-License-Identifier: Apache-2.0 */
/* Key-value pairs: checking them, cutting them up by server, and putting replies together. */
#pragma once

#include "message.h"

namespace ps
{

template <typename Val>
struct KVPairs {
	SArray<Key> keys; /* sorted and unique */
	SArray<Val> vals;
	SArray<int> lens; /* of each key's value; empty if all are equal */
	int priority = 0;
};

} // namespace ps

namespace kvlane_ps
{

inline void CheckSorted(const char *call, const ps::SArray<ps::Key> &keys)
{
	const ps::Key *fault =
		std::adjacent_find(keys.begin(), keys.end(), std::greater_equal<ps::Key>());

	if (fault != keys.end())
		Throw(call, ": keys must be sorted and unique, but key ", fault - keys.begin() + 1,
		      " is ", fault[1], ", after ", fault[0]);
}

/* Of lengths that are given. */
inline void CheckLens(const std::string &where, size_t keys, size_t vals,
		      const ps::SArray<int> &lens)
{
	uint64_t total = 0;

	if (lens.size() != keys)
		Throw(where, ": there are ", keys, " keys, but ", lens.size(), " lens");
	for (const int &length : lens) {
		if (length < 0)
			Throw(where, ": lens[", &length - lens.begin(), "] is ", length);
		total += static_cast<uint64_t>(length);
	}
	if (total != vals)
		Throw(where, ": lens add up to ", total, ", but there are ", vals, " values");
}

inline size_t EqualLength(const std::string &where, size_t keys, size_t vals)
{
	if (keys ? vals % keys : vals)
		Throw(where, ": with no lens, ", vals, " values must divide evenly among ", keys,
		      " keys");
	return keys ? vals / keys : 0;
}

template <typename Val>
Message MessageOf(Kind kind, const ps::KVPairs<Val> &pairs)
{
	Message message(kind);

	message.header.priority = pairs.priority;
	message.keys = pairs.keys;
	message.vals = pairs.vals;
	message.lens = pairs.lens;
	return message;
}

template <typename Val>
ps::KVPairs<Val> PairsOf(const Message &message)
{
	ps::KVPairs<Val> pairs;

	if (message.vals.size() % sizeof(Val))
		Throw(NameOf(message.sender), " sent ", message.vals.size(),
		      " bytes of values, but ours have ", sizeof(Val),
		      " each: the two apps have different value types");
	pairs.priority = message.header.priority;
	pairs.keys = message.keys;
	pairs.vals = message.vals;
	pairs.lens = message.lens;
	return pairs;
}

/* The default slicer. Slices share the memory of the pairs. */
template <typename Val>
void SliceByRange(const char *call, const ps::KVPairs<Val> &pairs,
		  const std::vector<ps::Range> &ranges,
		  std::vector<std::pair<bool, ps::KVPairs<Val>>> *slices)
{
	const ps::SArray<ps::Key> &keys = pairs.keys;
	const size_t each =
		pairs.lens.empty() ? EqualLength(call, keys.size(), pairs.vals.size()) : 0;
	size_t first = 0, first_value = 0;

	CheckSorted(call, keys);
	if (!pairs.lens.empty())
		CheckLens(call, keys.size(), pairs.vals.size(), pairs.lens);
	slices->resize(ranges.size());
	for (size_t server = 0; server < ranges.size(); server++) {
		const size_t end =
			server + 1 == ranges.size()
				? keys.size()
				: ps::FindRange(keys, 0, static_cast<ps::Key>(ranges[server].end()))
					  .end();
		ps::KVPairs<Val> &slice = (*slices)[server].second;
		size_t end_value = first_value + (end - first) * each;

		if (end == first)
			continue;
		(*slices)[server].first = true;
		slice.keys = keys.segment(first, end);
		if (!pairs.lens.empty())
			slice.lens = pairs.lens.segment(first, end);
		for (const int length : slice.lens)
			end_value += static_cast<size_t>(length);
		slice.vals = pairs.vals.segment(first_value, end_value);
		first = end;
		first_value = end_value;
	}
}

/* Puts the replies in the order of the keys, of which each must have a run. */
inline void Arrange(const ps::SArray<ps::Key> &keys, std::vector<Message> *replies)
{
	const ps::Key *next = keys.begin();

	for (auto place = replies->begin(); place != replies->end(); ++place) {
		const auto found = std::find_if(place, replies->end(), [&](const Message &reply) {
			const ps::SArray<ps::Key> run(reply.keys);

			return run.size() <= static_cast<size_t>(keys.end() - next) &&
			       std::equal(run.begin(), run.end(), next);
		});

		if (found == replies->end())
			break;
		std::iter_swap(place, found);
		next += place->keys.size() / sizeof(ps::Key);
		if (next == keys.end() && place + 1 == replies->end())
			return;
	}
	if (next != keys.end())
		Throw("Pull: no response goes on from key ", *next,
		      ": each server must be asked for one run of the keys, and respond with those "
		      "keys");
	if (!replies->empty())
		Throw("Pull: the responses have keys that nobody asked for");
}

template <typename Array>
void CheckRoom(const char *name, const Array *output, size_t size)
{
	if (output && !output->empty() && output->size() != size)
		Throw("Pull: the responses have ", size, ' ', name, ", but the output has ",
		      output->size(), "; pass one of that size, or an empty one");
}

/* The outputs are vectors or SArrays, and stay as they were if this throws. */
template <typename Val, typename Values, typename Lengths>
void Assemble(const ps::SArray<ps::Key> &keys, std::vector<Message> *replies, Values *vals,
	      Lengths *lens)
{
	std::vector<ps::KVPairs<Val>> runs;
	size_t total = 0;

	Arrange(keys, replies);
	for (const Message &reply : *replies) {
		ps::KVPairs<Val> run = PairsOf<Val>(reply);

		if (lens && run.lens.empty())
			run.lens.resize(
				run.keys.size(),
				static_cast<int>(EqualLength("Pull from " + NameOf(reply.sender),
							     run.keys.size(), run.vals.size())));
		else if (lens)
			CheckLens("Pull from " + NameOf(reply.sender), run.keys.size(),
				  run.vals.size(), run.lens);
		total += run.vals.size();
		runs.push_back(run);
	}
	CheckRoom("values", vals, total);
	CheckRoom("lens", lens, keys.size());
	vals->resize(total);
	if (lens)
		lens->resize(keys.size());

	Val *next_value = vals->data();
	int *next_length = lens ? lens->data() : nullptr;

	for (const ps::KVPairs<Val> &run : runs) {
		next_value = std::copy(run.vals.begin(), run.vals.end(), next_value);
		if (lens)
			next_length = std::copy(run.lens.begin(), run.lens.end(), next_length);
	}
}

} // namespace kvlane_ps
