#include "transfer/message.h"

#include "base/copy.h"
#include "engine/describe.h"
#include "member/departure.h"
#include "transfer/budget.h"
#include "transfer/match.h"

#include <stdlib.h>
#include <string.h>

static SW_STATE sw_table_t announced; /* to us, and not all here */

static sw_message_t *new_message(const sw_message_header_t *header, size_t extra)
{
    sw_message_t *message =
        malloc(sizeof *message + (size_t)header->layout.ndim * sizeof *message->shape + extra);
    if (!message)
        return NULL;
    memset(message, 0, sizeof *message);
    message->header = *header;
    message->header.layout = sw_layout_copy(&header->layout, message->shape);
    sw_list_init(&message->task.node);
    sw_list_init(&message->buffering.task.node);
    sw_list_init(&message->pieces);
    sw_list_append(&header->group->messages, &message->in_group);
    return message;
}

static char *inline_payload(sw_message_t *message)
{
    return (char *)(message->shape + message->header.layout.ndim);
}

static void hold_whole(sw_message_t *message, char *bytes)
{
    message->held = bytes;
    message->arrived = message->header.layout.size;
    message->header.peer->budget.buffered += sw_budget_cost(&message->header.layout);
}

sw_message_t *sw_message_new_inline(const sw_message_header_t *header, const void *payload)
{
    sw_message_t *message = new_message(header, header->layout.size);
    if (message) {
        hold_whole(message, inline_payload(message));
        sw_copy(message->held, payload, header->layout.size);
    }
    return message;
}

sw_message_t *sw_message_new_held(const sw_message_header_t *header, char *buffer)
{
    sw_message_t *message = new_message(header, 0);
    if (message && buffer)
        hold_whole(message, buffer);
    return message;
}

sw_message_t *sw_message_new_announced(const sw_message_header_t *header, const sw_offer_t *offer)
{
    sw_message_t *message = new_message(header, 0);
    if (!message)
        return NULL;
    message->offer = *offer;
    if (header->path->out_of_band)
        message->arrived = header->layout.size;
    else
        sw_table_insert(&announced, &message->by_id, offer->id, sw_peer_id(header->peer));
    return message;
}

sw_message_t *sw_message_find(const sw_peer_t *peer, uint64_t id)
{
    return SW_TABLE_FIND(&announced, id, sw_peer_id(peer), sw_message_t, by_id);
}

bool sw_message_add_arrived(sw_message_t *message, size_t size)
{
    message->arrived += size;
    if (message->arrived < message->header.layout.size)
        return false;
    sw_table_remove(&announced, &message->by_id);
    return true;
}

void sw_message_unmatch(sw_message_t *message)
{
    message->request->receive.message = NULL;
    message->request = NULL;
}

void sw_message_stream(sw_message_t *message)
{
    message->flow = SW_FLOW_STREAMING;
    sw_peer_post_control(message->header.peer, (sw_control_t){.type = SW_FRAME_CLEAR,
                                                              .subject = message->offer.id,
                                                              .count = message->arrived});
}

/* ---- Buffering ---- */

bool sw_message_make_room(sw_message_t *message)
{
    const sw_layout_t *layout = &message->header.layout;
    if (!message->held && (message->held = sw_buffer_new(layout->size)))
        message->header.peer->budget.buffered += sw_budget_cost(layout);
    return message->held;
}

/* Without memory the send just goes on waiting, as it would past the budget. */
static bool try_to_hold(sw_message_t *message)
{
    const sw_message_header_t *header = &message->header;
    if (header->peer->budget.buffered + sw_budget_cost(&header->layout) >
            sw_engine.settings.send_budget ||
        !sw_message_make_room(message))
        return false;
    header->path->fetch(message);
    return true;
}

void sw_message_buffer(sw_message_t *message)
{
    const sw_message_header_t *header = &message->header;
    if (message->flow == SW_FLOW_NONE && header->path->fetch &&
        sw_budget_cost(&header->layout) <= sw_engine.settings.send_budget && !try_to_hold(message))
        sw_list_move_to_end(&header->peer->budget.waiting, &message->task.node);
}

