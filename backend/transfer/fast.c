#include "transfer/fast.h"

#include "base/system.h"
#include "engine/inbound.h"
#include "link/shm/shm.h"
#include "transfer/budget.h"
#include "transfer/match.h"
#include "transfer/overlap.h"
#include "transfer/send.h"

enum { RING_POLLS = 100 };

static bool has_a_ring(const sw_peer_t *peer)
{
    return peer->link.transport == &sw_shm_transport;
}

static bool way_is_clear(const sw_group_t *group, const sw_member_t *member,
                         const sw_layout_t *layout)
{
    const sw_peer_t *peer = member->peer;
    return layout->size <= SW_INLINE_MAX && group->state == SW_GROUP_OPEN && member->owed_leave &&
           member->presence == SW_MEMBER_PRESENT && has_a_ring(peer) &&
           sw_list_empty(&peer->out.backlog) && sw_budget_allows(peer, sw_budget_cost(layout)) &&
           sw_engine.last_failure == SW_OK && !group->retry_guards[SW_SEND] &&
           sw_list_empty(&sw_engine.polled_transfers);
}

bool sw_send_at_once(sw_request_t *request, sw_group_t *group, const sw_tensor_t *tensor,
                     const sw_layout_t *layout, sw_route_t route)
{
    sw_member_t *member = &group->members[route.rank];
    /* A collective's memory was checked at its post, and may lie in its own reservation. */
    if (tensor->memory != SW_MEMORY_CPU || !way_is_clear(group, member, layout) ||
        (route.channel != SW_CHANNEL_COLLECTIVE &&
         sw_overlap_is_awaited(tensor->data, layout->size)))
        return false;
    int64_t posted_at = sw_tracing() ? sw_now() : 0;
    size_t head_size = sizeof(sw_envelope_t) + (size_t)layout->ndim * sizeof(int64_t);
    sw_envelope_t *envelope = sw_shm_reserve(&member->peer->link, head_size + layout->size);
    if (!envelope)
        return false;
    /* The receiver polls the first line, so that is written last and all at once. */
    sw_ring_fill(&sw_shm(&member->peer->link)->out, (char *)envelope + head_size, tensor->data,
                 layout->size);
    sw_send_fill_envelope(envelope, group, route, layout);
    sw_layout_copy(layout, (int64_t *)(envelope + 1));
    sw_ring_commit(&sw_shm(&member->peer->link)->out, head_size + layout->size);

    /* The rest is done while the message is on its way. */
    sw_budget_charge(member->peer, layout);
    sw_peer_count_frame(member->peer);
    sw_request_init(request, &sw_send_ops, group, tensor, layout, route);
    request->number = sw_member_count_sent(member, layout->size);
    if (sw_tracing()) {
        sw_trace_note_post(request, posted_at);
        sw_trace_request(request);
    }
    sw_request_end_at_once(request);
    sw_engine_note_post();
    sw_shm_notify(&member->peer->link, false);
    return true;
}

/* If the frame is the very message that this receive expects, shape and all, complete it. */
static bool receive_if_expected(sw_request_t *request, const void *frame, size_t size)
{
    const sw_envelope_t *envelope = frame;
    const int64_t *shape = (const int64_t *)(envelope + 1);
    const sw_layout_t *layout = &request->layout;
    sw_group_t *group = request->group;
    if (size != sizeof *envelope + (size_t)layout->ndim * sizeof *shape + layout->size ||
        envelope->type != SW_FRAME_INLINE || envelope->flags != 0 ||
        envelope->group != group->by_id.key[0] || envelope->source != request->rank ||
        envelope->channel != request->channel || envelope->tag != request->tag ||
        envelope->dtype != layout->dtype || envelope->ndim != layout->ndim ||
        request->memory != SW_MEMORY_CPU || !sw_match_is_next(request))
        return false;
    for (int i = 0; i < layout->ndim; i++) {
        if (shape[i] != layout->shape[i])
            return false;
    }
    sw_copy(request->data, shape + layout->ndim, layout->size);
    sw_member_t *member = &group->members[request->rank];
    request->number = sw_member_count_received(member);
    sw_group_count_bytes(group, request->rank, SW_PATH_INLINE, layout->size);
    atomic_store_explicit(&request->source, request->rank, memory_order_relaxed);
    sw_match_remove_receive(request);
    sw_budget_refund(member->peer, sw_budget_cost(layout));
    if (request->claim.order)
        sw_overlap_release(request);
    sw_request_complete(request);
    return true;
}

sw_ring_poll_t sw_poll_ring(sw_request_t *receive)
{
    /* What the last sw_engine_leave() told the peers and the progress thread still holds, unless
     * the doorbell asks for every frame, or some other frame is read here. */
    bool settled = !sw_progress_note_caller();
    if (receive->kind != SW_RECEIVE || receive->rank == SW_ANY_SOURCE ||
        sw_request_has_ended(receive) || sw_progress_wants_every_frame() ||
        sw_engine.settings.spin_time == 0)
        return SW_RING_POLL_PENDING;
    sw_peer_t *peer = receive->group->members[receive->rank].peer;
    if (!has_a_ring(peer) || !sw_shm(&peer->link)->in.ring)
        return SW_RING_POLL_PENDING;
    for (int polls = 0; polls < RING_POLLS && !peer->link.paused && !sw_engine_is_wanted();
         polls++) {
        size_t size;
        const void *frame = sw_ring_peek(&sw_shm(&peer->link)->in, &size);
        if (!frame) {
            sw_cpu_relax();
        } else if (receive_if_expected(receive, frame, size)) {
            sw_shm_release(&peer->link, size);
            /* The CREDIT frame that it posted may be in the backlog, or have found the link ended.
             */
            settled = settled && sw_list_empty(&peer->out.backlog) && !peer->link.end;
            return settled ? SW_RING_POLL_SETTLED : SW_RING_POLL_COMPLETE;
        } else if (sw_peer_read_frame(peer) && !sw_request_has_ended(receive)) {
            settled = false;
        } else {
            break;
        }
    }
    return sw_request_has_ended(receive) ? SW_RING_POLL_COMPLETE : SW_RING_POLL_PENDING;
}
