/* A stream that waits for another rank, after the host has moved on.
 *
 * The host may be anywhere, even blocked on that stream, so the engine's timer reports the wait and
 * keeps its deadline. If work that reads the tensor is queued behind it, the stream is never let
 * go. Otherwise the transfer just fails, with its group. */
#pragma once

#include "engine/request.h"

/* For a receive's slot, a transfer on a lane, or a collective. It may last for the group's timeout,
 * or for `timeout_ms` if that is longer. Ends with the request, or with sw_gpu_wait_end(). */
sw_status_t sw_gpu_wait_begin(sw_request_t *request, int64_t timeout_ms);
void sw_gpu_wait_end(sw_request_t *request);
/* A caller has just had a stream follow the transfer. */
void sw_gpu_wait_restart(sw_request_t *request, int64_t timeout_ms);
/* Its data will never come, with this thread's error as the cause. Fails the request and its group,
 * and runs the fatal hook. The caller completes the request. */
void sw_gpu_wait_hold(sw_request_t *request, sw_status_t status);

/* The one that holds our GPU up, or NULL if there is none or our own work does. */
sw_request_t *sw_gpu_wait_current(void);

/* Before the peer's link is closed. */
void sw_gpu_wait_on_exit(const sw_peer_t *peer);
void sw_gpu_wait_on_timer(int64_t now);
