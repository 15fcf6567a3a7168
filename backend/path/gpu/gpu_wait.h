/* A stream that waits for another rank, after the host has moved on.
 *
 * The host may be anywhere, even blocked on that stream, so a timer reports the wait and keeps its
 * deadline. If work that reads the tensor is queued behind it, the stream is never let go.
 * Otherwise the transfer just fails, with its group. */
#pragma once

#include "device/stream_guard.h"
#include "engine/request.h"

/* What the wait's owner knows of it. */
typedef struct sw_gpu_wait_ops {
    /* An error once the data can no longer come. */
    sw_status_t (*check)(const sw_request_t *request);
    /* Optional. The data will never come: make sure that the stream stays blocked. */
    void (*hold)(sw_request_t *request);
    /* Fail a request that no caller's stream waits for. Not needed if `followed` is always set. */
    void (*give_up)(sw_request_t *request, sw_status_t status);
} sw_gpu_wait_ops_t;

/* Part of its owner's struct, and zeroed while there is no wait. */
typedef struct sw_gpu_wait {
    /* Set by the owner before it begins. */
    const sw_gpu_wait_ops_t *ops;
    bool followed;        /* a caller's stream waits for it */
    sw_awaited_t awaited; /* if there are any, it is over once they have been filled */

    sw_request_t *request;
    sw_list_t in_all;
    int64_t began_at, timeout_ms;
    int64_t failed_at;          /* when a failure or the deadline was noticed, or 0 */
    struct sw_inquiry *inquiry; /* from the deadline on */
    sw_guarded_wait_t watch;
} sw_gpu_wait_t;

/* It may last for the group's timeout, or for `timeout_ms` if that is longer. Release with
 * sw_gpu_wait_end(), which is harmless if there is no wait. */
sw_status_t sw_gpu_wait_begin(sw_gpu_wait_t *wait, sw_request_t *request, int64_t timeout_ms);
void sw_gpu_wait_end(sw_gpu_wait_t *wait);
/* A caller has just had a stream follow the transfer, so its time starts again. */
void sw_gpu_wait_follow(sw_gpu_wait_t *wait, int64_t timeout_ms);
/* Its data will never come, with this thread's error as the cause. Fails the request and its group,
 * and runs the fatal hook. The caller completes the request. */
void sw_gpu_wait_hold(sw_gpu_wait_t *wait, sw_status_t status);

bool sw_gpu_waits_exist(void);

/* Those of a path's flags that come from the wait. */
static inline unsigned sw_gpu_wait_flags(const sw_gpu_wait_t *wait)
{
    if (!wait->request)
        return 0;
    /* A send's kernel can be aborted, but nothing takes a wait on a word back. */
    return wait->request->kind == SW_SEND && !wait->awaited.arena ? SW_HOLDS_UP_GPU
           : wait->followed                                       ? SW_HOLDS_UP_GPU | SW_RELIED_ON
                                                                  : 0;
}

/* As sw_collective_watch(); in collective.c. */
sw_status_t sw_gpu_watch_collective(sw_request_t *request);
