#include "engine/dispatch.h"

#include "engine/accord.h"
#include "engine/barrier.h"
#include "engine/cuda.h"
#include "engine/inbox.h"
#include "engine/inquiry.h"
#include "engine/join.h"
#include "engine/liveness.h"
#include "engine/loss.h"
#include "engine/nccl_lane.h"
#include "engine/outbox.h"
#include "engine/peer.h"
#include "engine/receive.h"
#include "engine/roll_call.h"
#include "engine/send.h"
#include "engine/watchdog.h"

#include <string.h>

/* The member table of a group that is still being joined is not known yet. */
static bool is_member(const sw_group_t *group, int rank, const sw_peer_t *peer)
{
    return rank >= 0 && rank < group->size &&
           (group->state == SW_GROUP_JOINING || group->members[rank].peer == peer);
}

static bool dispatch_offer(const sw_heading_t *heading, uint8_t flags, const char *body,
                           size_t size)
{
    sw_offer_t offer;
    if (size != sizeof offer)
        return false;
    memcpy(&offer, body, sizeof offer);
    if (offer.id == 0 || sw_message_find(heading->peer, offer.id) ||
        (flags & SW_FLAG_NCCL && !sw_heading_has_gpu_bytes(heading)))
        return false;
    sw_receive_on_announce(heading, &offer, flags);
    return true;
}

static bool dispatch_message(sw_peer_t *peer, const char *frame, size_t size)
{
    sw_envelope_t envelope;
    int64_t shape[SW_MAX_DIMS];
    memcpy(&envelope, frame, sizeof envelope);
    size_t head = sizeof envelope + envelope.ndim * sizeof *shape;
    if (envelope.ndim > SW_MAX_DIMS || envelope.channel >= SW_CHANNEL_COUNT || size < head)
        return false;
    for (size_t i = 0; i < envelope.ndim; i++)
        memcpy(&shape[i], frame + sizeof envelope + i * sizeof *shape, sizeof *shape);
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
    if (SW_COUNTING && heading.group)
        heading.number = ++heading.group->members[heading.source].messages_received;

    if (envelope.type == SW_FRAME_ANNOUNCE)
        return dispatch_offer(&heading, envelope.flags, frame + head, size - head);
    if (size - head != heading.layout.size || (heading.memory == SW_MEMORY_CUDA && size != head))
        return false;
    sw_receive_on_inline(&heading, frame + head);
    return true;
}

static bool dispatch_to_group(sw_peer_t *peer, const sw_control_t *frame, const char *body,
                              size_t size)
{
    sw_group_t *group = sw_group_find(frame->subject);
    if (group && !is_member(group, frame->index, peer))
        return false;
    if (frame->type == SW_FRAME_ROLL_CALL)
        sw_roll_call_on_call(peer, group, frame);
    else if (!group)
        return true;
    else if (frame->type == SW_FRAME_TABLE)
        return sw_group_on_table(group, body, size);
    else if (frame->type == SW_FRAME_LANE)
        return sw_nccl_on_frame(group, frame, body, size);
    else if (frame->type == SW_FRAME_HEARSAY)
        return sw_liveness_on_hearsay(group, frame);
    else if (frame->type == SW_FRAME_DECLARE || frame->type == SW_FRAME_DISPUTE)
        return sw_accord_on_frame(group, frame, body, size);
    else if (frame->type == SW_FRAME_LEAVE)
        sw_liveness_on_leave(group, frame);
    else if (frame->type == SW_FRAME_PRESENT)
        sw_roll_call_on_answer(group, frame);
    else
        sw_barrier_on_frame(group, frame);
    return true;
}

/* Over TCP the bytes follow the frame, so that they can be read straight to their place. */
static bool dispatch_payload(sw_peer_t *peer, const sw_control_t *frame, const char *body,
                             size_t size)
{
    bool is_data = frame->type == SW_FRAME_DATA;
    if (!sw_peer_is_remote(peer))
        return is_data ? sw_receive_on_data(peer, frame->subject, body, size)
                       : sw_cuda_on_piece(peer, frame);
    size_t bulk_size = is_data ? frame->count : frame->slot.size;
    bool has_place = is_data ? !sw_message_find(peer, frame->subject) ||
                                   sw_receive_place(peer, frame->subject, bulk_size)
                             : sw_cuda_piece_place(peer, frame) != NULL;
    if (size != 0 || bulk_size == 0 || !has_place)
        return false;
    peer->bulk = *frame;
    peer->bulk_left = bulk_size;
    return true;
}

static bool dispatch_control(sw_peer_t *peer, const sw_control_t *frame, const char *body,
                             size_t size)
{
    switch (frame->type) {
    case SW_FRAME_URGE:
        sw_receive_on_urge(peer, frame->subject);
        return true;
    case SW_FRAME_DATA:
    case SW_FRAME_PIECE:
        return dispatch_payload(peer, frame, body, size);
    case SW_FRAME_CLEAR:
    case SW_FRAME_TAKEN:
    case SW_FRAME_REFUSED:
        sw_send_on_answer(peer, frame);
        return true;
    case SW_FRAME_CREDIT:
        peer->charged -= SW_MIN(frame->count, peer->charged);
        return true;
    case SW_FRAME_ARENA:
        return sw_inbox_on_arena(peer, frame);
    case SW_FRAME_FREED:
        return sw_outbox_on_freed(peer, frame);
    case SW_FRAME_PROVEN:
        sw_outbox_on_verdict(peer, frame, body, size);
        return true;
    case SW_FRAME_ECHO:
        sw_peer_on_echo(peer, frame);
        return true;
    case SW_FRAME_FIRST_LOSS:
        return sw_loss_on_rumour(body, size);
    case SW_FRAME_STRANDED:
        peer->stranded = frame->count != 0;
        return true;
    case SW_FRAME_QUESTION:
    case SW_FRAME_TESTIMONY:
        return sw_inquiry_on_frame(frame, body, size);
    case SW_FRAME_CLAIM:
        sw_watchdog_on_claim(frame);
        return true;
    default:
        return frame->type < SW_FRAME_COUNT && dispatch_to_group(peer, frame, body, size);
    }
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
    return dispatch_control(peer, &control, (const char *)frame + sizeof control,
                            size - sizeof control);
}
