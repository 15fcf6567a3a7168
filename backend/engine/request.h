/* One send, receive or barrier, from its post to its outcome. */
#pragma once

#include "base/layout.h"
#include "device/sentry.h"
#include "engine/engine.h"

typedef enum sw_request_kind { SW_SEND, SW_RECEIVE, SW_BARRIER } sw_request_kind_t;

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
    bool ready;   /* the work before the post has finished */
    bool copying; /* a queued copy may still touch the tensor */
    bool queued;  /* the last copy is queued */
    struct sw_outbox *outbox;
    uint64_t frames_needed; /* a send's frames must reach the ring before it completes */
    struct sw_inbox *inbox;
    sw_watch_t watch;
} sw_cuda_transfer_t;

struct sw_request {
    _Atomic int references;
    _Atomic sw_status_t status; /* SW_PENDING until the data is the caller's again */
    _Atomic int source;
    unsigned generation;
    sw_request_kind_t kind;
    /* Set before `status`, and much earlier if a GPU is still copying. */
    sw_status_t failure;
    char *error;

    sw_group_t *group; /* NULL once complete */
    sw_list_t in_group;
    int rank; /* the other end, or SW_ANY_SOURCE */
    int64_t tag;
    sw_layout_t layout;
    char *data;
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
        } receive;
        uint64_t barrier_number;
    };
    sw_cuda_transfer_t *cuda; /* NULL for CPU memory and for empty tensors */
    sw_memory_t memory;

    int waiters; /* callers blocked on it */
    sw_callback_t callback;
    void *callback_context;
    sw_queue_t *queue;
    void *queue_context;
    sw_list_t in_queue;

    int64_t shape[];
};

/* Needs no lock. The request has one reference; release it with sw_request_release(). A barrier has
 * no tensor or layout. NULL without memory. */
sw_request_t *sw_request_new(sw_request_kind_t kind, sw_group_t *group, const sw_tensor_t *tensor,
                             const sw_layout_t *layout, int rank, int64_t tag);
/* Needs no lock. */
void sw_request_release(sw_request_t *request);

/* Put the request in flight. The engine holds a reference until it completes. */
void sw_request_begin(sw_request_t *request);
/* End it, with its recorded failure or else well. It may be freed. */
void sw_request_complete(sw_request_t *request);
/* Record its failure, with this thread's error message as the cause, and take it out of every line.
 */
void sw_request_withdraw(sw_request_t *request, sw_status_t status);
/* Withdraw it and end it, as soon as no GPU is copying. It may be freed. */
void sw_request_fail(sw_request_t *request, sw_status_t status);

/* The recorded failure, whose message becomes this thread's error. */
sw_status_t sw_request_failure(const sw_request_t *request);
/* Needs no lock. SW_PENDING or the outcome, whose message becomes this thread's error. */
sw_status_t sw_request_outcome(const sw_request_t *request);
/* Called without the lock. */
void sw_request_run_callback(sw_request_t *request);

/* For a request in flight, such as "receive float32[4] from rank 1 with tag 0". */
sw_text_t sw_request_text(const sw_request_t *request);

sw_status_t sw_request_poll(sw_request_t *request);
/* With `stream`, returns once that stream is ordered after a CUDA transfer. */
sw_status_t sw_request_await(sw_request_t *request, void *const *stream, int64_t timeout_ms);
sw_status_t sw_request_set_callback(sw_request_t *request, sw_callback_t callback, void *context);
/* Sets the message of a timeout: who waits for whom. */
void sw_request_explain_timeout(sw_request_t *request, int64_t timeout_ms);
