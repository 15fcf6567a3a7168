#include "engine/dispatch.h"

#include "engine/barrier.h"
#include "engine/cuda.h"
#include "engine/group.h"
#include "engine/liveness.h"
#include "engine/peer.h"
#include "engine/receive.h"
#include "engine/send.h"

#include <string.h>

/* The member table of a group that is still being joined is not known yet. */
static bool is_member(const sw_group_t *group, int rank, const sw_peer_t *peer)
{
    return rank >= 0 && rank < group->size &&
           (group->state == SW_GROUP_JOINING || group->members[rank].peer == peer);
}

static bool dispatch_message(sw_peer_t *peer, const char *frame, size_t size)
{
    sw_envelope_t envelope;
    int64_t shape[SW_MAX_DIMS];
    memcpy(&envelope, frame, sizeof envelope);
    size_t head = sizeof envelope + envelope.ndim * sizeof *shape;
    if (envelope.ndim > SW_MAX_DIMS || envelope.channel >= SW_CHANNEL_COUNT || size < head)
        return false;
    memcpy(shape, frame + sizeof envelope, head - sizeof envelope);
    sw_heading_t heading = {
        .group = sw_group_find(envelope.group),
        .peer = peer,
        .source = envelope.source,
        .channel = (sw_channel_t)envelope.channel,
        .tag = envelope.tag,
        .memory = envelope.flags & SW_FLAG_CUDA ? SW_MEMORY_CUDA : SW_MEMORY_CPU,
    };
    if (sw_layout_init(&heading.layout, envelope.dtype, envelope.ndim, shape) != SW_OK ||
        (heading.group && !is_member(heading.group, heading.source, peer)))
        return false;
    if (heading.group && heading.group->state > SW_GROUP_OPEN)
        heading.group = NULL;
    if (heading.group)
        heading.number = ++heading.group->members[heading.source].messages_received;

    if (envelope.type == SW_FRAME_INLINE) {
        if (size - head != heading.layout.size ||
            (heading.memory == SW_MEMORY_CUDA && size != head))
            return false;
        sw_receive_on_inline(&heading, frame + head);
        return true;
    }
    sw_offer_t offer;
    if (size - head != sizeof offer || heading.layout.size == 0)
        return false;
    memcpy(&offer, frame + head, sizeof offer);
    if (offer.id == 0)
        return false;
    sw_receive_on_announce(&heading, &offer, envelope.flags & SW_FLAG_URGED);
    return true;
}

static bool dispatch_to_group(sw_peer_t *peer, const sw_control_t *frame)
{
    sw_group_t *group = sw_group_find(frame->subject);
    if (!group)
        return true;
    if (!is_member(group, frame->index, peer))
        return false;
    if (frame->type == SW_FRAME_LEAVE)
        sw_liveness_on_leave(group, frame);
    else
        sw_barrier_on_frame(group, frame);
    return true;
}

bool sw_dispatch(sw_peer_t *peer, const void *frame, size_t size)
{
    if (size < sizeof(sw_envelope_t))
        return false;
    uint8_t type = *(const uint8_t *)frame;
    if (type == SW_FRAME_INLINE || type == SW_FRAME_ANNOUNCE)
        return dispatch_message(peer, frame, size);

    sw_control_t control;
    if (size < sizeof control)
        return false;
    memcpy(&control, frame, sizeof control);
    switch (type) {
    case SW_FRAME_URGE:
        sw_receive_on_urge(peer, control.subject);
        return true;
    case SW_FRAME_DATA:
        return sw_receive_on_data(peer, control.subject, (const char *)frame + sizeof control,
                                  size - sizeof control);
    case SW_FRAME_PIECE:
        return sw_cuda_on_piece(peer, &control);
    case SW_FRAME_CLEAR:
    case SW_FRAME_TAKEN:
    case SW_FRAME_REFUSED:
        sw_send_on_answer(peer, &control);
        return true;
    case SW_FRAME_CREDIT:
        peer->charged -= SW_MIN(control.count, peer->charged);
        return true;
    case SW_FRAME_ARENA:
        sw_cuda_on_arena(peer, &control);
        return true;
    case SW_FRAME_LEAVE:
    case SW_FRAME_ARRIVE:
    case SW_FRAME_RELEASE:
    case SW_FRAME_ROLL_CALL:
    case SW_FRAME_PRESENT:
        return dispatch_to_group(peer, &control);
    default:
        return false;
    }
}
