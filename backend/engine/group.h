/* A group: an id, a table of members, and what is in flight among them. */
#pragma once

#include "engine/frames.h"
#include "engine/message.h"

enum { SW_PATH_COUNT = SW_PATH_CUDA_TCP + 1 };

/* The near members are those this close in rank order, and the neighbours in the barrier's tree. */
enum { SW_NEAR_DISTANCE = 8, SW_MAX_NEAR = 2 * SW_NEAR_DISTANCE + 3 };
enum { SW_COLLECTIVE_NAME = sizeof(((sw_request_t *)0)->collective_name) };

/* From best to worst. */
typedef enum sw_presence {
    SW_MEMBER_PRESENT,
    SW_MEMBER_LEFT,
    SW_MEMBER_MISSING, /* its process is gone, and it would not have told us of leaving */
    SW_MEMBER_ABORTED,
    SW_MEMBER_DIED
} sw_presence_t;

typedef struct sw_member {
    sw_peer_t *peer;   /* NULL while the group is being joined */
    uint64_t group_id; /* its own id for this group, to which our frames are addressed */
    int job_rank;
    sw_presence_t presence;
    bool in_touch, will_tell; /* whether we tell it of leaving, and it us */
    bool answered;            /* in the latest roll call */
    int64_t departed_at;
    uint64_t barriers_entered, collectives_entered; /* as of that roll call */
    uint8_t collective_mark;                        /* of the last that it entered */
    uint64_t subtree_arrived;                       /* for our children in the barrier's tree */
    uint64_t retracting; /* for them and for us: the barrier that it asks to leave, or 0 */
    uint64_t abandoned_by_it, abandoned_by_us; /* sends that failed */
    uint64_t frames_at_close;                  /* posted to its process */
    uint64_t messages_sent, bytes_sent, messages_received;
    uint64_t bytes_received[SW_PATH_COUNT];
} sw_member_t;

typedef struct sw_departure {
    int rank;
    sw_presence_t how; /* SW_MEMBER_PRESENT if there has been none */
    uint64_t barriers_passed;
} sw_departure_t;

/* Frames are taken from the moment that a group's id is published, so none has to be parked. */
typedef enum sw_group_state {
    SW_GROUP_JOINING,
    SW_GROUP_OPEN,
    SW_GROUP_CLOSING,
    SW_GROUP_CLOSED
} sw_group_state_t;

struct sw_group {
    /* Fixed once the group is joined, and then read without the lock. */
    unsigned generation;
    int rank, size;
    uint64_t id;
    char name[SW_MAX_NAME + 1];
    sw_inet_t inet;                    /* ours, if the group crosses hosts */
    bool leaves_host, uses_nccl;       /* some member is reached over TCP; and has NCCL, as we do */
    int near[SW_MAX_NEAR], near_count; /* in rising order */

    struct sw_card *table; /* while it is being joined */
    size_t table_received;

    sw_entry_t by_id;
    sw_list_t in_groups;
    sw_group_state_t state;
    int64_t timeout_ms;
    bool holds_engine, destroyed;
    sw_status_t failure; /* why it closed itself */
    int lost_rank;       /* for sw_last_lost_rank(), if a peer was the reason */
    sw_text_t failure_text, first_failed_send;

    sw_list_t transfers, barriers, collectives, compounds, messages;
    sw_table_t lanes, nccl_lanes;
    struct sw_lane *kept_lane;
    uint64_t receives_posted;
    bool receives_from_any;     /* there has been one */
    _Atomic int64_t parts_sent; /* needs no lock */
    uint64_t barriers_entered, barriers_reported, barriers_passed;
    int64_t barrier_left_at; /* if the last one was withdrawn; else 0 */
    bool barrier_unclaimed;  /* the last one entered has no caller, so the next call rejoins it */
    struct sw_resend_note *resend_notes;
    struct sw_accords *accords; /* NULL until a pipeline is declared */
    uint64_t collectives_entered;
    bool collective_on_gpu; /* the last one, whose end we do not see */
    char collective_name[SW_COLLECTIVE_NAME];
    int64_t roll_called_at;
    uint64_t roll_called_for;

    int departed; /* members that we know are not present */
    /* These two may be hearsay. */
    sw_departure_t first_lost, first_leaver;
    int64_t first_lost_at;
    int watched;           /* in a large group, the next member present */
    int64_t watched_since; /* when something last began to wait on all members; 0 if nothing does */

    sw_member_t members[];
};

/* These two are called without the lock, and are described in stagewire.h. */
sw_status_t sw_group_leave(sw_group_t *group, bool flush);
void sw_group_delete(sw_group_t *group);

sw_group_t *sw_group_find(uint64_t id);
/* SW_OK if new requests may be posted. */
sw_status_t sw_group_usable(sw_group_t *group);
/* Answer every later call with `status` and this thread's error message. It frees nothing, since
 * its caller may be anywhere in the group's lists: the abort follows in sw_group_abort_halted(). */
void sw_group_halt(sw_group_t *group, sw_status_t status);
/* Between steps, once sw_engine.halted is set. */
void sw_group_abort_halted(void);

/* A group is freed once it is destroyed and its last request is untracked. */
void sw_group_track(sw_group_t *group, sw_request_t *request);
void sw_group_untrack(sw_group_t *group, sw_request_t *request);
void sw_group_note_failed_send(const sw_request_t *request);

static inline void sw_group_count_bytes(const sw_heading_t *heading, sw_path_t path, size_t size)
{
    if (SW_COUNTING)
        heading->group->members[heading->source].bytes_received[path] += size;
}

/* In the barrier's tree. Rank 0 is its own parent, and the children may be past the last rank. */
static inline int sw_group_parent(const sw_group_t *group)
{
    return (group->rank - 1) / 2;
}

static inline int sw_group_first_child(const sw_group_t *group)
{
    return 2 * group->rank + 1;
}

/* Addresses the frame to member `rank`, from us. */
void sw_group_tell(sw_group_t *group, int rank, sw_control_t frame);
void sw_group_tell_more(sw_group_t *group, int rank, sw_control_t frame, const void *body,
                        size_t size);

/* "rank 2", with the group's name if it has one. */
sw_text_t sw_group_self_text(const sw_group_t *group);
