#include "engine/peer.h"

#include "base/system.h"
#include "engine/card.h"
#include "engine/cuda.h"
#include "engine/gpu_wait.h"
#include "engine/inbox.h"
#include "engine/liveness.h"
#include "engine/loss.h"
#include "engine/outbox.h"
#include "engine/shortage.h"

#include <stdlib.h>
#include <string.h>

sw_peer_t *sw_peer_find(uint64_t id)
{
    sw_entry_t *entry = sw_table_find(&sw_engine.peers_by_id, id, 0);
    return entry ? SW_CONTAINER(entry, sw_peer_t, by_id) : NULL;
}

static sw_peer_t *get_peer(const sw_address_t *address, bool remote)
{
    sw_peer_t *peer = sw_peer_find(address->id);
    if (peer || !(peer = calloc(1, sizeof *peer)))
        return peer;
    if (remote)
        sw_tcp_init(&peer->link, &sw_engine.network, address->id);
    else
        sw_shm_init(&peer->link, &sw_engine.endpoint, address);
    sw_list_init(&peer->in_linked);
    sw_list_init(&peer->backlog);
    sw_list_init(&peer->streams);
    sw_list_init(&peer->urged);
    sw_list_init(&peer->inboxes);
    sw_list_append(&sw_engine.peers, &peer->in_peers);
    sw_table_insert(&sw_engine.peers_by_id, &peer->by_id, address->id, 0);
    return peer;
}

sw_peer_t *sw_peer_meet(const sw_card_t *card, const sw_card_t *mine)
{
    const char *why_tcp = sw_card_why_tcp(mine, card);
    sw_peer_t *peer = get_peer(&card->address, why_tcp);
    if (!peer)
        return NULL;
    memcpy(peer->host_name, card->host_name, sizeof peer->host_name - 1);
    peer->why_tcp = why_tcp;
    peer->has_nccl = card->has_nccl;
    peer->budget = card->send_budget;
    if (sw_peer_is_remote(peer)) {
        peer->link.address = card->address;
        peer->link.tcp.inet = card->inet;
        if (sw_list_linked(&peer->in_linked)) /* it has dialled us before we knew it */
            sw_peer_dial(peer);
    }
    return peer;
}

static void disconnect(sw_peer_t *peer)
{
    sw_peer_drop_backlog(peer);
    sw_list_remove(&peer->in_linked);
    sw_gpu_wait_on_exit(peer);
    peer->link.ops->close(&peer->link);
    sw_outbox_release_idle(peer);
    sw_cuda_return_drained_pieces();
    sw_inbox_release_idle(peer);
}

/* Its ring may be behind a connection that we cannot accept. */
static bool may_have_unread_frames(const sw_peer_t *peer)
{
    return !sw_peer_is_remote(peer) &&
           (sw_link_is_admitted(&peer->link) ? peer->link.paused
                                             : sw_engine.shortage.local_since != 0);
}

void sw_peer_retire(sw_peer_t *peer)
{
    if (may_have_unread_frames(peer)) {
        sw_list_remove(&peer->in_linked); /* until the next retry, or every step would spin on it */
        sw_engine.shortage.delays_retiring = true;
        return;
    }
    peer->gone = true;
    sw_liveness_review_all();
    disconnect(peer);
    sw_loss_review();
    sw_engine.news = true;
}

void sw_peer_destroy_all(void)
{
    for (sw_list_t *node; (node = sw_list_pop(&sw_engine.peers));) {
        sw_peer_t *peer = SW_CONTAINER(node, sw_peer_t, in_peers);
        peer->gone = true;
        disconnect(peer);
        free(peer->why_no_ipc);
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

/* The peer will dial back. Lacking room for that, it is better to refuse a post than to begin a
 * transfer that cannot finish. Frames that are waiting already go if they can. */
static sw_status_t dial(sw_peer_t *peer)
{
    sw_link_t *link = &peer->link;
    int needed = sw_link_is_tcp(link) ? SW_TCP_FDS : SW_SHM_FDS + SW_PACKET_FDS;
    bool under_way = sw_link_is_admitted(link) || !sw_list_empty(&peer->backlog) ||
                     (sw_link_is_tcp(link) && link->tcp.dialled_at);
    if (!under_way && !link->end && !sw_fd_has_room(sw_engine.endpoint.epoll, needed))
        return SW_FAIL_ERRNO("cannot connect");
    return link->ops->dial(link);
}

sw_status_t sw_peer_dial(sw_peer_t *peer)
{
    if (!peer->briefed) { /* the first loss must go ahead of any failure of ours */
        peer->briefed = true;
        sw_loss_brief(peer);
    }
    if (peer->link.dialled || peer->gone)
        return SW_OK;
    start_polling(peer);
    sw_status_t status = dial(peer);
    sw_shortage_note(&peer->undialled_since, status);
    if (status == SW_PENDING)
        sw_engine_wake_by(SW_TIMER_RETRY, sw_now() + SW_RETRY_PERIOD);
    peer->blocked = status != SW_OK;
    return status == SW_PENDING ? SW_OK : status;
}

void sw_peer_accept(void)
{
    sw_shortage_note(&sw_engine.shortage.local_since, sw_endpoint_accept(&sw_engine.endpoint));
}

static void welcome(sw_peer_t *peer)
{
    start_polling(peer);
    sw_peer_dial(peer); /* it needs our doorbell to wake us, and our socket to watch our host */
}

void sw_peer_admit_local(const sw_address_t *sender, int socket, const int fds[SW_PACKET_FDS])
{
    sw_peer_t *peer = get_peer(sender, false);
    if (!peer || peer->gone || sw_peer_is_remote(peer)) {
        sw_fd_close(&socket);
        return;
    }
    sw_shm_admit(&peer->link, socket, fds);
    welcome(peer);
}

bool sw_peer_admit_remote(uint64_t sender_id, int socket)
{
    sw_peer_t *peer = get_peer(&(sw_address_t){.id = sender_id}, true);
    if (!peer || !sw_peer_is_remote(peer) || !sw_tcp_admit(&peer->link, socket))
        return false;
    welcome(peer);
    return true;
}

static void poll_unretired_peers(void)
{
    sw_engine.shortage.delays_retiring = false;
    SW_LIST_EACH (node, &sw_engine.peers) {
        sw_peer_t *peer = SW_CONTAINER(node, sw_peer_t, in_peers);
        if (peer->link.end && !peer->gone)
            start_polling(peer);
    }
}

void sw_peer_retry(int64_t now)
{
    (void)now;
    sw_peer_accept();
    sw_engine_wake_by(SW_TIMER_RETRY, sw_network_accept(&sw_engine.network));
    sw_shortage_note(&sw_engine.shortage.remote_since, sw_engine.network.accepting);
    if (sw_engine.shortage.delays_retiring)
        poll_unretired_peers();
    SW_LIST_EACH (node, &sw_engine.linked_peers) {
        sw_peer_t *peer = SW_CONTAINER(node, sw_peer_t, in_linked);
        sw_peer_dial(peer);
        if (peer->link.paused)
            sw_inbox_retry(peer);
    }
    sw_shortage_review();
}

void sw_peer_probe(sw_peer_t *peer, int64_t now)
{
    if (peer->gone)
        return;
    peer->probed_at = now;
    /* A host may vanish at any time after one look, so a remote peer is watched through its link.
     */
    if (sw_peer_is_remote(peer))
        sw_peer_dial(peer);
    else
        sw_shm_probe(&peer->link);
    if (peer->link.end)
        start_polling(peer);
}
