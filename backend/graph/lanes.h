/* Captured transfers that NCCL carries.
 *
 * Graphs take over the lane that eager transfers have opened, and those move to a second. None can
 * be opened during a capture: NCCL does that on a thread whose calls would break it.
 *
 * NCCL pairs kernels by their order alone. So each payload goes behind its transfer's own number,
 * and the receiver's graph goes on only if that is the one that it expects. */
#pragma once

#include "graph/graph.h"

/* Whether NCCL is to carry that part. Both ends have posted the same transfers before it, so they
 * agree. If so, sw_lane_admit() gives an error unless it may be posted. */
bool sw_lane_carries(const sw_request_t *part);
sw_status_t sw_lane_admit(const sw_request_t *part);

/* The transfer, which is in a graph, joins the next launch. Release with sw_lane_leave(). */
sw_status_t sw_lane_enlist(sw_captured_t *captured, sw_request_t *request);
void sw_lane_leave(sw_captured_t *captured);
/* The path's `launch`. A failure becomes the requests'. */
void sw_lanes_launch(int64_t timeout_ms);
/* Capture the wait for its kernel, and a receive's check. It needs the GPU's context. */
sw_status_t sw_lane_capture_wait(const sw_captured_t *captured, void *stream);

/* For a replay that waits: an error if its kernel cannot end, or has brought another's bytes. */
sw_status_t sw_lane_check(const sw_captured_t *captured);

/* For a group that is closing, once its replays have run here. A send's kernel ends before its
 * bytes have left, so this waits until its receivers have got as far. */
sw_status_t sw_lanes_flush(sw_group_t *group, int64_t deadline);
bool sw_lanes_on_flushed(const sw_inbound_t *inbound);
