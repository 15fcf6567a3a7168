#include "engine/inbound.h"

#include "engine/outbound.h"

void sw_peer_expect_bulk(sw_peer_t *peer, const sw_control_t *frame, size_t size,
                         const sw_bulk_ops_t *ops)
{
    peer->bulk.ops = ops;
    peer->bulk.frame = *frame;
    peer->bulk.left = size;
}

static size_t read_bulk(sw_peer_t *peer)
{
    char *place = peer->bulk.ops->place(peer, &peer->bulk.frame, peer->bulk.left);
    size_t size = peer->link.transport->read_bulk(&peer->link, place, peer->bulk.left);
    peer->bulk.left -= size;
    if (place && size && !peer->bulk.ops->placed(peer, &peer->bulk.frame, size, peer->bulk.left))
        sw_link_end(&peer->link, SW_LINK_MALFORMED);
    return size;
}

size_t sw_peer_read_frame(sw_peer_t *peer)
{
    if (peer->bulk.left)
        return read_bulk(peer);
    size_t size;
    const void *frame = peer->link.transport->peek(&peer->link, &size);
    if (!frame)
        return 0;
    if (!sw_dispatch(peer, frame, size)) {
        sw_link_end(&peer->link, SW_LINK_MALFORMED);
        return 0;
    }
    peer->link.transport->release(&peer->link, size);
    return SW_FRAME_COST + size;
}

/* Stops once the last open receive has completed: its caller may post the next one before that
 * message is read, which saves a copy. */
static bool read_frames(sw_peer_t *peer)
{
    size_t read = 0, open_receives = sw_engine.open_receives;
    for (size_t cost; read < SW_STEP_BYTES && (cost = sw_peer_read_frame(peer));) {
        read += cost;
        if (open_receives > 0 && sw_engine.open_receives == 0)
            break;
    }
    return read > 0;
}

bool sw_peer_has_work(const sw_peer_t *peer, bool urgent_only)
{
    const sw_link_t *link = &peer->link;
    return link->end || sw_peer_can_write(peer) ||
           (peer->bulk.left ? link->transport->has_bulk(link)
                            : link->transport->has_frame(link, urgent_only));
}

static void retire(sw_peer_t *peer)
{
    if (!sw_peer_mark_gone(peer))
        return;
    SW_NOTIFY(peer_gone, (peer));
    sw_peer_drop_backlog(peer);
    sw_list_remove(&peer->in_linked);
    peer->link.transport->close_link(&peer->link);
    SW_NOTIFY(peer_closed, (peer));
    sw_wake_waiters();
}

bool sw_peer_step(sw_peer_t *peer)
{
    if (!peer->link.end) {
        bool moved = read_frames(peer);
        return sw_peer_write_frames(peer) || moved || peer->link.end;
    }
    /* What the peer wrote before it went still counts, even if we had not yet accepted its link. */
    sw_peer_accept_last(peer);
    for (int left = peer->link.transport->frames_after_end; left > 0 && sw_peer_read_frame(peer);)
        left--;
    retire(peer);
    return true;
}

void sw_peer_retire_all(void)
{
    SW_FOR_EACH (sw_peer_t, peer, in_peers, &sw_engine.peers)
        retire(peer);
}
