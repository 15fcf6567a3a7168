/* Writing frames to a peer's link, and reading them from it. */
#include "engine/peer.h"

#include "engine/cuda.h"
#include "engine/dispatch.h"
#include "engine/receive.h"
#include "engine/send.h"

#include <stdlib.h>
#include <string.h>

/* Bytes that one step reads or writes on one link before the others get a turn. */
enum { STEP_BYTES = 256 << 10, FRAME_COST = 256 };

typedef struct sw_posted_frame {
    sw_list_t node;
    uint64_t number;
    sw_request_t *send;
    sw_frame_t frame;
    char head[];
} posted_frame_t;

/* ---- Writing ---- */

bool sw_peer_write(sw_peer_t *peer, const sw_frame_t *frame, sw_request_t *send)
{
    peer->blocked = !peer->link.ops->write(&peer->link, frame);
    if (peer->blocked || !send)
        return !peer->blocked;
    send->send.frame = NULL;
    send->done += frame->payload_size;
    if (peer->link.unwritten)
        peer->lender = send;
    else
        sw_send_on_written(send);
    return true;
}

static bool write_posted(sw_peer_t *peer, const sw_frame_t *frame, sw_request_t *send)
{
    if (!sw_peer_write(peer, frame, send))
        return false;
    peer->posted_frame_unwritten = peer->link.unwritten;
    return true;
}

/* Copies the head, and `body` after it. */
static void add_to_backlog(sw_peer_t *peer, const sw_frame_t *frame, sw_request_t *send,
                           const void *body, size_t body_size)
{
    posted_frame_t *posted = malloc(sizeof *posted + frame->head_size + body_size);
    if (!posted) {
        /* Going on without this frame would pair later messages with the wrong receives. */
        sw_link_cut_off(&peer->link);
        return;
    }
    *posted = (posted_frame_t){.number = peer->frames_posted++, .send = send, .frame = *frame};
    posted->frame.head = memcpy(posted->head, frame->head, frame->head_size);
    if (body_size)
        memcpy(posted->head + frame->head_size, body, body_size);
    posted->frame.head_size += body_size;
    sw_list_append(&peer->backlog, &posted->node);
    peer->backlog_bytes += frame->payload_size;
    if (send)
        send->send.frame = posted;
}

static void free_posted(sw_peer_t *peer, posted_frame_t *posted)
{
    peer->backlog_bytes -= posted->frame.payload_size;
    sw_list_remove(&posted->node);
    free(posted);
}

/* Returns what the frame cost, or 0 if there was no room. */
static size_t write_from_backlog(sw_peer_t *peer)
{
    posted_frame_t *posted = SW_CONTAINER(peer->backlog.next, posted_frame_t, node);
    size_t cost = FRAME_COST + posted->frame.payload_size;
    if (!write_posted(peer, &posted->frame, posted->send))
        return 0;
    free_posted(peer, SW_CONTAINER(sw_list_pop(&peer->backlog), posted_frame_t, node));
    sw_engine.news |= sw_list_empty(&peer->backlog); /* a close may be waiting for this */
    return cost;
}

void sw_peer_post(sw_peer_t *peer, const sw_frame_t *frame, sw_request_t *send)
{
    if (peer->gone)
        return;
    sw_peer_dial(peer);
    if (sw_list_empty(&peer->backlog) && write_posted(peer, frame, send))
        peer->frames_posted++;
    else
        add_to_backlog(peer, frame, send, NULL, 0);
}

void sw_peer_tell(sw_peer_t *peer, sw_control_t frame)
{
    sw_peer_post(peer, &(sw_frame_t){&frame, sizeof frame, .flags = SW_LINK_URGENT}, NULL);
}

void sw_peer_tell_more(sw_peer_t *peer, sw_control_t frame, const void *body, size_t size)
{
    if (peer->gone)
        return;
    sw_peer_dial(peer);
    bool first = sw_list_empty(&peer->backlog);
    add_to_backlog(peer, &(sw_frame_t){&frame, sizeof frame, .flags = SW_LINK_URGENT}, NULL, body,
                   size);
    if (first && !sw_list_empty(&peer->backlog))
        write_from_backlog(peer);
}

void sw_peer_tell_all(sw_control_t frame, const void *body, size_t size)
{
    SW_LIST_EACH (node, &sw_engine.linked_peers) {
        sw_peer_t *peer = SW_CONTAINER(node, sw_peer_t, in_linked);
        if (sw_peer_id(peer) != sw_engine.endpoint.address.id)
            sw_peer_tell_more(peer, frame, body, size);
    }
}

void sw_peer_unpost(sw_peer_t *peer, sw_request_t *inline_send)
{
    free_posted(peer, inline_send->send.frame);
    inline_send->send.frame = NULL;
}

void sw_peer_repoint(sw_request_t *inline_send)
{
    inline_send->send.frame->frame.payload = inline_send->data;
}

void sw_peer_drop_backlog(sw_peer_t *peer)
{
    for (sw_list_t *node; (node = sw_list_pop(&peer->backlog));)
        free_posted(peer, SW_CONTAINER(node, posted_frame_t, node));
    peer->posted_frame_unwritten = false;
}

