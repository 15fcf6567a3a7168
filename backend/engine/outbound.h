/* Writing frames to a peer, in order, now or when its link has room. */
#pragma once

#include "engine/dispatch.h"
#include "engine/peer.h"

/* The owner of a payload that frames borrow. It is part of that owner's struct. */
typedef struct sw_source {
    const struct sw_source_ops *ops;
    size_t taken; /* bytes of the payload that the link has been given */
    sw_list_t in_streams;
    struct sw_posted_frame *frame; /* its frame in the backlog, or NULL */
} sw_source_t;

typedef struct sw_source_ops {
    /* Write the stream's next frame with sw_peer_write(). Returns its size, or 0 without room. */
    size_t (*write_next)(sw_source_t *source, sw_peer_t *peer);
    /* The link has no more need of the bytes that it was given. The source may be freed. */
    void (*written)(sw_source_t *source);
} sw_source_ops_t;

/* Write a frame now, if there is room. `source` may be NULL. */
bool sw_peer_write(sw_peer_t *peer, const sw_frame_t *frame, sw_source_t *source);
/* Write a frame now, or queue it behind the backlog. The head is copied, and the payload borrowed.
 * Frames to a peer that is gone are dropped. */
void sw_peer_post(sw_peer_t *peer, const sw_frame_t *frame, sw_source_t *source);
/* Post a control frame, which wakes the peer. */
void sw_peer_post_control(sw_peer_t *peer, sw_control_t frame);
/* Post a control frame followed by a copy of `body`. */
void sw_peer_post_with_body(sw_peer_t *peer, sw_control_t frame, const void *body, size_t size);
/* Post one to every other process that we have a link with. */
void sw_peer_broadcast(sw_control_t frame, const void *body, size_t size);

/* Count a frame that the fast path wrote straight into the ring. */
static inline void sw_peer_count_frame(sw_peer_t *peer)
{
    peer->out.frames_posted++;
}

/* Put the source at the back of the peer's round-robin of streams. */
void sw_peer_stream(sw_peer_t *peer, sw_source_t *source);
/* Take the source's frame out of the backlog. */
void sw_peer_unpost(sw_peer_t *peer, sw_source_t *source);
/* The payload has moved to `copy`: stop using the old one. */
void sw_peer_repoint(sw_peer_t *peer, sw_source_t *source, const void *copy);
/* End the source's stream and the link's use of its payload. Its ops are not called again. */
void sw_peer_detach(sw_peer_t *peer, sw_source_t *source);
void sw_peer_drop_backlog(sw_peer_t *peer);

/* Whether the first `frames` frames posted are all in the ring or the kernel. */
bool sw_peer_has_written(const sw_peer_t *peer, uint64_t frames);
/* Whether the peer's host has acknowledged the first `frames`, which must have been written, and
 * the proxy's jobs that have left. Where the kernel cannot say, this asks the peer with an ECHO. */
bool sw_peer_has_received(sw_peer_t *peer, uint64_t frames);
bool sw_peer_on_echo(const sw_inbound_t *inbound);

bool sw_peer_can_write(const sw_peer_t *peer);
/* One bounded step. False if nothing moved. */
bool sw_peer_write_frames(sw_peer_t *peer);

/* Bytes that one step reads or writes on one link before the others get a turn. */
enum { SW_STEP_BYTES = 256 << 10, SW_FRAME_COST = 256 };
