#include "path/host/host.h"

#include "base/copy.h"
#include "engine/group.h"
#include "engine/inbound.h"
#include "path/host/proxied.h"

#include <string.h>

enum { LARGER_THAN_CACHES = 16 << 20 }; /* with its source, it fills a typical last-level cache */

static void copy_slice(sw_task_t *task);

static bool should_pull(const sw_message_t *message)
{
    sw_choice_t setting = sw_engine.settings.single_copy;
    const sw_link_t *link = &message->header.peer->link;
    return setting != SW_CHOICE_OFF && message->offer.buffer.address && link->transport->read &&
           link->transport->should_read(link, setting == SW_CHOICE_ON);
}

static bool is_delivered(const sw_message_t *message)
{
    return message->request && message->arrived == message->header.layout.size &&
           message->held_delivered == message->held_end;
}

/* Completes the receive, or keeps the message in line for as long as we have copying to do. */
static void settle(sw_message_t *message)
{
    sw_request_t *request = message->request;
    if (is_delivered(message)) {
        sw_message_free(message, SW_FRAME_TAKEN);
        sw_request_complete(request);
    } else if (message->held_delivered < message->held_end ||
               (message->flow == SW_FLOW_PULLING &&
                message->arrived < message->header.layout.size)) {
        sw_progress_copy(&message->task, copy_slice);
    } else {
        sw_list_remove(&message->task.node);
    }
}

static char *next_destination(const sw_message_t *message)
{
    return (message->request ? message->request->data : message->held) + message->arrived;
}

static bool add_arrived(sw_message_t *message, size_t size, sw_path_t path)
{
    sw_group_count_bytes(message->header.group, message->header.source, path, size);
    return sw_message_add_arrived(message, size);
}

static void pull_slice(sw_message_t *message)
{
    sw_peer_t *peer = message->header.peer;
    size_t size = SW_MIN(SW_SLICE, message->header.layout.size - message->arrived);
    if (!should_pull(message) ||
        !peer->link.transport->read(&peer->link, &message->offer.buffer, message->offer.id,
                                    message->arrived, next_destination(message), size))
        sw_message_stream(message); /* harmless if the sender has gone, which its link will show */
    else if (add_arrived(message, size, SW_PATH_SINGLE_COPY))
        sw_peer_post_control(peer,
                             (sw_control_t){.type = SW_FRAME_TAKEN, .subject = message->offer.id});
}

static void copy_part(const sw_message_t *message, void *to, const void *from, size_t size)
{
    if (message->header.layout.size >= LARGER_THAN_CACHES)
        sw_copy_past_cache(to, from, size);
    else
        sw_copy(to, from, size);
}

static void deliver_held_slice(sw_message_t *message)
{
    size_t at = message->held_delivered, size = SW_MIN(SW_SLICE, message->held_end - at);
    copy_part(message, message->request->data + at, message->held + at, size);
    message->held_delivered += size;
}

static void copy_slice(sw_task_t *task)
{
    sw_message_t *message = SW_CONTAINER(task, sw_message_t, task);
    /* The sender waits for the pull, so that goes first. */
    if (message->flow == SW_FLOW_PULLING && message->arrived < message->header.layout.size)
        pull_slice(message);
    else
        deliver_held_slice(message);
    settle(message);
}

static void on_proxied(sw_message_t *message)
{
    size_t size = message->header.layout.size;
    if (message->request && sw_proxied_place(message) == message->held)
        message->held_end = size;
    sw_proxied_end_fetch(message);
    add_arrived(message, size, message->header.peer->link.transport->piece_path);
    sw_peer_post_control(message->header.peer,
                         (sw_control_t){.type = SW_FRAME_TAKEN, .subject = message->offer.id});
    settle(message);
}

void sw_host_fetch(sw_message_t *message)
{
    sw_list_remove(&message->task.node);
    if (message->header.layout.size == 0) {
        message->flow = SW_FLOW_STREAMING;
        sw_message_add_arrived(message, 0);
        sw_peer_post_control(message->header.peer,
                             (sw_control_t){.type = SW_FRAME_TAKEN, .subject = message->offer.id});
    } else if (should_pull(message)) {
        message->flow = SW_FLOW_PULLING;
        sw_progress_copy(&message->task, copy_slice);
    } else if (!sw_proxied_fetch(message, next_destination(message), on_proxied)) {
        sw_message_stream(message);
    }
}

void sw_host_matched(sw_request_t *request, sw_message_t *message)
{
    (void)request;
    message->held_end = message->arrived;
    if (message->held_end > 0 && message->held_end <= SW_SLICE)
        deliver_held_slice(message);
    if (message->flow == SW_FLOW_NONE && !is_delivered(message) && message->offer.id)
        sw_host_fetch(message);
    settle(message);
}

/* Bytes that went straight to the tensor are copied to the message's buffer, while more arrive. The
 * proxy's are asked for again. */
sw_status_t sw_host_rewind(sw_request_t *request, int64_t since)
{
    (void)since;
    sw_message_t *message = request->receive.message;
    if (!message)
        return SW_OK;
    if (!sw_message_make_room(message))
        return SW_ERR_NO_MEMORY;
    if (sw_proxied_place(message) == request->data)
        sw_proxied_fetch(message, message->held, on_proxied);
    size_t at = message->held_end, size = SW_MIN(SW_SLICE, message->arrived - at);
    memcpy(message->held + at, request->data + at, size);
    message->held_end += size;
    if (message->held_delivered == at)
        message->held_delivered += size;
    return message->held_end == message->arrived ? SW_OK : SW_PENDING;
}

void sw_host_unmatch(sw_message_t *message)
{
    message->held_end = message->held_delivered = 0;
    sw_message_unmatch(message);
    settle(message);
}

void sw_host_redeliver(sw_request_t *request)
{
    for (sw_message_t *message;
         (message = request->receive.message) && message->held_delivered < message->held_end;
         sw_engine_let_others_in()) {
        deliver_held_slice(message);
        settle(message);
    }
}

/* NULL if the message is gone, or these bytes were not asked for. */
static char *place_data(sw_peer_t *peer, const sw_control_t *frame, size_t size)
{
    const sw_message_t *message = sw_message_find(peer, frame->subject);
    if (!message || message->flow != SW_FLOW_STREAMING ||
        message->header.path != sw_default_path() ||
        size > message->header.layout.size - message->arrived)
        return NULL;
    return next_destination(message);
}

static bool on_data_placed(sw_peer_t *peer, const sw_control_t *frame, size_t size, size_t left)
{
    (void)left;
    sw_message_t *message = sw_message_find(peer, frame->subject);
    sw_progress_note_bulk(!add_arrived(message, size, peer->link.transport->piece_path));
    settle(message);
    return true;
}

bool sw_host_on_data(const sw_inbound_t *inbound)
{
    static const sw_bulk_ops_t bulk_ops = {place_data, on_data_placed};
    sw_peer_t *peer = inbound->peer;
    const sw_control_t *frame = inbound->frame;
    bool bulk = peer->link.transport->read_bulk;
    size_t size = bulk ? frame->count : inbound->size;
    /* With no message, the bytes were sent before our refusal got there. */
    const sw_message_t *message = sw_message_find(peer, frame->subject);
    char *place = place_data(peer, frame, size);
    if ((message && !place) || (bulk && (inbound->size != 0 || size == 0)))
        return false;
    if (bulk) {
        sw_peer_expect_bulk(peer, frame, size, &bulk_ops);
    } else if (message) {
        copy_part(message, place, inbound->body, size);
        on_data_placed(peer, frame, size, 0);
    }
    return true;
}