bool sw_peer_has_received(sw_peer_t *peer, uint64_t frames)
{
    int unacknowledged = sw_tcp_unacknowledged(&peer->link);
    if (unacknowledged >= 0)
        return unacknowledged == 0;
    if (peer->echo_asked < frames) {
        peer->echo_asked = frames;
        sw_peer_tell(peer, (sw_control_t){.type = SW_FRAME_ECHO, .count = frames});
    }
    return peer->echo_heard >= frames;
}

void sw_peer_on_echo(sw_peer_t *peer, const sw_control_t *frame)
{
    if (frame->flags)
        peer->echo_heard = frame->count;
    else
        sw_peer_tell(peer,
                     (sw_control_t){.type = SW_FRAME_ECHO, .flags = 1, .count = frame->count});
}

bool sw_peer_has_written(const sw_peer_t *peer, uint64_t frames)
{
    uint64_t next = sw_list_empty(&peer->backlog)
                        ? peer->frames_posted
                        : SW_CONTAINER(peer->backlog.next, posted_frame_t, node)->number;
    return next - peer->posted_frame_unwritten >= frames;
}

static size_t finish_frame(sw_peer_t *peer)
{
    size_t written = sw_tcp_flush(&peer->link);
    peer->blocked = written == 0;
    if (peer->link.unwritten)
        return written;
    sw_engine.news |= peer->posted_frame_unwritten;
    peer->posted_frame_unwritten = false;
    sw_request_t *lender = peer->lender;
    peer->lender = NULL;
    if (lender)
        sw_send_on_written(lender);
    return written;
}

static bool can_write(const sw_peer_t *peer)
{
    return (peer->link.unwritten || !sw_list_empty(&peer->backlog) ||
            !sw_list_empty(&peer->streams)) &&
           (!peer->blocked || peer->link.ops->may_have_room(&peer->link));
}

static bool write_frames(sw_peer_t *peer)
{
    size_t written = 0;
    while (written < STEP_BYTES && can_write(peer)) {
        size_t cost = peer->link.unwritten            ? finish_frame(peer)
                      : sw_list_empty(&peer->backlog) ? sw_send_stream(peer)
                                                      : write_from_backlog(peer);
        if (cost == 0)
            break;
        written += cost;
    }
    return written > 0;
}

/* ---- Reading ---- */

/* The place is asked for afresh each time: the message may have been received or refused since. */
static size_t read_bulk(sw_peer_t *peer)
{
    const sw_control_t *frame = &peer->bulk;
    bool is_data = frame->type == SW_FRAME_DATA;
    char *place = is_data ? sw_receive_place(peer, frame->subject, peer->bulk_left)
                          : sw_cuda_piece_place(peer, frame) + frame->slot.size - peer->bulk_left;
    size_t size = sw_tcp_read_bulk(&peer->link, place, SW_MIN(peer->bulk_left, SW_BULK_MAX));
    peer->bulk_left -= size;
    if (is_data && place && size)
        sw_receive_on_placed(peer, frame->subject, size);
    else if (!is_data && peer->bulk_left == 0 && !sw_cuda_on_piece(peer, frame))
        sw_link_end(&peer->link, SW_LINK_MALFORMED);
    return size;
}

size_t sw_peer_read_frame(sw_peer_t *peer)
{
    if (peer->bulk_left)
        return read_bulk(peer);
    size_t size;
    const void *frame = peer->link.ops->peek(&peer->link, &size);
    if (!frame)
        return 0;
    if (!sw_dispatch(peer, frame, size)) {
        sw_link_end(&peer->link, SW_LINK_MALFORMED);
        return 0;
    }
    peer->link.ops->release(&peer->link, size);
    return FRAME_COST + size;
}

/* Stops early for a completion: the caller may post the next receive, which saves a copy. */
static bool read_frames(sw_peer_t *peer)
{
    size_t read = 0, open_receives = sw_engine.open_receives;
    for (size_t cost; read < STEP_BYTES && (cost = sw_peer_read_frame(peer));) {
        read += cost;
        if (open_receives > 0 && sw_engine.open_receives == 0)
            break;
    }
    return read > 0;
}

/* What a local peer wrote before it went still counts, even if we had not yet accepted its ring. A
 * TCP link ends only after its last frame. */
static void read_last_frames(sw_peer_t *peer)
{
    if (sw_peer_is_remote(peer))
        return;
    sw_peer_accept();
    for (int frames = 0; frames < SW_RING_CAPACITY / SW_CACHE_LINE && sw_peer_read_frame(peer);
         frames++)
        continue;
}

bool sw_peer_step(sw_peer_t *peer)
{
    if (peer->link.end) {
        read_last_frames(peer);
        sw_peer_retire(peer);
        return true;
    }
    bool moved = read_frames(peer);
    return write_frames(peer) || moved || peer->link.end;
}

bool sw_peer_has_work(const sw_peer_t *peer, bool urgent_only)
{
    const sw_link_t *link = &peer->link;
    return link->end || can_write(peer) ||
           (peer->bulk_left ? sw_tcp_has_bulk(link) : link->ops->has_frame(link, urgent_only));
}
