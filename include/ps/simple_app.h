/* SPDX-License-Identifier: Apache-2.0 */
/* Requests of a number and a string, between any nodes. */
#pragma once

#include "internal/postoffice.h"

namespace ps
{

struct SimpleData {
	int head;
	std::string body;
	int sender; /* a node id */
	int timestamp;
	int customer_id;
};

/*
 * Each app has a thread, on which its handles and callbacks run one at a time. An exception from
 * one of them fails the job. Any thread may call any method.
 */
class SimpleApp
{
public:
	using Handle = std::function<void(const SimpleData &received, SimpleApp *app)>;

	explicit SimpleApp(int app_id, int customer_id)
	    : SimpleApp(app_id, customer_id, {kvlane_ps::kJoint, false})
	{
	}

	/* Of customer 0. */
	explicit SimpleApp(int app_id) : SimpleApp(app_id, 0, {kvlane_ps::kJoint, true})
	{
	}

	SimpleApp(const SimpleApp &) = delete;
	SimpleApp &operator=(const SimpleApp &) = delete;

	virtual ~SimpleApp()
	{
		Retire();
	}

	/* To a node or a group, which may include this node. Returns a timestamp for Wait. */
	int Request(int head, const std::string &body, int node_or_group)
	{
		kvlane_ps::Request request;
		kvlane_ps::Message message(kvlane_ps::Kind::kSimple, body);

		Postoffice::Get()->GetNodeIDs(node_or_group); /* throws if there is none */
		message.header.head = head;
		request.messages.emplace_back(node_or_group, message);
		if (response_handle_.get())
			request.on_reply = [this, head](const kvlane_ps::Message &reply) {
				(*response_handle_.get())({head, reply.Body(), reply.sender,
							   reply.header.timestamp, customer_id_},
							  this);
			};
		return Submit(std::move(request));
	}

	/* Returns once every response has come and been handled; throws if the request failed. */
	void Wait(int timestamp)
	{
		endpoint_->inbox.AllowDefault();
		endpoint_->outbox.Wait(timestamp);
	}

	/* Once for each request, at any time. */
	void Response(const SimpleData &request, const std::string &body = "")
	{
		Answer(request.sender, request.customer_id, request.timestamp,
		       kvlane_ps::Message(kvlane_ps::Kind::kResponse, body));
	}

	/* Without one, each request gets an empty response. */
	void set_request_handle(const Handle &handle)
	{
		CheckGiven(handle, "set_request_handle");
		SetHandler(kvlane_ps::Kind::kSimple,
			   [this, handle](const kvlane_ps::Message &request) {
				   const kvlane_ps::Header &header = request.header;

				   handle({header.head, request.Body(), request.sender,
					   header.timestamp, header.customer},
					  this);
			   });
	}

	/* For the responses to later requests. */
	void set_response_handle(const Handle &handle)
	{
		CheckGiven(handle, "set_response_handle");
		response_handle_.set(handle);
	}

private:
	template <typename>
	friend class KVWorker;
	template <typename>
	friend class KVServer;

	SimpleApp(int app_id, int customer_id, kvlane_ps::Audience audience)
	    : app_id_(app_id), customer_id_(customer_id), joint_groups_(audience.groups),
	      endpoint_(kvlane_ps::Process::Get().Attach(app_id, customer_id, audience))
	{
	}

	/* Those of the node's that this app speaks for. */
	int groups() const
	{
		return kvlane_ps::Process::Get().node.plan().is_joint() ? joint_groups_
									: kvlane_ps::kEveryGroup;
	}

	template <typename Given>
	static void CheckGiven(const Given &given, const char *call)
	{
		if (!given)
			kvlane_ps::Throw(call, ": the argument is null");
	}

	int Submit(kvlane_ps::Request request)
	{
		return endpoint_->outbox.Submit(std::move(request), groups());
	}

	void SetHandler(kvlane_ps::Kind kind, kvlane_ps::Inbox::Handler handler)
	{
		endpoint_->inbox.SetHandler(kind, std::move(handler));
	}

	void Answer(int sender, int customer, int timestamp, const kvlane_ps::Message &reply) const
	{
		kvlane_ps::Process::Get().unanswered.Answer(
			kvlane_ps::Unanswered::RequestId(app_id_, sender, customer, timestamp,
							 groups()),
			reply);
	}

	/* Each class calls this before its members go, since a running handle may use them. */
	void Retire()
	{
		if (retired_)
			return;
		retired_ = true;
		endpoint_->inbox.Stop();
		endpoint_->outbox.Abandon();
		endpoint_->inbox.Detach();
	}

	const int app_id_, customer_id_, joint_groups_;
	kvlane_ps::Endpoint *const endpoint_;
	bool retired_ = false;
	kvlane_ps::Slot<Handle> response_handle_;
};

} // namespace ps
