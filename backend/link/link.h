/* A link carries ordered frames between two processes, and a transport is one kind of link. Not
 * thread-safe; the engine's lock covers it.
 *
 * Each side dials the other for a one-way channel of its own. So two ranks may dial each other at
 * once, and what was written outlives its writer. */
#pragma once

#include "base/error.h"
#include "link/address.h"
#include "link/socket.h"

#include <string.h>

enum {
    SW_LINK_MAX_FRAME = 132 << 10,
    SW_LINK_URGENT = 1, /* wakes the peer even when it expects nothing */
    SW_LINK_BULK = 2,   /* the payload follows the frame, for `read_bulk` */
};

typedef struct sw_endpoint sw_endpoint_t;
typedef struct sw_link sw_link_t;

/* A frame to be written, in two parts. */
typedef struct sw_frame {
    const void *head;
    size_t head_size;
    const void *payload;
    size_t payload_size;
    unsigned flags;
} sw_frame_t;

/* Memory of the peer's that is ours to read for as long as its guard word keeps its value. */
typedef struct sw_remote_buffer {
    uint64_t address;
    uint64_t guard_address;
} sw_remote_buffer_t;

typedef struct sw_reason {
    char chars[48];
} sw_reason_t, sw_listener_text_t;

typedef struct sw_transport {
    const char *name;     /* as a value of STAGEWIRE_LINK */
    size_t link_size;     /* of its own struct, which starts with sw_link_t and comes zeroed */
    int descriptors;      /* how many must be free before a link is opened */
    size_t piece_size;    /* of a long payload, in each frame */
    int frames_after_end; /* the most that can still be read once a link has ended */
    sw_path_t inline_path, piece_path; /* how the counters name its payloads */

    /* ---- For the whole process ---- */

    /* Release with `close`, also after a failure. */
    sw_status_t (*open)(sw_endpoint_t *endpoint);
    void (*close)(void);
    /* A static reason why these two cannot use it, or NULL. The last transport is never asked. */
    const char *(*why_not)(const sw_host_t *a, const sw_host_t *b);
    /* Take the connections that wait. After SW_PENDING or a failure it is called again soon, and
     * nobody has been turned away. */
    sw_status_t (*accept)(void);
    /* Optional, for a transport that listens only once a group needs it. `find_place` is called
     * without the lock. It picks a local address with the reach that `place_out` asks for, on the
     * route to `member` or, if that is NULL, to `host`. SW_PENDING means: try again later. */
    sw_status_t (*find_place)(const sw_listener_t *member, const char *host,
                              sw_listener_t *place_out);
    sw_status_t (*listen)(const sw_listener_t *place);

    /* ---- For each link ---- */

    /* Release with `close_link`, which may be repeated. */
    void (*init_link)(sw_link_t *link);
    void (*close_link)(sw_link_t *link);
    /* Make the link writable, unless it is or has ended. SW_PENDING and errors mean: try again
     * later. A peer that is gone ends the link. */
    sw_status_t (*dial)(sw_link_t *link);

    /* False if the link is full, not dialled or ended. Otherwise the frame is taken, but its
     * payload stays borrowed for as long as `link->unwritten`. */
    bool (*write)(sw_link_t *link, const sw_frame_t *frame);
    /* Whether another write is worth trying after one that failed. */
    bool (*may_have_room)(const sw_link_t *link);

    bool (*has_frame)(const sw_link_t *link, bool urgent_only);
    /* The next frame, valid until `release`, or NULL. A corrupt length gives size 0. */
    const void *(*peek)(sw_link_t *link, size_t *size_out);
    void (*release)(sw_link_t *link, size_t size);

    /* Append how CPU tensors travel on it, for `stagewire status`. */
    void (*describe)(sw_link_t *link, sw_text_t *text);

    /* ---- The rest are optional ---- */

    /* For a transport that sets `unwritten`. `flush` writes more, and returns how many bytes went.
     * `give_back` copies the rest of the payload, so that the sender may reuse its buffer. */
    size_t (*flush)(sw_link_t *link);
    void (*give_back)(sw_link_t *link);
    /* Bytes that are written but would be lost with this host; -1 if it cannot tell. */
    int (*unacknowledged)(const sw_link_t *link);
    /* `paused` is about to change. */
    void (*pause)(sw_link_t *link, bool paused);
    /* End a link that we have not dialled if its peer is gone, and keep nothing open. Without this
     * the link is dialled. */
    void (*probe)(sw_link_t *link);
    /* Append where the peer is and what went wrong there, for the error about its loss. */
    void (*locate)(const sw_link_t *link, sw_text_t *text);
    bool (*peer_is_stopped)(const sw_link_t *link);

    /* For a transport that shares no memory: begin to dial one more socket to the peer. Unless this
     * fails, the endpoint's `dialled_for_proxy` follows. */
    sw_status_t (*dial_for_proxy)(sw_link_t *link);

    /* Take up to a piece of the `left` bytes that remain of a bulk frame's payload, and return how
     * many there were. With NULL they are discarded. Nothing may use any of a payload until its
     * last byte has been taken, which a damaged one's never is. A transport has either these two or
     * the three `_fds` operations. */
    size_t (*read_bulk)(sw_link_t *link, void *to, size_t left);
    bool (*has_bulk)(const sw_link_t *link);

    /* Pass copies of descriptors, ahead of a frame that says what they are. SW_PENDING: try later.
     */
    sw_status_t (*send_fds)(sw_link_t *link, const int fds[SW_PACKET_FDS]);
    /* Read the descriptors that have come. It fails, and loses nothing, if there is no room for the
     * next. It may swallow a wake-up that was meant for the progress thread. */
    sw_status_t (*fetch_fds)(sw_link_t *link);
    /* The oldest ones fetched and not yet taken; -1 where none came. Release with
     * sw_socket_close_fds(). */
    void (*take_fds)(sw_link_t *link, int fds_out[SW_PACKET_FDS]);

    /* Whether `read` is allowed and, unless `forced`, likely to be faster than frames just now. */
    bool (*should_read)(const sw_link_t *link, bool forced);
    /* Copy straight from the peer's memory. False if that is forbidden or the guard has changed,
     * and `to` may then hold anything. */
    bool (*read)(sw_link_t *link, const sw_remote_buffer_t *buffer, uint64_t guard, size_t offset,
                 void *to, size_t size);
} sw_transport_t;

