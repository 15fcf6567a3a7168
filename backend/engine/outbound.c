#include "engine/outbound.h"

#include <stdlib.h>
#include <string.h>

typedef struct sw_posted_frame {
    sw_list_t node;
    uint64_t number;
    sw_source_t *source;
    sw_frame_t frame;
    char head[];
} posted_frame_t;

bool sw_peer_write(sw_peer_t *peer, const sw_frame_t *frame, sw_source_t *source)
{
    peer->out.blocked = !peer->link.transport->write(&peer->link, frame);
    if (peer->out.blocked || !source)
        return !peer->out.blocked;
    source->frame = NULL;
    source->taken += frame->payload_size;
    if (peer->link.unwritten)
        peer->out.borrowed_from = source;
    else
        source->ops->written(source);
    return true;
}

static bool write_posted(sw_peer_t *peer, const sw_frame_t *frame, sw_source_t *source)
{
    if (!sw_peer_write(peer, frame, source))
        return false;
    peer->out.posted_frame_unwritten = peer->link.unwritten;
    return true;
}

/* Copies the head, and `body` after it. */
static void add_to_backlog(sw_peer_t *peer, const sw_frame_t *frame, sw_source_t *source,
                           const void *body, size_t body_size)
{
    posted_frame_t *posted = malloc(sizeof *posted + frame->head_size + body_size);
    if (!posted) {
        /* Going on without this frame would pair later messages with the wrong receives. */
        sw_link_cut_off(&peer->link);
        return;
    }
    *posted =
        (posted_frame_t){.number = peer->out.frames_posted++, .source = source, .frame = *frame};
    posted->frame.head = memcpy(posted->head, frame->head, frame->head_size);
    if (body_size)
        memcpy(posted->head + frame->head_size, body, body_size);
    posted->frame.head_size += body_size;
    sw_list_append(&peer->out.backlog, &posted->node);
    peer->out.backlog_bytes += frame->payload_size;
    if (source)
        source->frame = posted;
}

static void free_posted(sw_peer_t *peer, posted_frame_t *posted)
{
    peer->out.backlog_bytes -= posted->frame.payload_size;
    sw_list_remove(&posted->node);
    free(posted);
}

/* Returns what the frame cost, or 0 if there was no room. */
static size_t write_from_backlog(sw_peer_t *peer)
{
    posted_frame_t *posted = SW_CONTAINER(peer->out.backlog.next, posted_frame_t, node);
    size_t cost = SW_FRAME_COST + posted->frame.payload_size;
    if (!write_posted(peer, &posted->frame, posted->source))
        return 0;
    free_posted(peer, SW_CONTAINER(sw_list_pop(&peer->out.backlog), posted_frame_t, node));
    sw_wake_waiters_if(sw_list_empty(&peer->out.backlog)); /* a close may be waiting for this */
    return cost;
}

void sw_peer_post(sw_peer_t *peer, const sw_frame_t *frame, sw_source_t *source)
{
    if (peer->gone)
        return;
    sw_peer_dial(peer);
    if (sw_list_empty(&peer->out.backlog) && write_posted(peer, frame, source))
        peer->out.frames_posted++;
    else
        add_to_backlog(peer, frame, source, NULL, 0);
}

void sw_peer_post_control(sw_peer_t *peer, sw_control_t frame)
{
    sw_peer_post(peer, &(sw_frame_t){&frame, sizeof frame, .flags = SW_LINK_URGENT}, NULL);
}

void sw_peer_post_with_body(sw_peer_t *peer, sw_control_t frame, const void *body, size_t size)
{
    if (peer->gone)
        return;
    sw_peer_dial(peer);
    bool first = sw_list_empty(&peer->out.backlog);
    add_to_backlog(peer, &(sw_frame_t){&frame, sizeof frame, .flags = SW_LINK_URGENT}, NULL, body,
                   size);
    if (first && !sw_list_empty(&peer->out.backlog))
        write_from_backlog(peer);
}

void sw_peer_broadcast(sw_control_t frame, const void *body, size_t size)
{
    SW_FOR_EACH (sw_peer_t, peer, in_linked, &sw_engine.linked_peers) {
        if (sw_peer_id(peer) != sw_engine_id())
            sw_peer_post_with_body(peer, frame, body, size);
    }
}

