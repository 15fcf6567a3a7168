/* CUDA tensors between hosts, over NCCL.
 *
 * A lane is one direction of tag 0, or of one link of the stage verbs, between two members of one
 * group. It has a communicator and a stream of its own. Its transfers are launched on the caller's
 * thread, in program order: launched at arbitrary moments, they could deadlock against other
 * groups' collectives. The envelope goes over TCP as usual, and no stream is told that it may use a
 * tensor before that has been checked. */
#pragma once

#include "device/nccl.h"
#include "engine/group.h"

typedef enum sw_verdict { SW_VERDICT_NONE, SW_VERDICT_READY, SW_VERDICT_DECLINED } sw_verdict_t;

typedef struct sw_nccl_lane {
    sw_entry_t by_key;
    sw_list_t in_engine;
    sw_group_t *group; /* NULL once that is closed */
    sw_route_t route;
    bool sending;
    sw_comm_t comm;

    /* Opening. If either end declines, both use pinned host memory. */
    bool asked_here, asked_there;
    sw_nccl_id_t id;
    sw_verdict_t here, there;

    sw_list_t transfers; /* in the order of their posts */
    bool launching;      /* a caller is waiting for NCCL to queue some of them */
    bool failing;        /* its transfers are being failed in turn */
    int64_t error_seen_at;
    sw_status_t failure; /* nothing more can be posted */
    bool hopeless;       /* and nothing in flight will finish */
    bool held;           /* never to be aborted, which would let a stream go */
    char cause[400];     /* of that failure, or of the refusal */
} sw_nccl_lane_t;

/* ---- Opening and closing lanes: nccl_lane.c ---- */

/* Give a lane to each of these drafted transfers that NCCL is to carry. Their GPUs are open. On a
 * lane's first use this drops the lock until the other end has come too. */
sw_status_t sw_nccl_open(sw_group_t *group, sw_list_t *parts);
/* False if the frame is malformed. */
bool sw_nccl_on_frame(sw_group_t *group, const sw_control_t *frame, const void *body, size_t size);
/* The lane that this message came on, or NULL. */
sw_nccl_lane_t *sw_nccl_lane_of(const sw_heading_t *heading);
/* Refuse further posts, with this thread's error as the cause. The first cause stands. */
void sw_nccl_break(sw_nccl_lane_t *lane, sw_status_t status);
/* The same, and nothing in flight will finish. */
void sw_nccl_give_up(sw_nccl_lane_t *lane, sw_status_t status);
/* For a broken lane: the failure of its transfers, which becomes this thread's error. */
sw_status_t sw_nccl_failure(const sw_nccl_lane_t *lane);
/* Tell the other end of a broken lane, and add its open communicator to those to be aborted. */
void sw_nccl_doom(sw_nccl_lane_t *lane, sw_comm_t **doomed);
/* NULL if NCCL serves tag 0 with that remote member, as far as is known. Valid until the next call.
 */
const char *sw_nccl_why_not(sw_group_t *group, int rank);

void sw_nccl_close_group(sw_group_t *group);
void sw_nccl_free_lane(sw_nccl_lane_t *lane);
void sw_nccl_free_all(void);

/* ---- Their transfers: nccl_transfer.c ---- */

/* As a request with a lane starts. sw_nccl_launch() must follow before the lock is dropped. */
void sw_nccl_enlist(sw_request_t *request);
/* Launch all that are enlisted, as one NCCL group. Drops the lock. Failures become theirs. */
void sw_nccl_launch(int64_t timeout_ms);

/* The envelope of a receive has come, and fits. */
void sw_nccl_on_envelope(sw_request_t *request, uint64_t message_id);
/* Nothing will take this message's payload off its lane. */
void sw_nccl_refuse(const sw_heading_t *heading);
/* The request has failed. So must those behind it, whose bytes would be taken for its, and those
 * that share its kernel. */
void sw_nccl_on_failure(sw_request_t *request);
/* For a request whose event has passed: whether it may complete. It may be failed instead. */
bool sw_nccl_may_complete(sw_request_t *request);

/* Notice errors and departures. True if it should be called again soon. */
bool sw_nccl_poll(void);
