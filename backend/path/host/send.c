#include "path/host/host.h"

#include "engine/connection.h"
#include "path/host/proxied.h"
#include "transfer/budget.h"
#include "transfer/send.h"

#include <string.h>

/* How long an announced send waits for its receive before it asks to be buffered, which costs a
 * second copy on the busy receiver's cores. If a caller is blocked on it, that is about as long as
 * the copy would take, so that it loses at most twice what it must. Otherwise it is about as long
 * as a pipeline step. A receiver that is blocked too does not wait for either. */
#define AWAITED_GRACE (500 * SW_US)
enum { BYTES_BUFFERED_PER_NS = 2, MOST_PASSED = 64 };
#define UNAWAITED_GRACE (200 * SW_MS)

/* Announced sends with no answer yet, each list in order of `buffer_at`. */
static SW_STATE sw_list_t awaited = SW_LIST_INIT(awaited), unawaited = SW_LIST_INIT(unawaited);

static sw_request_t *request_in_line(sw_list_t *node)
{
    return SW_CONTAINER(node, sw_request_t, task.node);
}

static void request_overdue_buffering(int64_t now);
static SW_STATE sw_timer_t buffering_timer = SW_TIMER(request_overdue_buffering);

static void request_buffering_in(sw_list_t *line, int64_t now)
{
    while (!sw_list_empty(line)) {
        sw_request_t *request = request_in_line(line->next);
        if (request->send.host.buffer_at > now) {
            sw_timer_set(&buffering_timer, request->send.host.buffer_at);
            return;
        }
        sw_list_pop(line);
        request->send.host.state = SW_SEND_UNTIMED;
        sw_peer_post_control(
            sw_request_peer(request),
            (sw_control_t){.type = SW_FRAME_BUFFER, .subject = sw_send_id(request)});
    }
}

static void request_overdue_buffering(int64_t now)
{
    request_buffering_in(&awaited, now);
    request_buffering_in(&unawaited, now);
}

static void request_buffering_after(sw_request_t *request, sw_list_t *line, int64_t grace)
{
    int64_t at = request->send.host.buffer_at = sw_now() + grace;
    sw_list_remove(&request->task.node);
    /* The search is bounded, so one that would have to pass many others is a little late. */
    sw_list_t *position = line->prev;
    for (int passed = 0; passed < MOST_PASSED && position != line &&
                         request_in_line(position)->send.host.buffer_at > at;
         passed++)
        position = position->prev;
    sw_list_insert_after(position, &request->task.node);
    sw_timer_set(&buffering_timer, at);
}

static void buffer_soon(sw_request_t *request)
{
    request->send.host.state = SW_SEND_UNTIMED;
    int64_t grace = AWAITED_GRACE + (int64_t)(request->layout.size / BYTES_BUFFERED_PER_NS);
    request_buffering_after(request, &awaited, SW_MIN(grace, UNAWAITED_GRACE));
}

void sw_host_hurry(sw_request_t *request)
{
    if (request->send.host.state != SW_SEND_UNAWAITED)
        return;
    buffer_soon(request);
    /* Not urgent: a receiver that is busy elsewhere has no use for it. */
    sw_control_t hint = {
        .type = SW_FRAME_BUFFER, .flags = SW_FLAG_IF_IDLE, .subject = sw_send_id(request)};
    sw_peer_post(sw_request_peer(request), &(sw_frame_t){.head = &hint, .head_size = sizeof hint},
                 NULL);
}

static void on_written(sw_source_t *source)
{
    sw_request_t *request = SW_CONTAINER(source, sw_request_t, send.source);
    if (source->taken < request->layout.size)
        return;
    if (request->send.announced)
        sw_send_retract(request);
    sw_request_complete(request);
}

static size_t write_data(sw_source_t *source, sw_peer_t *peer)
{
    sw_request_t *request = SW_CONTAINER(source, sw_request_t, send.source);
    const sw_transport_t *transport = peer->link.transport;
    size_t left = request->layout.size - source->taken, size = SW_MIN(transport->piece_size, left);
    sw_control_t head = {.type = SW_FRAME_DATA, .subject = sw_send_id(request), .count = size};
    sw_frame_t frame = {&head, sizeof head, request->data + source->taken, size,
                        SW_LINK_URGENT | (transport->read_bulk ? SW_LINK_BULK : 0)};
    if (!sw_peer_write(peer, &frame, source))
        return 0;
    sw_progress_note_bulk(size < left);
    if (size < left)
        sw_peer_stream(peer, source);
    return size;
}

