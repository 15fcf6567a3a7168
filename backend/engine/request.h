/* One send, receive, barrier, collective or compound of transfers, from its post to its outcome. */
#pragma once

#include "base/intervals.h"
#include "base/layout.h"
#include "device/arena.h"
#include "engine/engine.h"
#include "engine/frames.h"
#include "engine/trace.h"

typedef enum sw_request_kind {
    SW_SEND,
    SW_RECEIVE,
    SW_BARRIER,
    SW_COLLECTIVE,
    SW_COMPOUND
} sw_request_kind_t;

typedef struct sw_route {
    int rank; /* the other end, or SW_ANY_SOURCE */
    sw_channel_t channel;
    int64_t tag;
} sw_route_t;

/* A place in a matching lane; see match.c. */
typedef struct sw_lane_node {
    sw_list_t node;
    struct sw_lane *lane;
} sw_lane_node_t;

typedef struct sw_cuda_transfer {
    sw_request_t *request;
    sw_list_t in_engine;
    sw_gpu_t *gpu;
    /* Recorded at the post, and again after each copy, on `stream`. */
    sw_event_t *event;
    void *stream;
    int64_t recorded_at; /* of the last copy */
    bool ready;          /* the work before the post has finished */
    bool copying;        /* a queued copy may still touch the tensor */
    bool queued;         /* the last copy is queued */
    bool paused;         /* it is being withdrawn, so no further copy may be */
    struct sw_outbox *outbox;
    sw_list_t shipments;    /* over TCP: staged pieces that are yet to be posted */
    uint64_t frames_needed; /* a send's frames must have left before it completes */
    struct sw_inbox *inbox;
    sw_slot_t awaited; /* what a caller's stream waits for the sender to fill; size 0 if nothing */
    struct {
        sw_list_t in_lane, in_launch;
        enum { SW_UNLAUNCHED, SW_LAUNCHING, SW_LAUNCHED, SW_LAUNCH_CUT_SHORT } launch;
        uint64_t batch;      /* NCCL runs a batch's transfers on one lane as one kernel */
        uint64_t message_id; /* of a receive, once its envelope has been checked */
        bool followed;       /* a caller's stream has been made to wait for it */
    } nccl;
} sw_cuda_transfer_t;

/* A pending transfer's hold on its tensor's memory; see overlap.h. */
typedef struct sw_claim {
    sw_interval_t range;
    uint64_t order;        /* 0 unless it is held */
    sw_request_t *blocker; /* an earlier transfer on that memory, which must complete first */
    sw_list_t in_followers;
    sw_list_t followers; /* those that this blocks; zeroed until there is one */
} sw_claim_t;

struct sw_request {
    _Atomic int references;
    _Atomic sw_status_t status; /* SW_PENDING until the data is the caller's again */
    _Atomic int source;
    unsigned generation;
    sw_request_kind_t kind;
    /* Set before `status`, and much earlier if a GPU is still copying. */
    sw_status_t failure;
    int lost_rank; /* for sw_last_lost_rank() */
    char *error;

    sw_group_t *group;  /* NULL once complete */
    uint64_t group_key; /* finds the group after that, if it is still open */
    sw_list_t in_group;
    int rank; /* the other end, or SW_ANY_SOURCE */
    sw_channel_t channel;
    int64_t tag;
    /* Its place among the group's messages between these two ends, its barriers or its
     * collectives, from 1. */
    uint64_t number;
    sw_trace_note_t trace;
    sw_layout_t layout;
    char *data;
    bool owns_data; /* a value's structure, or the copy of a sent tensor */
    bool abandoned;
    sw_claim_t claim;
    sw_memory_t memory;
    int device;
    void *stream;
    size_t done;       /* bytes streamed or queued so far */
    sw_list_t in_line; /* whichever line it waits in; at the end, the callbacks' */

    union {
        struct {
            sw_entry_t by_id;
            _Atomic uint64_t guard; /* the message's id while the receiver may read `data` */
            struct sw_posted_frame *frame;
            int64_t urge_at;
            enum {
                SW_SEND_UNANNOUNCED,
                SW_SEND_PATIENT,
                SW_SEND_HURRIED,
                SW_SEND_URGED,
                SW_SEND_STREAMING
            } stage;
        } send;
        struct {
            sw_lane_node_t in_lane;
            uint64_t order;
            sw_message_t *message;
            bool eager; /* its message is worth a wake-up as soon as it comes */
        } receive;
        struct {
            sw_list_t parts;    /* those in flight */
            sw_list_t received; /* receives that have ended, in case they must be undone */
            bool sends;
            sw_route_t sent;     /* of the first send */
            int holds;           /* value receives whose tensors are yet to be posted */
            int64_t stranded_at; /* when to stop waiting for the other parts; 0 for never */
        } compound;
        char collective_name[40];
    };
    sw_request_t *whole; /* the compound that this is a part of */
    sw_list_t in_whole;
    sw_cuda_transfer_t *cuda;     /* NULL for CPU memory and for empty tensors */
    struct sw_nccl_lane *lane;    /* if NCCL carries it */
    struct sw_gpu_wait *gpu_wait; /* while a stream waits for the other end */
    bool opening_lane;            /* its post is blocked on the other end */