static void buffer_in_spare_time(sw_task_t *task)
{
    sw_message_buffer(SW_CONTAINER(task, sw_message_t, buffering.task));
}

/* When both ends wait, as they do if both send first, only buffering gets them on. Our own wait may
 * be about to end, though, so it gets a fraction of the time that the extra copy would take. */
static void buffer_if_idle(sw_message_t *message)
{
    enum { BYTES_PER_NS = 64 };
    size_t size = SW_MIN(message->header.layout.size, sw_engine.settings.send_budget);
    if (message->flow == SW_FLOW_NONE)
        sw_progress_when_idle(&message->buffering, buffer_in_spare_time,
                              SW_US + (int64_t)(size / BYTES_PER_NS));
}

bool sw_message_on_buffer(const sw_inbound_t *inbound)
{
    sw_message_t *message = sw_message_find(inbound->peer, inbound->frame->subject);
    if (message && inbound->frame->flags & SW_FLAG_IF_IDLE)
        buffer_if_idle(message);
    else if (message)
        sw_message_buffer(message);
    return true;
}

/* ---- Ending ---- */

char *sw_message_take_buffer(sw_message_t *message)
{
    sw_peer_t *peer = message->header.peer;
    char *held = message->held;
    if (!held)
        return NULL;
    message->held = NULL;
    peer->budget.buffered -= sw_budget_cost(&message->header.layout);
    while (!sw_list_empty(&peer->budget.waiting) &&
           try_to_hold(SW_CONTAINER(peer->budget.waiting.next, sw_message_t, task.node)))
        continue;
    return held == inline_payload(message) ? NULL : held;
}

static void drop_payload(sw_message_t *message)
{
    sw_list_remove(&message->task.node);
    if (message->offer.id) {
        sw_list_remove(&message->buffering.task.node);
        sw_table_remove(&announced, &message->by_id);
        if (message->header.path->drop_payload)
            message->header.path->drop_payload(message);
    }
    sw_buffer_free(sw_message_take_buffer(message));
}

static void mark_lost(sw_message_t *message)
{
    message->lost = true;
    drop_payload(message);
}

void sw_message_free(sw_message_t *message, sw_frame_type_t answer)
{
    size_t size = message->header.layout.size;
    bool unanswered = size == 0 && message->offer.id && message->flow == SW_FLOW_NONE;
    if (!message->lost && (message->arrived < size || unanswered))
        sw_peer_post_control(message->header.peer,
                             (sw_control_t){.type = (uint8_t)answer, .subject = message->offer.id});
    if (message->request)
        sw_message_unmatch(message);
    sw_match_remove_message(message);
    sw_list_remove(&message->in_group);
    drop_payload(message);
    if (!message->refunded)
        sw_budget_refund_for(&message->header);
    free(message);
}

static void on_group_closing(sw_group_t *group, sw_text_t *report)
{
    size_t count = 0;
    sw_text_t first = {""};
    SW_FOR_EACH (sw_message_t, message, in_group, &group->messages) {
        if (count++ == 0)
            first = sw_header_text(&message->header);
        sw_message_free(message, SW_FRAME_REFUSED);
    }
    if (count)
        sw_text_append(report, " It never received %zu message(s); the first is %s.", count,
                       first.chars);
}

/* Messages that are all here stay receivable, and so do sends whose last copy is queued. */
static void on_member_gone(sw_group_t *group, int rank)
{
    SW_FOR_EACH (sw_message_t, message, in_group, &group->messages) {
        if (message->header.source == rank && message->arrived < message->header.layout.size)
            mark_lost(message);
    }
    SW_EACH_REQUEST (request, &group->transfers) {
        const sw_message_t *message = request->kind == SW_RECEIVE ? request->receive.message : NULL;
        bool safe = (message && !message->lost) || sw_request_has(request, SW_GPU_ENQUEUED);
        if (request->rank == rank && !safe)
            sw_request_fail(request, sw_departure_check_member(group, rank));
    }
}

static void stop(void)
{
    sw_table_clear(&announced);
}

const sw_module_t sw_message_module = {
    .stop = stop, .member_gone = on_member_gone, .group_closing = on_group_closing};
