#include "server/object_save.h"

#include "base/array.h"
#include "server/lane.h"
#include "wire/message.h"

struct object_save {
	struct objects_output file;
	bool is_writing;
	struct object_lanes lanes;
	struct striped_version *striped;
	size_t striped_count, striped_capacity;
};

static void begin_here(struct lane *lane, void *argument)
{
	(void)argument;
	kvi_object_snapshot_begin(&lane->pipeline.objects.snapshot);
	kvi_lane_objects_hold(&lane->pipeline.objects, HOLD_NOTHING);
}

static void end_here(struct lane *lane, void *argument)
{
	(void)argument;
	kvi_object_snapshot_end(&lane->pipeline.objects.snapshot);
}

struct request_for_batch {
	uint64_t stripes_id; /* or 0 for the next names */
	bool is_over, lacked_memory;
};

static void take_batch_here(struct lane *lane, void *argument)
{
	struct object_snapshot *snapshot = &lane->pipeline.objects.snapshot;
	struct request_for_batch *request = argument;

	if (request->stripes_id)
		kvi_object_snapshot_take_stripe(snapshot, request->stripes_id);
	else
		request->is_over = !kvi_object_snapshot_next(snapshot);
	request->lacked_memory = snapshot->lacked_memory;
}

static int take_batch(const struct object_save *save, unsigned lane,
		      struct request_for_batch *request)
{
	int status = kvi_object_lanes_call(&save->lanes, lane, take_batch_here, request);

	return !status && request->lacked_memory ? kvi_fail_memory("the names of objects") : status;
}

static const struct list *batch_of(const struct object_save *save, unsigned lane)
{
	return &save->lanes.own[lane]->pipeline.objects.snapshot.batch;
}

static int note_striped(struct object_save *save, unsigned lane, const struct snapshot_item *item)
{
	const struct blob *blob = item->blob;
	unsigned home = save->lanes.first + lane;

	if (kvi_object_stripe(&save->lanes.map, home, blob->object_bytes, 0).bytes != blob->bytes)
		return kvi_fail(-EIO, "object \"%s\" was put with the wrong stripes: delete it",
				item->name);
	if (!array_reserve(save->striped, save->striped_capacity, save->striped_count + 1))
		return kvi_fail_memory("the list of large objects");
	save->striped[save->striped_count++] =
		(struct striped_version){blob->by_id.key, blob->object_bytes, home};
	return 0;
}

static int write_batch(struct object_save *save, unsigned lane)
{
	list_for_each(const struct snapshot_item, item, batch_of(save, lane), node) {
		const struct blob *blob = item->blob;
		const struct object_record record = {.version = blob->version,
						     .object_bytes = blob->object_bytes,
						     .id = blob->by_id.key,
						     .bytes = blob->bytes};
		int status = blob_has_stripes(blob) ? note_striped(save, lane, item) : 0;

		if (!status)
			status = kvi_objects_output_add(&save->file, record, item->name,
							blob->block.start);
		if (status)
			return status;
	}
	return 0;
}

static int write_names(struct object_save *save, unsigned lane)
{
	struct request_for_batch request = {0};
	int status = 0;

	while (!status && !request.is_over) {
		status = take_batch(save, lane, &request);
		if (!status)
			status = write_batch(save, lane);
	}
	return status;
}

int kvi_object_save_begin(const struct object_lanes *lanes, struct kvl_part listed_lanes,
			  const struct draft *draft, struct object_save **begun,
			  struct kvl_part *striped)
{
	struct object_save *save = *begun =
		aligned_alloc(_Alignof(struct object_save), sizeof(*save));

	if (!save)
		return kvi_fail_memory("a checkpoint");
	*save = (struct object_save){.is_writing = true, .lanes = *lanes};
	kvi_objects_output_open(&save->file, draft, (unsigned)lanes->control->assign.server);

	int status = kvi_object_lanes_place(&save->lanes, listed_lanes);

	for (unsigned i = 0; i < lanes->count && !status; i++)
		status = kvi_object_lanes_call(lanes, i, begin_here, NULL);
	for (unsigned i = 0; i < lanes->count && !status; i++)
		status = write_names(save, i);
	*striped = (struct kvl_part){save->striped ? (const void *)save->striped : "",
				     save->striped_count * sizeof(*save->striped)};
	return status;
}

static int write_stripe(struct object_save *save, unsigned lane,
			const struct striped_version *version)
{
	struct span stripe;

	if (!kvi_object_lanes_stripe(&save->lanes, lane, (unsigned)version->home, version->bytes,
				     &stripe) ||
	    !stripe.offset)
		return 0;

	int status = take_batch(save, lane, &(struct request_for_batch){.stripes_id = version->id});

	if (status)
		return status;

	const struct list *batch = batch_of(save, lane);
	const struct blob *blob =
		list_empty(batch) ? NULL : list_first(batch, struct snapshot_item, node)->blob;

	if (!blob || blob->bytes != stripe.bytes)
		return kvi_fail(-EIO,
				"an object of %" PRIu64
				" bytes was put without one of its stripes: delete it",
				version->bytes);
	return kvi_objects_output_add(&save->file,
				      (struct object_record){.id = version->id,
							     .offset = stripe.offset,
							     .bytes = stripe.bytes},
				      "", blob->block.start);
}

static int write_stripes(struct object_save *save, struct kvl_part striped)
{
	struct striped_version version;
	int status = 0;

	for (size_t at = 0; !status && range_fits(at, sizeof(version), striped.bytes);
	     at += sizeof(version)) {
		memcpy(&version, (const char *)striped.data + at, sizeof(version));
		if (!version.id || version.bytes > MAX_VALUE_BYTES ||
		    version.home >= save->lanes.map.lanes)
			return kvi_fail(-EPROTO, "a list of large objects makes no sense");
		for (unsigned lane = 0; lane < save->lanes.count && !status; lane++)
			status = write_stripe(save, lane, &version);
	}
	return status;
}

int kvi_object_save_finish(struct object_save *save, struct kvl_part striped,
			   struct saved_file *file)
{
	if (!save || !save->is_writing || !save->lanes.map.sums)
		return kvi_fail(-EPROTO, "a request to save is out of place");

	int status = kvi_objects_output_close(&save->file, write_stripes(save, striped));

	save->is_writing = false;
	*file = save->file.file;
	return status;
}

void kvi_object_save_end(struct object_save *save)
{
	if (!save)
		return;
	if (save->is_writing)
		kvi_objects_output_close(&save->file, -ECANCELED);
	for (unsigned i = 0; i < save->lanes.count; i++)
		kvi_lane_call(save->lanes.own[i], end_here, NULL);
	kvi_object_map_destroy(&save->lanes.map);
	free(save->striped);
	free(save);
}
