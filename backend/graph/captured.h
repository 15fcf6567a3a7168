/* One end of a transfer that a CUDA graph holds, from its capture until the graph is destroyed. */
#pragma once

#include "engine/group.h"
#include "path/gpu/gpu_wait.h"

/* The flags of a GRAPH frame, whose `subject` is the id of the captured message. */
typedef enum sw_graph_step {
    /* From its sender: */
    SW_GRAPH_OFFERED,    /* it goes through `slot` of arena `index`, or NCCL if that is negative.
                            Between hosts, the arena's words are the window `count`. */
    SW_GRAPH_SEND_ENDED, /* there will be no further replay; the body is the reason */
    /* From its receiver: */
    SW_GRAPH_MAPPED,    /* the mirror of its arena is the window `count` */
    SW_GRAPH_CAPTURING, /* the receiver is capturing too; an eager one answers RECEIVE_ENDED */
    SW_GRAPH_CAPTURED,  /* the matching receive is in the receiver's graph */
    SW_GRAPH_RECEIVE_ENDED,
} sw_graph_step_t;

/* Each run of fields is written by the file that its comment names. */
typedef struct sw_captured {
    /* captured.c. The header's source is the other end, and it has no `group`. */
    sw_entry_t by_id;
    int references;
    bool sending;
    uint64_t group_key;
    sw_message_header_t header;
    sw_status_t failure; /* why the other end will take part in no further replay */
    char *cause;

    /* capture.c */
    sw_request_t *request; /* of a send, while that is pending */
    sw_message_t *message; /* of a receive, until that is captured */
    sw_list_t in_unanswered;
    bool answered, received; /* the receiver is capturing; it has captured this */
    sw_slot_t slot;          /* its sequence is this transfer's own, and never 0 */
    uint64_t window;         /* the other host's, once it has said; or 0 */

    /* slots.c. All are NULL if NCCL carries it. */
    sw_arena_t *arena;
    struct sw_lease *lease; /* the sender's */
    struct sw_inbox *inbox; /* the receiver's */

    /* lanes.c */
    struct sw_nccl_lane *lane;
    sw_event_t *kernel_end;
    sw_request_t *launching;
    sw_list_t in_launch;

    /* graph.c */
    struct sw_graph *graph; /* NULL until it is captured, and once that is destroyed */
    sw_list_t in_graph;
    uint32_t mark;

    /* mirror.c */
    sw_job_t job;

    /* replay.c */
    sw_request_t *wait_request; /* represents a replay's wait, once that has lasted a while */
    sw_gpu_wait_t wait;
    sw_slot_t awaited_mark;

    int64_t shape[];
} sw_captured_t;

/* Release with sw_captured_put(). NULL without memory. The engine runs while there is any. */
sw_captured_t *sw_captured_new(const sw_message_header_t *header, bool sending);
/* From now on the other end's frames find it. */
void sw_captured_register(sw_captured_t *captured, uint64_t id);
/* A receive on a lane is captured before its message comes. It then replaces `offered`, the record
 * that was made for that message. */
void sw_captured_take_over(sw_captured_t *captured, sw_captured_t *offered);
sw_captured_t *sw_captured_find(const sw_peer_t *peer, uint64_t id, bool sending);
sw_captured_t *sw_captured_hold(sw_captured_t *captured);
void sw_captured_put(sw_captured_t *captured);

/* NULL once it is closed. */
sw_group_t *sw_captured_group(const sw_captured_t *captured);

/* Post a GRAPH frame to the other end. sw_captured_post_end() gives this thread's error as the
 * cause. */
void sw_captured_post(const sw_captured_t *captured, sw_graph_step_t step, sw_control_t frame);
void sw_captured_post_end(sw_peer_t *peer, uint64_t id, bool sending, sw_status_t status);

/* No further replay can complete, because of this thread's error. The first cause stands. */
void sw_captured_fail(sw_captured_t *captured, sw_status_t status);
/* SW_OK, or that failure, which becomes this thread's error. */
sw_status_t sw_captured_failure(const sw_captured_t *captured);

static inline uint64_t sw_captured_id(const sw_captured_t *captured)
{
    return captured->by_id.key[0];
}

/* 0 while the slot is free, and else the sequence of the transfer that has filled it. */
static inline _Atomic uint32_t *sw_captured_state(const sw_captured_t *captured)
{
    return &captured->arena->words->filled[captured->slot.cell];
}

/* The value of sw_captured_state() that this end's graph waits for. */
static inline uint32_t sw_captured_awaited_state(const sw_captured_t *captured)
{
    return captured->sending ? 0 : captured->slot.sequence;
}
