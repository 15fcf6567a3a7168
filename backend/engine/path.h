/* A path is one way for a payload to get from a sender's tensor to a receiver's. Matching,
 * envelopes and failures are the same on all. The paths are in path/, and listed in
 * runtime/tables.c. */
#pragma once

#include "engine/frames.h"

/* What a path tells of a request. */
enum {
    SW_NEEDS_RECEIVE = 1, /* a send that cannot go on until its receive is posted */
    SW_COPYING = 2,       /* a GPU may still touch the tensor */
    /* All its copies are on a stream. It completes with them, even if the peer or group fails. */
    SW_GPU_ENQUEUED = 4,
    SW_AWAITS_OWN_GPU = 8,   /* it needs only its queued copy to run */
    SW_AWAITS_PEER_GPU = 16, /* a stream waits for the sender's copy */
    SW_RELIED_ON = 32,       /* a stream waits for it, with work behind that reads the tensor */
    /* SW_RELIED_ON, or a kernel waits to send it. Not set for a receive that is only posted. */
    SW_HOLDS_UP_GPU = 64,
};

/* Where an explanation goes: after a timeout's "waiting to send ...", or after a report's "rank 2
 * ". */
typedef enum sw_wording { SW_IN_TIMEOUT, SW_IN_REPORT } sw_wording_t;

struct sw_path_ops {
    const char *name;
    sw_memory_t memory; /* of the payloads that it moves; an empty one counts as the CPU's */
    size_t inline_max;  /* a receive above this takes more than one frame */
    /* Another library moves the bytes, in the order of `launch`. So a transfer can be neither held
     * back nor withdrawn, and its message is only an envelope. */
    bool out_of_band;

    unsigned (*flags)(const sw_request_t *request);
    /* Append why a request that is `connecting`, or has SW_NEEDS_RECEIVE, waits for the other rank.
     */
    void (*explain)(const sw_request_t *request, sw_wording_t wording, sw_text_t *text);
    /* Optional. Append how its tensors go to that member. False leaves that to an earlier path. */
    bool (*describe)(sw_group_t *group, int rank, sw_text_t *text);
    /* Put the request in flight, and post its envelope. After a failure it has done neither. */
    sw_status_t (*send)(sw_request_t *request);
    /* The receive has been paired with a message that fits. Either may be freed. */
    void (*matched)(sw_request_t *request, sw_message_t *message);

    /* ---- The rest are optional. Posting: ---- */

    /* Without the lock, before this process first listens for other hosts: whether it has what the
     * path needs. Its peers learn the answer. */
    bool (*load)(void);
    /* Set `path` to `self` in those drafted parts that have none, and that it will carry. It may
     * drop the lock, and gives SW_PENDING if the other paths must then choose again. */
    sw_status_t (*select)(const sw_path_ops_t *self, sw_group_t *group, sw_list_t *parts);
    /* Make the request's `path_state`. `release` follows in any case, and also if this never ran.
     */
    sw_status_t (*prepare)(sw_request_t *request);
    void (*release)(sw_request_t *request);
    /* As each transfer of a post starts, and then once for all of them. The second may drop the
     * lock. */
    sw_status_t (*enlist)(sw_request_t *request);
    void (*launch)(int64_t timeout_ms);

    /* ---- Moving ---- */

    /* The receiver has answered a send. Only CLEAR is the path's to act on. */
    void (*answered)(sw_request_t *request, const sw_control_t *frame);
    /* Start to fetch a message's bytes. With this, they count against the budget and can be
     * buffered before their receive. */
    void (*fetch)(sw_message_t *message);
    /* Someone waits for the send. */
    void (*hurry)(sw_request_t *request);
    /* A caller is looking at a request with SW_GPU_ENQUEUED, or at one that is captured. It may
     * end. */
    void (*test)(sw_request_t *request);
    /* For a path that is captured into a graph, and so has no GPU to watch: a caller waits on
     * `stream`. SW_PENDING, unless the request has ended. */
    sw_status_t (*capture_wait)(sw_request_t *request, void *stream);
    /* The earlier transfer on its memory has ended. */
    void (*unblock)(sw_request_t *request);
    /* Let a send go on from a copy, so that a receive may overwrite its tensor. False without
     * memory. May drop the lock, and the send may end meanwhile. */
    bool (*send_from_copy)(sw_request_t *request);

    /* ---- Ending ---- */

    /* It has failed: stop moving it. */
    void (*withdraw)(sw_request_t *request);
    /* For a request with SW_COPYING: complete it once that has ended. */
    void (*complete_later)(sw_request_t *request);
    /* The message does not fit its receive, as this thread's error says. */
    void (*refuse)(sw_message_t *message);
    /* Free what has come of a message's bytes, apart from its buffer. */
    void (*drop_payload)(sw_message_t *message);

    /* ---- Giving a message back, unless it is out of band ---- */

    /* Get a pending receive ready to be unmatched, one bounded step at a time. SW_OK once it is,
     * SW_PENDING to be called again, and an error if it never will be. The withdrawal began at
     * `since`. The receive may instead complete between two calls. */
    sw_status_t (*rewind)(sw_request_t *request, int64_t since);
    /* Part a receive that is rewound from its message, which keeps what has come. */
    void (*unmatch)(sw_message_t *message);
    /* Without the lock: copy the tensor of a completed receive to host memory. */
    sw_status_t (*copy_out)(const sw_request_t *receive, void *to);
    /* The receive has matched a message that was given back. Finish it before its post returns, or
     * retries with a timeout shorter than the copy would never get it. May drop the lock. */
    void (*redeliver)(sw_request_t *request);
};

/* The first path carries what is in CPU memory, and empty tensors. */
static inline const sw_path_ops_t *sw_default_path(void)
{
    return sw_engine.paths[0];
}

static inline sw_memory_t sw_payload_memory(sw_memory_t memory, size_t size)
{
    return size ? memory : SW_MEMORY_CPU;
}

/* Its place in the list, which peers share. */
static inline int sw_path_number(const sw_path_ops_t *path)
{
    int number = 0;
    while (sw_engine.paths[number] != path)
        number++;
    return number;
}

static inline int sw_path_count(void)
{
    return sw_path_number(NULL);
}
