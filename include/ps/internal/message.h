/* SPDX-License-Identifier: Apache-2.0 */
/* What travels in a kvlane message: a header, keys, values and lengths, a part each. */
#pragma once

#include <array>

#include "../sarray.h"
#include "layout.h"

namespace kvlane_ps
{

/* Changes with the format. */
const uint64_t kMessageTag = 0x70732d6c69746532;

enum class Kind : int32_t {
	/* Requests. */
	kSimple,
	kPairs,
	kPing,    /* `head` is the bytes of a key; that of the response is the id of its node */
	kBarrier, /* the sender's customer is in its barrier number `timestamp` */
	kEnding,  /* a worker is on its way to Finalize's barrier */
	kGoodbye, /* the sender is in Finalize, and waits for no response that a handler put off */
	/* Replies. */
	kResponse,
	kRefusal, /* the body says why */
	kDismissal,
};

struct Header {
	Kind kind;
	int32_t app, customer, timestamp;
	int32_t head; /* or cmd */
	int32_t priority, push, pull;
	int32_t server; /* the id of a joint node's server, in its requests and in a goodbye */
};

struct Message {
	enum { kParts = 4 };

	explicit Message(Kind kind, const std::string &body = "") : header()
	{
		header.kind = kind;
		vals.CopyFrom(body.data(), body.size());
	}

	/* Shares the message's memory. */
	explicit Message(const kvl_message &received)
	    : header(), sender(IdOf(received.role, received.rank)),
	      receiver(GroupOf(IdOf(received.to_role, 0)))
	{
		kvl_kept *kept = nullptr;

		if (!Fits(received))
			Throw(NameOf(sender), " runs no ps-lite program of this version");
		if (kvl_keep(&received, &kept))
			Throw(kvl_error());

		const std::shared_ptr<kvl_kept> keeper(kept, kvl_release);

		std::memcpy(&header, received.parts[0].data, sizeof(header));
		if (header.server && header.kind != Kind::kGoodbye)
			sender = header.server;
		keys = Share(received.parts[1], keeper);
		vals = Share(received.parts[2], keeper);
		lens = Share(received.parts[3], keeper);
	}

	static Message Ping()
	{
		Message ping(Kind::kPing);

		ping.header.head = sizeof(ps::Key);
		return ping;
	}

	static bool Fits(const kvl_message &received)
	{
		return received.tag == kMessageTag && received.part_count == kParts &&
		       received.parts[0].bytes == sizeof(Header);
	}

	std::array<kvl_part, kParts> Parts() const
	{
		return {{{&header, sizeof(header)},
			 {keys.data(), keys.size()},
			 {vals.data(), vals.size()},
			 {lens.data(), lens.size()}}};
	}

	std::string Body() const
	{
		return std::string(vals.begin(), vals.end());
	}

	Header header;
	int sender = 0;
	int receiver = 0; /* a group, since a joint node is in two */
	ps::SArray<char> keys, vals, lens;

private:
	static ps::SArray<char> Share(const kvl_part &part, const std::shared_ptr<kvl_kept> &keeper)
	{
		ps::SArray<char> bytes;

		if (part.bytes)
			bytes.reset(static_cast<char *>(const_cast<void *>(part.data)), part.bytes,
				    [keeper](char *) {});
		return bytes;
	}
};

} // namespace kvlane_ps
