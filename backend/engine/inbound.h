/* Reading a peer's frames, until its link ends. */
#pragma once

#include "engine/peer.h"

/* For a payload that follows its frame, so that it can be read straight to its place. */
typedef struct sw_bulk_ops {
    /* Where the last `left` bytes go, or NULL to drop them. It is asked before each read, since
     * their message may have been received or refused meanwhile. */
    char *(*place)(sw_peer_t *peer, const sw_control_t *frame, size_t left);
    /* `size` of them have been put there. They may be damaged until `left` is 0. False if they turn
     * out to be malformed. */
    bool (*placed)(sw_peer_t *peer, const sw_control_t *frame, size_t size, size_t left);
} sw_bulk_ops_t;

/* For a frame's handler, on a link with `read_bulk`. */
void sw_peer_expect_bulk(sw_peer_t *peer, const sw_control_t *frame, size_t size,
                         const sw_bulk_ops_t *ops);

/* Returns what the frame cost, or 0 if there was none or it was malformed. */
size_t sw_peer_read_frame(sw_peer_t *peer);
/* One bounded step of reading and of writing. False if nothing moved. */
bool sw_peer_step(sw_peer_t *peer);
bool sw_peer_has_work(const sw_peer_t *peer, bool urgent_only);
/* As the engine stops. */
void sw_peer_retire_all(void);
