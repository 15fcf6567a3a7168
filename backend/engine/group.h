/* A group: an id, a table of members, and what is in flight among them. */
#pragma once

#include "engine/frames.h"
#include "engine/message.h"

enum { SW_PATH_COUNT = SW_PATH_CUDA_HOST + 1 };

/* From best to worst. */
typedef enum sw_presence {
    SW_MEMBER_PRESENT,
    SW_MEMBER_LEFT,
    SW_MEMBER_ABORTED,
    SW_MEMBER_DIED
} sw_presence_t;

typedef struct sw_member {
    sw_peer_t *peer;   /* NULL while the group is being joined */
    uint64_t group_id; /* its own id for this group, to which our frames are addressed */
    int job_rank;
    sw_presence_t presence;
    bool answered;                              /* in the latest roll call */
    uint64_t barriers_entered, barriers_passed; /* as of that roll call; as of its leaving */
    uint64_t subtree_arrived;                   /* for our children in the barrier's tree */
    uint64_t abandoned_by_it, abandoned_by_us;  /* sends that failed */
    uint64_t messages_sent, messages_received;
    uint64_t bytes_received[SW_PATH_COUNT];
} sw_member_t;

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

    sw_entry_t by_id;
    sw_list_t in_groups;
    sw_group_state_t state;
    bool holds_engine, destroyed;
    sw_status_t failure; /* why it closed itself */
    sw_text_t failure_text, first_failed_send;

    sw_list_t transfers, barriers, compounds, messages;
    sw_table_t lanes;
    uint64_t receives_posted;
    _Atomic int64_t parts_sent; /* needs no lock */
    uint64_t barriers_entered, barriers_reported, barriers_passed;

    int departed, lost; /* members that are not present; those of them that died or aborted */
    int64_t first_lost_at;
    int64_t watched_since; /* when something last began to wait on all members; 0 if nothing does */

    sw_member_t members[];
};

/* These three are called without the lock, and are described in stagewire.h. */
sw_status_t sw_group_join(const sw_group_config_t *config, sw_group_t **group_out);
sw_status_t sw_group_leave(sw_group_t *group, bool flush);
void sw_group_delete(sw_group_t *group);

sw_group_t *sw_group_find(uint64_t id);
/* SW_OK if new requests may be posted. */
sw_status_t sw_group_usable(sw_group_t *group);
/* Abort, and answer every later call with `status` and this thread's error message. */
void sw_group_halt(sw_group_t *group, sw_status_t status);

/* A group is freed once it is destroyed and its last request is untracked. */
void sw_group_track(sw_group_t *group, sw_request_t *request);
void sw_group_untrack(sw_group_t *group, sw_request_t *request);
void sw_group_note_failed_send(const sw_request_t *request);

static inline void sw_group_count_bytes(const sw_heading_t *heading, sw_path_t path, size_t size)
{
    heading->group->members[heading->source].bytes_received[path] += size;
}

/* Addresses the frame to member `rank`, from us. */
void sw_group_tell(sw_group_t *group, int rank, sw_control_t frame);

/* "rank 2", with the group's name if it has one. */
sw_text_t sw_group_self_text(const sw_group_t *group);
/* "rank 1, rank 5", for the members that `chosen` picks; empty if it picks none. */
sw_text_t sw_group_list_ranks(const sw_group_t *group,
                              bool (*chosen)(const sw_member_t *member, uint64_t argument),
                              uint64_t argument);
