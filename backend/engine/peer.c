#include "engine/peer.h"

#include "base/system.h"
#include "engine/cuda.h"
#include "engine/dispatch.h"
#include "engine/liveness.h"
#include "engine/request.h"
#include "engine/send.h"

#include <stdlib.h>
#include <string.h>

#define RETRY_PERIOD (20 * SW_MS)
/* Ring bytes that one step reads or writes on one link before the others get a turn. */
enum { STEP_BYTES = 256 << 10, FRAME_COST = 256 };

typedef struct sw_posted_frame {
    sw_list_t node;
    uint64_t number;
    sw_request_t *inline_send;
    bool urgent;
    size_t size;
    char head[];
} posted_frame_t;

sw_peer_t *sw_peer_get(const sw_address_t *address)
{
    sw_entry_t *entry = sw_table_find(&sw_engine.peers_by_id, address->id, 0);
    if (entry)
        return SW_CONTAINER(entry, sw_peer_t, by_id);
    sw_peer_t *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    sw_link_init(&peer->link, &sw_engine.endpoint, address);
    sw_list_init(&peer->in_linked);
    sw_list_init(&peer->backlog);
    sw_list_init(&peer->streams);
    sw_list_init(&peer->urged);
    sw_list_init(&peer->inboxes);
    sw_list_append(&sw_engine.peers, &peer->in_peers);
    sw_table_insert(&sw_engine.peers_by_id, &peer->by_id, address->id, 0);
    return peer;
}

static void disconnect(sw_peer_t *peer)
{
    for (sw_list_t *node; (node = sw_list_pop(&peer->backlog));)
        free(SW_CONTAINER(node, posted_frame_t, node));
    sw_list_remove(&peer->in_linked);
    sw_link_close(&peer->link);
    sw_cuda_release_idle_arenas(peer);
}

void sw_peer_destroy_all(void)
{
    for (sw_list_t *node; (node = sw_list_pop(&sw_engine.peers));) {
        sw_peer_t *peer = SW_CONTAINER(node, sw_peer_t, in_peers);
        peer->gone = true;
        disconnect(peer);
        free(peer);
    }
    sw_table_clear(&sw_engine.peers_by_id);
}

/* ---- Connecting ---- */

static void start_polling(sw_peer_t *peer)
{
    if (!sw_list_linked(&peer->in_linked))
        sw_list_append(&sw_engine.linked_peers, &peer->in_linked);
}

sw_status_t sw_peer_dial(sw_peer_t *peer)
{
    if (peer->link.out.ring || peer->gone)
        return SW_OK;
    start_polling(peer);
    sw_status_t status = sw_link_dial(&peer->link);
    if (status != SW_OK)
        sw_engine_wake_by(SW_TIMER_RETRY, sw_now() + RETRY_PERIOD);
    peer->blocked = status != SW_OK;
    return status == SW_PENDING ? SW_OK : status;
}

void sw_peer_accept(void)
{
    if (sw_endpoint_accept(&sw_engine.endpoint) != SW_OK)
        sw_engine_wake_by(SW_TIMER_RETRY, sw_now() + RETRY_PERIOD);
}

void sw_peer_admit(const sw_address_t *sender, int socket, const int fds[SW_PACKET_FDS])
{
    sw_peer_t *peer = sw_peer_get(sender);
    if (!peer || peer->gone) {
        sw_fd_close(&socket);
        return;
    }
    start_polling(peer);
    sw_link_admit(&peer->link, socket, fds);
    sw_peer_dial(peer); /* it cannot wake us until it has our doorbell */
}

void sw_peer_retry(int64_t now)
{
    (void)now;
    sw_peer_accept();
    SW_LIST_EACH (node, &sw_engine.linked_peers)
        sw_peer_dial(SW_CONTAINER(node, sw_peer_t, in_linked));
}

void sw_peer_probe(sw_peer_t *peer, int64_t now)
{
    if (peer->gone)
        return;
    peer->probed_at = now;
    sw_link_probe(&peer->link);
    if (peer->link.end)
        start_polling(peer);
}

/* ---- Writing ---- */

static bool write_frame(sw_peer_t *peer, const void *head, size_t size, sw_request_t *inline_send,
                        bool urgent)
{
    size_t payload = inline_send ? inline_send->layout.size : 0;
    char *frame = sw_link_reserve(&peer->link, size + payload);
    peer->blocked = !frame;
    if (!frame)
        return false;
    memcpy(frame, head, size);
    if (inline_send)
        sw_ring_copy(frame + size, inline_send->data, payload);
    sw_link_commit(&peer->link, size + payload, urgent);
    if (inline_send) {
        inline_send->send.frame = NULL;
        sw_request_complete(inline_send);
    }
    return true;
}

