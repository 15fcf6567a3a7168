/* Ordered frames between two processes, through shared memory or TCP. Not thread-safe; the engine's
 * lock covers it.
 *
 * Each side dials the other for a one-way channel of its own. So two ranks may dial each other at
 * once, and what was written outlives its writer. */
#pragma once

#include "link/shm.h"
#include "link/tcp.h"

enum {
    SW_LINK_MAX_FRAME = 132 << 10,
    SW_LINK_URGENT = 1, /* wakes the peer even when it expects nothing */
    SW_LINK_BULK = 2,   /* TCP: the payload follows the frame, for sw_tcp_read_bulk() */
};

/* A frame to be written, in two parts. */
typedef struct sw_frame {
    const void *head;
    size_t head_size;
    const void *payload;
    size_t payload_size;
    unsigned flags;
} sw_frame_t;

typedef struct sw_link_ops {
    /* Make the link writable, unless it is or has ended. SW_PENDING and errors mean: try again
     * later. A peer that is gone ends the link. */
    sw_status_t (*dial)(sw_link_t *link);
    /* May be repeated. */
    void (*close)(sw_link_t *link);

    /* False if the link is full, not dialled or ended. Otherwise the frame is taken, but its
     * payload stays borrowed for as long as `link->unwritten`. */
    bool (*write)(sw_link_t *link, const sw_frame_t *frame);
    /* Whether another write is worth trying after one that failed. */
    bool (*may_have_room)(const sw_link_t *link);

    bool (*has_frame)(const sw_link_t *link, bool urgent_only);
    /* The next frame, valid until `release`, or NULL. A corrupt length gives size 0. */
    const void *(*peek)(sw_link_t *link, size_t *size_out);
    void (*release)(sw_link_t *link, size_t size);
} sw_link_ops_t;

struct sw_link {
    const sw_link_ops_t *ops;
    sw_address_t address; /* the peer's */
    bool dialled;
    bool paused;    /* no frame is offered for reading; see sw_link_pause() */
    bool unwritten; /* TCP: part of the last frame is still ours; see sw_tcp_flush() */
    /* Why no more frames will come after those already here, to follow the peer's name. Static. */
    const char *end;
    union {
        sw_shm_t shm;
        sw_tcp_t tcp;
    };
};

#define SW_LINK_DIED "died, or exited without closing the group"
#define SW_LINK_MALFORMED "sent a malformed frame"

static inline bool sw_link_is_tcp(const sw_link_t *link)
{
    return link->ops == &sw_tcp_ops;
}

/* Whether we have accepted the peer's connection. */
static inline bool sw_link_is_admitted(const sw_link_t *link)
{
    return (sw_link_is_tcp(link) ? link->tcp.in_socket : link->shm.in_socket) >= 0;
}

/* Leave the peer's next frames where they are, or go on reading them. */
static inline void sw_link_pause(sw_link_t *link, bool paused)
{
    if (link->paused != paused && sw_link_is_tcp(link))
        sw_tcp_pause(link, paused);
    link->paused = paused;
}

/* The first cause stands. */
static inline void sw_link_end(sw_link_t *link, const char *cause)
{
    if (!link->end)
        link->end = cause;
}

/* End it because we lack the resources to go on without losing a frame. */
static inline void sw_link_cut_off(sw_link_t *link)
{
    sw_link_end(link, "was cut off: this process ran out of memory or descriptors");
}
