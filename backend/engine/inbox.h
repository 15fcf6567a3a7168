/* A peer's staging memory as we read it, or our mirror of a remote peer's. See outbox.h. */
#pragma once

#include "engine/chore.h"
#include "engine/frames.h"

typedef struct sw_inbox {
    sw_list_t in_peer;
    sw_peer_t *peer;
    int32_t index;
    int users;
    sw_arena_t arena;
    bool trusted;        /* the sender may put tensors in it */
    bool refused;        /* and never will */
    sw_gpu_t *attaching; /* while the chore runs */
    sw_chore_t chore;
    const sw_gpu_t *failed_gpu; /* for the next call of sw_inbox_attach() to learn */
    char failure[400];
} sw_inbox_t;

/* False if the frame is malformed. */
bool sw_inbox_on_arena(sw_peer_t *peer, const sw_control_t *frame);
/* For a peer whose link that call has paused, for lack of descriptors. */
void sw_inbox_retry(sw_peer_t *peer);
/* The trusted one that holds the frame's slot, or NULL. It lasts while the lock is held, or from
 * sw_inbox_hold() to sw_inbox_put(). */
sw_inbox_t *sw_inbox_of_piece(sw_peer_t *peer, const sw_control_t *frame);
sw_inbox_t *sw_inbox_hold(sw_inbox_t *inbox);
void sw_inbox_put(sw_inbox_t *inbox);
/* For a peer that is gone. */
void sw_inbox_release_idle(sw_peer_t *peer);

/* SW_PENDING until the GPU can read it. The CUDA poll follows any change. */
sw_status_t sw_inbox_attach(sw_inbox_t *inbox, sw_gpu_t *gpu);
