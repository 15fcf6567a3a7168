/* What the sends of every path share: the envelope, and the receiver's answer.
 *
 * A payload goes inline with its envelope, which is MPI's eager protocol, or is announced and waits
 * to be asked for, which is its rendezvous protocol. */
#pragma once

#include "engine/group.h"

extern const sw_request_ops_t sw_send_ops;

/* For a request that is prepared. Fails only if its path does, having sent nothing. */
sw_status_t sw_send_start(sw_request_t *request);

/* For a path's `send`: post the envelope with the payload, or alone. With `lend` the receiver may
 * read the tensor. Release an announcement with sw_send_retract(), once the receiver needs nothing
 * more of it. */
void sw_send_inline(sw_request_t *request);
void sw_send_announce(sw_request_t *request, uint8_t flags, bool lend);
void sw_send_retract(sw_request_t *request);
/* Make the receiver discard whatever it reads from the tensor from now on. */
void sw_send_revoke_reads(sw_request_t *request);

bool sw_send_on_answer(const sw_inbound_t *inbound);

/* For a path's `explain`, in a report: the send does not fit in what `setting` allows. */
void sw_send_report_no_room(const sw_request_t *request, const char *setting, sw_text_t *text);

/* Someone waits for the request, so any unmatched sends of it should be buffered soon. */
void sw_request_hurry(sw_request_t *request);

/* The id of a send that has been announced. */
static inline uint64_t sw_send_id(const sw_request_t *request)
{
    return request->send.by_id.key[0];
}

/* Field by field: copying a struct that was just built makes the load wait for every store. */
static inline void sw_send_fill_envelope(sw_envelope_t *envelope, const sw_group_t *group,
                                         sw_route_t route, const sw_layout_t *layout)
{
    envelope->type = SW_FRAME_INLINE;
    envelope->flags = 0;
    envelope->dtype = (uint8_t)layout->dtype;
    envelope->ndim = (uint8_t)layout->ndim;
    envelope->source = (uint16_t)group->rank;
    envelope->channel = (uint16_t)route.channel;
    envelope->group = group->members[route.rank].group_id;
    envelope->tag = route.tag;
}
