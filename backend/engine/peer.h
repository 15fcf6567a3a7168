/* Another process, or this one, and the frames waiting to go to it. All groups share it. A peer
 * stays valid until the engine stops. */
#pragma once

#include "engine/engine.h"
#include "engine/frames.h"

#define SW_RETRY_PERIOD (20 * SW_MS)

typedef struct sw_card sw_card_t;

struct sw_peer {
    sw_entry_t by_id;
    sw_list_t in_peers, in_linked;
    sw_link_t link;
    bool gone;     /* the link has ended, and its last frames have been read */
    bool stranded; /* a death has failed it, and it has not carried on; see loss.h */
    bool briefed;
    int64_t probed_at;
    int64_t undialled_since, paused_since; /* or 0; see shortage.h */
    sw_control_t unopened_arena;           /* the frame that paused the link */

    /* From its card. */
    char host_name[SW_HOST_NAME];
    const char *why_tcp; /* static; NULL if we share memory */
    bool has_nccl;

    sw_list_t backlog; /* frames that found the link full, in order */
    size_t backlog_bytes;
    sw_list_t streams; /* sends that are cleared to go through the link, taking turns */
    bool blocked;      /* the last frame found no room */
    uint64_t frames_posted;
    uint64_t echo_asked, echo_heard; /* counts of frames that an ECHO follows */
    /* While the link has part of a frame unwritten: */
    sw_request_t *lender; /* whose payload that is */
    bool posted_frame_unwritten;

    sw_control_t bulk; /* the frame whose payload is coming in */
    size_t bulk_left;

    /* Our sends. A payload is charged from its post until the peer has let go of it. */
    uint64_t budget, charged;
    /* Its sends. */
    uint64_t held;   /* bytes that we buffer for want of a receive */
    uint64_t owed;   /* credit not yet returned */
    sw_list_t urged; /* messages to buffer once `held` falls */

    sw_list_t inboxes;
    sw_gpu_t *receiving_gpu; /* of ours, once one has received from it */
    int32_t outboxes_made;
    char *why_no_ipc; /* NULL unless our sends have had to stay in host memory */
};

static inline uint64_t sw_peer_id(const sw_peer_t *peer)
{
    return peer->link.address.id;
}

static inline bool sw_peer_is_remote(const sw_peer_t *peer)
{
    return sw_link_is_tcp(&peer->link);
}

/* ---- Finding and connecting: peer.c ---- */

sw_peer_t *sw_peer_find(uint64_t id);
/* Finds the peer or makes it, and chooses its link. NULL without memory. */
sw_peer_t *sw_peer_meet(const sw_card_t *card, const sw_card_t *mine);
void sw_peer_destroy_all(void);

/* Open the link now, so that a lack of descriptors or memory is reported to the caller. */
sw_status_t sw_peer_dial(sw_peer_t *peer);
void sw_peer_accept(void);
void sw_peer_admit_local(const sw_address_t *sender, int socket, const int fds[SW_PACKET_FDS]);
bool sw_peer_admit_remote(uint64_t sender_id, int socket);
void sw_peer_retry(int64_t now);
/* Find out whether a peer that has no link is gone. A later step acts on it. */
void sw_peer_probe(sw_peer_t *peer, int64_t now);
/* For a peer whose link has ended and been read to its end. Put off while a shortage keeps its
 * last frames from us. */
void sw_peer_retire(sw_peer_t *peer);

/* ---- Frames: traffic.c ---- */

/* Write a frame now, if there is room. If its payload is part of `send`, that is told once the link
 * has no more need of it. */
bool sw_peer_write(sw_peer_t *peer, const sw_frame_t *frame, sw_request_t *send);
/* The same, now or after the frames before it. The head is copied, and the payload borrowed. Frames
 * to a peer that is gone are dropped. */
void sw_peer_post(sw_peer_t *peer, const sw_frame_t *frame, sw_request_t *send);
void sw_peer_tell(sw_peer_t *peer, sw_control_t frame);
/* With a copy of `body` after it. */
void sw_peer_tell_more(sw_peer_t *peer, sw_control_t frame, const void *body, size_t size);
/* To every other process that we have a link with. */
void sw_peer_tell_all(sw_control_t frame, const void *body, size_t size);
/* Take an inline send's frame out of the backlog. */
void sw_peer_unpost(sw_peer_t *peer, sw_request_t *inline_send);
void sw_peer_drop_backlog(sw_peer_t *peer);
/* Whether the first `frames` frames posted have all left this process's care. */
bool sw_peer_has_written(const sw_peer_t *peer, uint64_t frames);
/* For a remote peer: whether its host has the first `frames`, which have been written. Where the
 * kernel cannot say, this asks the peer. */
bool sw_peer_has_received(sw_peer_t *peer, uint64_t frames);
void sw_peer_on_echo(sw_peer_t *peer, const sw_control_t *frame);

/* Returns what the frame cost, or 0 if there was none or it was malformed. */
size_t sw_peer_read_frame(sw_peer_t *peer);
bool sw_peer_step(sw_peer_t *peer);
bool sw_peer_has_work(const sw_peer_t *peer, bool urgent_only);