    int waiters;         /* callers blocked on it */
    int outside_waiters; /* those of them that wait by other means; see outside_wait.h */
    int64_t outside_since;
    bool polled;
    sw_list_t in_waits;
    int64_t waited_since, polled_at, inquire_after; /* 0 until it has been waited for */
    sw_callback_t callback;
    void *callback_context;
    sw_queue_t *queue;
    void *queue_context;
    sw_list_t in_queue;

    int64_t shape[];
};

/* Needs no lock. Checks the tensor, which barriers and compounds lack. The request has one
 * reference; release it with sw_request_release(). */
sw_status_t sw_request_new(sw_request_kind_t kind, sw_group_t *group, const sw_tensor_t *tensor,
                           sw_route_t route, sw_request_t **request_out);
/* The same in two steps, for a checked layout. Until the second, release it with free(). */
sw_request_t *sw_request_allocate(const sw_layout_t *layout);
void sw_request_init(sw_request_t *request, sw_request_kind_t kind, sw_group_t *group,
                     const sw_tensor_t *tensor, const sw_layout_t *layout, sw_route_t route);
/* Needs no lock. */
void sw_request_release(sw_request_t *request);

/* Posting takes two steps, so that a compound sends all of its parts or none. The first gets what
 * the transfer needs, and is undone by sw_request_unprepare(). The second fails only on a CUDA
 * error or an overlap, having sent nothing and unprepared the request. */
sw_status_t sw_request_prepare(sw_request_t *request);
void sw_request_unprepare(sw_request_t *request);
/* The part of preparing that opens the link. */
sw_status_t sw_request_reach_peer(const sw_request_t *request);
sw_status_t sw_request_start(sw_request_t *request);

/* Put the request in flight. The engine holds a reference until it completes. */
void sw_request_begin(sw_request_t *request);
/* End it, with its recorded failure or else well. It may be freed. */
void sw_request_complete(sw_request_t *request);
/* Make this thread's error message the request's, unless it has failed already. */
void sw_request_record_failure(sw_request_t *request, sw_status_t status);
/* Record its failure, with this thread's error as the cause, and take it out of every line. */
void sw_request_withdraw(sw_request_t *request, sw_status_t status);
/* Withdraw it and end it, as soon as no GPU is copying. It may be freed. */
void sw_request_fail(sw_request_t *request, sw_status_t status);

/* The recorded failure, whose message becomes this thread's error. */
sw_status_t sw_request_failure(const sw_request_t *request);
/* Needs no lock. SW_PENDING or the outcome, whose message becomes this thread's error. */
sw_status_t sw_request_outcome(const sw_request_t *request);
/* Called without the lock. */
void sw_request_run_callback(sw_request_t *request);

sw_status_t sw_request_set_callback(sw_request_t *request, sw_callback_t callback, void *context);

/* Someone may learn of the request's completion without calling us. */
void sw_request_make_eager(sw_request_t *request);

/* A transfer that needs nothing more of either application. */
bool sw_request_is_moving(const sw_request_t *request);
/* A transfer that needs only its queued copy to run. */
bool sw_request_is_up_to_gpu(const sw_request_t *request);

/* Its end is a GPU's to bring, and no failure of a peer or a group takes it back. */
static inline bool sw_request_is_queued(const sw_request_t *request)
{
    return request->cuda ? request->cuda->queued : request->gpu_wait != NULL;
}

/* Whether its GPU wait has work behind it that reads the tensor. */
static inline bool sw_request_is_relied_on(const sw_request_t *request)
{
    return request->gpu_wait && request->kind != SW_SEND &&
           (!request->lane || request->cuda->nccl.followed);
}

/* The same, or a send. A receive that is only posted early does not make its rank a waiting one. */
static inline bool sw_request_waits_on_gpu(const sw_request_t *request)
{
    return sw_request_is_relied_on(request) || (request->gpu_wait && request->kind == SW_SEND);
}

static inline sw_route_t sw_request_route(const sw_request_t *request)
{
    return (sw_route_t){request->rank, request->channel, request->tag};
}

static inline sw_request_t *sw_request_part(const sw_list_t *in_whole)
{
    return SW_CONTAINER(in_whole, sw_request_t, in_whole);
}

static inline bool sw_request_is_awaited(const sw_request_t *request)
{
    return request->waiters > 0 || (request->whole && request->whole->waiters > 0);
}