void sw_peer_post(sw_peer_t *peer, const void *head, size_t size, sw_request_t *inline_send,
                  bool urgent)
{
    if (peer->gone)
        return;
    sw_peer_dial(peer);
    uint64_t number = peer->frames_posted++;
    if (sw_list_empty(&peer->backlog) && write_frame(peer, head, size, inline_send, urgent))
        return;
    posted_frame_t *frame = malloc(sizeof *frame + size);
    if (!frame) {
        /* Going on without this frame would pair later messages with the wrong receives. */
        sw_link_cut_off(&peer->link);
        return;
    }
    *frame = (posted_frame_t){
        .number = number, .inline_send = inline_send, .urgent = urgent, .size = size};
    memcpy(frame->head, head, size);
    sw_list_append(&peer->backlog, &frame->node);
    if (inline_send)
        inline_send->send.frame = frame;
}

void sw_peer_tell(sw_peer_t *peer, sw_control_t frame)
{
    sw_peer_post(peer, &frame, sizeof frame, NULL, true);
}

void sw_peer_unpost(sw_request_t *inline_send)
{
    sw_list_remove(&inline_send->send.frame->node);
    free(inline_send->send.frame);
    inline_send->send.frame = NULL;
}

bool sw_peer_has_written(const sw_peer_t *peer, uint64_t frames)
{
    return sw_list_empty(&peer->backlog) ||
           SW_CONTAINER(peer->backlog.next, posted_frame_t, node)->number >= frames;
}

/* Returns what the frame cost, or 0 if there was no room. */
static size_t write_from_backlog(sw_peer_t *peer)
{
    posted_frame_t *frame = SW_CONTAINER(peer->backlog.next, posted_frame_t, node);
    size_t cost = FRAME_COST + (frame->inline_send ? frame->inline_send->layout.size : 0);
    if (!write_frame(peer, frame->head, frame->size, frame->inline_send, frame->urgent))
        return 0;
    free(SW_CONTAINER(sw_list_pop(&peer->backlog), posted_frame_t, node));
    sw_engine.news |= sw_list_empty(&peer->backlog); /* a close may be waiting for this */
    return cost;
}

static bool can_write(const sw_peer_t *peer)
{
    return !(sw_list_empty(&peer->backlog) && sw_list_empty(&peer->streams)) &&
           (!peer->blocked || sw_link_may_have_room(&peer->link));
}

static bool write_frames(sw_peer_t *peer)
{
    size_t written = 0;
    while (written < STEP_BYTES && can_write(peer)) {
        size_t cost =
            sw_list_empty(&peer->backlog) ? sw_send_stream(peer) : write_from_backlog(peer);
        if (cost == 0)
            break;
        written += cost;
    }
    return written > 0;
}

/* ---- Reading ---- */

/* Returns what the frame cost, or 0 if there was none or it was malformed. */
static size_t read_frame(sw_peer_t *peer)
{
    size_t size;
    const void *frame = sw_link_peek(&peer->link, &size);
    if (!frame)
        return 0;
    if (!sw_dispatch(peer, frame, size)) {
        sw_link_end(&peer->link, "sent a malformed frame");
        return 0;
    }
    sw_link_release(&peer->link, size);
    return FRAME_COST + size;
}

/* Stops early for a completion: the caller may post the next receive, which saves a copy. */
static bool read_frames(sw_peer_t *peer)
{
    size_t read = 0, open_receives = sw_engine.open_receives;
    for (size_t cost; read < STEP_BYTES && (cost = read_frame(peer));) {
        read += cost;
        if (open_receives > 0 && sw_engine.open_receives == 0)
            break;
    }
    return read > 0;
}

/* What the peer wrote before it went still counts, even if we had not yet accepted its ring. */
static void retire(sw_peer_t *peer)
{
    sw_peer_accept();
    for (int frames = 0; frames < SW_RING_CAPACITY / SW_CACHE_LINE && read_frame(peer); frames++)
        continue;
    peer->gone = true;
    sw_liveness_review_all();
    disconnect(peer);
    sw_engine.news = true;
}

bool sw_peer_step(sw_peer_t *peer)
{
    if (peer->link.end) {
        retire(peer);
        return true;
    }
    bool moved = read_frames(peer);
    return write_frames(peer) || moved;
}

bool sw_peer_has_work(const sw_peer_t *peer, bool urgent_only)
{
    return peer->link.end || can_write(peer) || sw_link_has_frame(&peer->link, urgent_only);
}