enum { SW_HOST_NAME = 64 };

struct sw_link {
    const sw_transport_t *transport;
    sw_endpoint_t *endpoint;
    bool paused; /* no frame is offered for reading; see sw_link_pause() */

    /* Written by the transport. */
    bool dialled;
    bool unwritten; /* part of the last frame is still ours */
    /* Why no more frames will come after those already here, to follow the peer's name. Static. */
    const char *end;
    bool ended_in_order; /* the peer closed it, as its exit does, and nothing broke it */
    int64_t dialled_at;  /* when an attempt that takes time last began, or 0 */
    /* Each shows the peer's exit, or is -1. `in_socket` is -1 until the peer has connected. */
    int in_socket, pidfd;

    /* Who the peer is. A process can connect before we share a group, and until then we may know
     * only its id. */
    sw_address_t address;
    sw_listener_t listener;
    char host_name[SW_HOST_NAME];
    sw_reason_t why_chosen; /* from sw_endpoint_choose() */
};

#define SW_LINK_DIED "died, or exited without closing the group"
#define SW_LINK_MALFORMED "sent a malformed frame"
#define SW_LINK_DAMAGED "sent bytes that arrived damaged, with a wrong checksum"
#define SW_LINK_GOT_DAMAGE "was sent bytes that arrived damaged, with a wrong checksum"

/* Whether it has ended for another cause than the peer's exit. */
static inline bool sw_link_has_failed(const sw_link_t *link)
{
    return link->end && strcmp(link->end, SW_LINK_DIED) != 0;
}

/* Whether we have accepted the peer's connection. */
static inline bool sw_link_is_admitted(const sw_link_t *link)
{
    return link->in_socket >= 0;
}

/* Whether the two processes can map each other's memory. */
static inline bool sw_link_shares_memory(const sw_link_t *link)
{
    return link->transport->send_fds;
}

/* Leave the peer's next frames where they are, or go on reading them. */
static inline void sw_link_pause(sw_link_t *link, bool paused)
{
    if (link->paused != paused && link->transport->pause)
        link->transport->pause(link, paused);
    link->paused = paused;
}

/* A link that has ended already keeps its cause. */
static inline void sw_link_end(sw_link_t *link, const char *cause)
{
    if (!link->end)
        link->end = cause;
}

/* End the link because we lack the resources to go on without losing a frame. */
static inline void sw_link_cut_off(sw_link_t *link)
{
    sw_link_end(link, "was cut off: this process ran out of memory or descriptors");
}
