#include "fabric.h"

static struct machine_gauges *gauges_of(const struct qp *qp)
{
	return &fabric->gauges.machines[planned_machine(qp->port)];
}

const struct machine_gauges *verbs_model_gauges(unsigned machine)
{
	return &fabric->gauges.machines[machine];
}

static void raise_to(_Atomic uint64_t *most, uint64_t value)
{
	uint64_t known = *most;

	while (known < value && !atomic_compare_exchange_weak(most, &known, value))
		continue;
}

void gauge_posted(const struct qp *qp, struct send *send)
{
	struct machine_gauges *own = gauges_of(qp);
	unsigned port = qp->port->index, sources = 0;
	uint64_t bytes = send->local.length;

	send->crossings = own->crossings;
	if (send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && send->local.length)
		own->crossings_at_last_frame = send->crossings;
	if (send->opcode != IBV_WR_RDMA_READ || !qp->peer)
		return;
	raise_to(&own->most_read_bytes[port],
		 atomic_fetch_add(&own->read_bytes[port], bytes) + bytes);
	own->reads_from[planned_machine(qp->peer->port)]++;
	for (unsigned machine = 0; machine < MAX_MODEL_MACHINES; machine++)
		sources += own->reads_from[machine] > 0;
	raise_to(&own->most_sources, sources);
	own->sum_of_sources += sources;
	own->reads++;
}

void gauge_polled(const struct qp *qp, const struct send *send)
{
	struct machine_gauges *own = gauges_of(qp);

	if (qp->state != IBV_QPS_RTS || !qp->peer)
		return;
	if (!send) {
		raise_to(&own->crossings, gauges_of(qp->peer)->crossings_at_last_frame + 1);
		return;
	}
	if (send->opcode != IBV_WR_RDMA_WRITE_WITH_IMM) /* nothing waits for that of a frame */
		raise_to(&own->crossings, send->crossings + 2);
	if (send->opcode == IBV_WR_RDMA_READ) {
		own->read_bytes[qp->port->index] -= send->local.length;
		own->reads_from[planned_machine(qp->peer->port)]--;
	}
}

void verbs_model_withhold(uint64_t reads, uint64_t writes)
{
	fabric->gauges.withheld_reads = reads;
	fabric->gauges.withheld_writes = writes;
	ring_card();
}

uint64_t completion_due(const struct qp *qp, const struct send *send)
{
	uint64_t withheld = send->opcode == IBV_WR_RDMA_READ    ? fabric->gauges.withheld_reads
			    : send->opcode == IBV_WR_RDMA_WRITE ? fabric->gauges.withheld_writes
								: 0;

	return withheld >> planned_machine(qp->peer->port) & 1 ? NEVER : send->due;
}
