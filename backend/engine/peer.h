/* Another process, or this one, and the link to it. All groups share it. A peer stays valid until
 * the engine stops. */
#pragma once

#include "engine/frames.h"
#include "proxy/proxy.h"

/* What a process tells its peers of itself, beside how to reach it. */
typedef struct sw_peer_terms {
    uint64_t send_budget; /* the bytes of ours that it will buffer */
    char host_name[SW_HOST_NAME - 1];
    uint8_t loaded_paths; /* its own sw_engine.loaded_paths */
} sw_peer_terms_t;

/* Each run of fields is written by the file that its comment names. */
struct sw_peer {
    /* peer.c */
    sw_entry_t by_id;
    sw_list_t in_peers, in_linked;
    int transport_number;
    bool gone;    /* the link has ended, and its last frames have been read */
    bool greeted; /* the modules have been told of its first dial */
    int64_t probed_at;
    int64_t ended_at;                      /* when its link was found to have ended, or 0 */
    int64_t undialled_since, paused_since; /* or 0; see "Shortages" below */
    uint64_t send_budget;
    uint8_t loaded_paths;

    /* outbound.c */
    struct {
        sw_list_t backlog; /* frames that found the link full, in order */
        size_t backlog_bytes;
        sw_list_t streams; /* sources that take turns once the backlog is empty */
        bool blocked;      /* the last frame found no room */
        uint64_t frames_posted;
        uint64_t echo_asked, echo_heard; /* counts of frames that an ECHO follows */
        /* While the link has part of a frame unwritten: */
        struct sw_source *borrowed_from;
        bool posted_frame_unwritten;
    } out;

    /* inbound.c: the payload that is coming in after its frame */
    struct {
        const struct sw_bulk_ops *ops;
        sw_control_t frame;
        size_t left;
    } bulk;

    /* transfer/budget.h */
    struct {
        uint64_t charged;  /* for our sends, each from its post until the peer has let go of it */
        uint64_t buffered; /* of its sends, for want of a receive */
        uint64_t owed;     /* credit not yet returned */
        sw_list_t waiting; /* messages to buffer once there is room */
    } budget;

    sw_connection_t *connection; /* connection.c */
    bool stalled;                /* loss.c */
    struct sw_staging *staging;  /* path/staged/staging.c */

    sw_link_t link; /* last, since the rest of its transport's struct follows */
};

static inline uint64_t sw_peer_id(const sw_peer_t *peer)
{
    return peer->link.address.id;
}

sw_peer_t *sw_peer_find(uint64_t id);
/* Finds the peer or makes it, and chooses its link. NULL without memory. */
sw_peer_t *sw_peer_meet(const sw_contact_t *theirs, const sw_contact_t *ours,
                        const sw_peer_terms_t *terms);
/* As the engine stops, once all are gone. */
void sw_peer_free_all(void);
/* The endpoint's upcalls. */
sw_link_t *sw_peer_link_to(const sw_transport_t *transport, const sw_address_t *sender);
void sw_peer_on_accepted(sw_link_t *link);

/* Open the link now, so that a lack of descriptors or memory is reported to the caller. */
sw_status_t sw_peer_dial(sw_peer_t *peer);
/* Accept what has connected, and dial again where that has failed. */
void sw_peer_retry(int64_t now);
/* Find out whether a peer that has no link is gone. A later step acts on it. */
void sw_peer_probe(sw_peer_t *peer, int64_t now);
/* Stop reading its frames, for the shortage that this thread's error names; or go on. */
void sw_peer_pause(sw_peer_t *peer, bool paused);

/* For a peer whose link has ended: accept its connection, if that is still in the listen queue. */
void sw_peer_accept_last(const sw_peer_t *peer);
/* False, and nothing is marked, while a shortage keeps us from reading its last frames, or the
 * proxy is still reading its last jobs. The second function has a step ask again. */
bool sw_peer_mark_gone(sw_peer_t *peer);
void sw_peer_resume_ending(sw_peer_t *peer);

/* ---- Shortages ----
 *
 * A step that cannot open or read a link, usually for lack of descriptors, is tried again until it
 * works, and nothing is dropped meanwhile. If that takes more than a moment the cause is logged,
 * and hang/starvation.c tells whoever waits for that link. */

typedef struct sw_shortage {
    int64_t accept_since[SW_MAX_TRANSPORTS]; /* when each began to fail, or 0 */
    int64_t logged_at;                       /* 0 if none has ever lasted */
    int64_t lasting_at;                      /* when one was last seen to have lasted */
    char cause[200];
} sw_shortage_t;

extern sw_shortage_t sw_shortage;

/* Whether a step that has been failing since that time has outlasted the grace. False for 0. */
bool sw_shortage_has_lasted(int64_t since);
/* An error if connections cannot be accepted. */
sw_status_t sw_shortage_check_accepting(void);