void sw_peer_unpost(sw_peer_t *peer, sw_source_t *source)
{
    free_posted(peer, source->frame);
    source->frame = NULL;
}

void sw_peer_stream(sw_peer_t *peer, sw_source_t *source)
{
    sw_list_move_to_end(&peer->out.streams, &source->in_streams);
}

void sw_peer_repoint(sw_peer_t *peer, sw_source_t *source, const void *copy)
{
    if (source->frame)
        source->frame->frame.payload = copy;
    if (peer->out.borrowed_from == source)
        peer->link.transport->give_back(&peer->link);
}

void sw_peer_detach(sw_peer_t *peer, sw_source_t *source)
{
    sw_list_remove(&source->in_streams);
    if (peer->out.borrowed_from == source) {
        peer->out.borrowed_from = NULL;
        peer->link.transport->give_back(&peer->link);
    }
}

void sw_peer_drop_backlog(sw_peer_t *peer)
{
    for (sw_list_t *node; (node = sw_list_pop(&peer->out.backlog));)
        free_posted(peer, SW_CONTAINER(node, posted_frame_t, node));
    peer->out.posted_frame_unwritten = false;
}

bool sw_peer_has_received(sw_peer_t *peer, uint64_t frames)
{
    const sw_link_t *link = &peer->link;
    if (peer->connection && !sw_proxy_is_acknowledged(peer->connection))
        return false;
    int unacknowledged =
        link->transport->unacknowledged ? link->transport->unacknowledged(link) : 0;
    if (unacknowledged >= 0)
        return unacknowledged == 0;
    if (peer->out.echo_asked < frames) {
        peer->out.echo_asked = frames;
        sw_peer_post_control(peer, (sw_control_t){.type = SW_FRAME_ECHO, .count = frames});
    }
    return peer->out.echo_heard >= frames;
}

bool sw_peer_on_echo(const sw_inbound_t *inbound)
{
    uint64_t count = inbound->frame->count;
    if (inbound->frame->flags)
        inbound->peer->out.echo_heard = count;
    else
        sw_peer_post_control(inbound->peer,
                             (sw_control_t){.type = SW_FRAME_ECHO, .flags = 1, .count = count});
    return true;
}

bool sw_peer_has_written(const sw_peer_t *peer, uint64_t frames)
{
    uint64_t next = sw_list_empty(&peer->out.backlog)
                        ? peer->out.frames_posted
                        : SW_CONTAINER(peer->out.backlog.next, posted_frame_t, node)->number;
    return next - peer->out.posted_frame_unwritten >= frames;
}

static size_t finish_frame(sw_peer_t *peer)
{
    size_t written = peer->link.transport->flush(&peer->link);
    peer->out.blocked = written == 0;
    if (peer->link.unwritten)
        return written;
    sw_wake_waiters_if(peer->out.posted_frame_unwritten);
    peer->out.posted_frame_unwritten = false;
    sw_source_t *source = peer->out.borrowed_from;
    peer->out.borrowed_from = NULL;
    if (source)
        source->ops->written(source);
    return written;
}

static size_t write_from_stream(sw_peer_t *peer)
{
    sw_source_t *source = SW_CONTAINER(peer->out.streams.next, sw_source_t, in_streams);
    return source->ops->write_next(source, peer);
}

bool sw_peer_can_write(const sw_peer_t *peer)
{
    return (peer->link.unwritten || !sw_list_empty(&peer->out.backlog) ||
            !sw_list_empty(&peer->out.streams)) &&
           (!peer->out.blocked || peer->link.transport->may_have_room(&peer->link));
}

bool sw_peer_write_frames(sw_peer_t *peer)
{
    size_t written = 0;
    while (written < SW_STEP_BYTES && sw_peer_can_write(peer)) {
        size_t cost = peer->link.unwritten                ? finish_frame(peer)
                      : sw_list_empty(&peer->out.backlog) ? write_from_stream(peer)
                                                          : write_from_backlog(peer);
        if (cost == 0)
            break;
        written += cost;
    }
    return written > 0;
}