sw_status_t sw_host_send(sw_request_t *request)
{
    static const sw_source_ops_t source_ops = {write_data, on_written};
    sw_peer_t *peer = sw_request_peer(request);
    bool lend = request->memory == SW_MEMORY_CPU && peer->link.transport->read &&
                sw_engine.settings.single_copy != SW_CHOICE_OFF;
    request->send.source.ops = &source_ops;
    sw_request_begin(request);
    sw_budget_charge(peer, &request->layout);
    if (sw_suits_proxy(peer, request->layout.size))
        sw_connection_dial(peer);
    if (request->claim.blocker) {
        /* Its bytes must wait for an earlier receive, but its envelope keeps its place. */
        sw_send_announce(request, 0, false);
    } else if (request->layout.size > SW_INLINE_MAX) {
        sw_doorbell_expect_caller(sw_engine.endpoint.doorbell);
        sw_send_announce(request, 0, lend);
        request->send.host.state = SW_SEND_UNAWAITED;
        request_buffering_after(request, &unawaited, UNAWAITED_GRACE);
    } else if (!sw_budget_allows(peer, 0)) {
        /* Credit may be on its way, and only the receiver knows exactly what it holds. */
        sw_send_announce(request, SW_FLAG_BUFFER, lend);
    } else {
        sw_send_inline(request);
    }
    return SW_OK;
}

void sw_host_answered(sw_request_t *request, const sw_control_t *frame)
{
    sw_list_remove(&request->task.node);
    /* A timer left behind would wake the progress thread in the middle of the next transfer. */
    if (sw_list_empty(&awaited) && sw_list_empty(&unawaited))
        sw_timer_cancel(&buffering_timer);
    if (frame->type != SW_FRAME_CLEAR) {
        sw_proxied_end_send(request);
        return;
    }
    if (frame->detail && sw_suits_proxy(sw_request_peer(request), request->layout.size) &&
        (request->path_state || request->send.host.state != SW_SEND_STREAMING)) {
        request->send.host.state = SW_SEND_STREAMING;
        sw_proxied_send(request, frame->detail);
    }
    if (request->send.host.state == SW_SEND_STREAMING || request->layout.size == 0)
        return;
    request->send.source.taken = SW_MIN(frame->count, request->layout.size - 1);
    request->send.host.state = SW_SEND_STREAMING;
    if (!request->claim.blocker)
        sw_peer_stream(sw_request_peer(request), &request->send.source);
}

void sw_host_unblock(sw_request_t *request)
{
    if (request->kind != SW_SEND || request->failure != SW_OK || sw_proxied_unblock(request))
        return;
    if (request->send.host.state == SW_SEND_STREAMING)
        sw_peer_stream(sw_request_peer(request), &request->send.source);
    else
        buffer_soon(request);
}

bool sw_host_send_from_copy(sw_request_t *request)
{
    size_t size = request->layout.size;
    char *copy = sw_buffer_new(size);
    if (!copy)
        return false;
    /* Once its claim has gone, the send has ended or has a copy, and the tensor may be freed. */
    for (size_t at = 0; at < size && request->claim.order; at += SW_SLICE) {
        memcpy(copy + at, request->data + at, SW_MIN(SW_SLICE, size - at));
        if (at + SW_SLICE < size)
            sw_engine_let_others_in();
    }
    if (!request->claim.order) {
        sw_buffer_free(copy);
        return true;
    }
    request->data = copy;
    request->owns_data = true;
    sw_send_revoke_reads(request); /* a receiver that was reading it asks for the rest */
    sw_peer_repoint(sw_request_peer(request), &request->send.source, copy);
    sw_proxied_repoint(request);
    return true;
}

void sw_host_withdraw(sw_request_t *request)
{
    sw_proxied_end_send(request);
    if (request->kind != SW_SEND || !request->send.source.frame)
        return;
    sw_budget_uncharge(sw_request_peer(request), &request->layout);
    sw_peer_unpost(sw_request_peer(request), &request->send.source);
}
