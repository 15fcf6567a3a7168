/* Another process, or this one, and the frames waiting to go to it. All groups share it. A peer
 * stays valid until the engine stops. */
#pragma once

#include "engine/engine.h"
#include "engine/frames.h"

struct sw_peer {
    sw_entry_t by_id;
    sw_list_t in_peers, in_linked;
    sw_link_t link;
    bool gone; /* the link has ended, and its last frames have been read */
    int64_t probed_at;

    sw_list_t backlog; /* frames that found the link full, in order */
    sw_list_t streams; /* sends that are cleared to go through the ring, taking turns */
    bool blocked;      /* the last frame found no room */
    uint64_t frames_posted;

    /* Our sends. A payload is charged from its post until the peer has let go of it. */
    uint64_t budget, charged;
    /* Its sends. */
    uint64_t held;   /* bytes that we buffer for want of a receive */
    uint64_t owed;   /* credit not yet returned */
    sw_list_t urged; /* messages to buffer once `held` falls */

    sw_list_t inboxes;
    int32_t outboxes_made;
};

/* Finds the peer or makes it; NULL without memory. */
sw_peer_t *sw_peer_get(const sw_address_t *address);
void sw_peer_destroy_all(void);

/* Open the link now, so that a lack of descriptors or memory is reported to the caller. */
sw_status_t sw_peer_dial(sw_peer_t *peer);
void sw_peer_accept(void);
void sw_peer_admit(const sw_address_t *sender, int socket, const int fds[SW_PACKET_FDS]);
void sw_peer_retry(int64_t now);
/* Find out whether a peer that has no link is gone. The next step acts on it. */
void sw_peer_probe(sw_peer_t *peer, int64_t now);

/* Send a copy of `head`, now or after the frames before it. If `inline_send` is given, its payload
 * follows, and it completes once that is in the ring. Frames to a peer that is gone are dropped. */
void sw_peer_post(sw_peer_t *peer, const void *head, size_t size, sw_request_t *inline_send,
                  bool urgent);
void sw_peer_tell(sw_peer_t *peer, sw_control_t frame);
/* Take an inline send's frame out of the backlog. */
void sw_peer_unpost(sw_request_t *inline_send);
/* Whether the first `frames` frames posted have all reached the ring. */
bool sw_peer_has_written(const sw_peer_t *peer, uint64_t frames);

bool sw_peer_step(sw_peer_t *peer);
bool sw_peer_has_work(const sw_peer_t *peer, bool urgent_only);
