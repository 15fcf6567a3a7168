/* The transfers on NCCL lanes, from their launch to their end. These are operations of the path. */
#pragma once

#include "path/gpu/transfer.h"
#include "path/nccl/lane.h"

/* A request's `path_state`. */
typedef struct sw_nccl_transfer {
    sw_gpu_transfer_t base;
    sw_nccl_lane_t *lane;
    sw_list_t in_lane, in_launch;
    enum { SW_UNLAUNCHED, SW_LAUNCHING, SW_LAUNCHED, SW_LAUNCH_CUT_SHORT } launch;
    uint64_t batch;      /* NCCL runs a batch's transfers on one lane as one kernel */
    uint64_t message_id; /* of a receive, once its envelope has been checked */
} sw_nccl_transfer_t;

static inline sw_nccl_transfer_t *sw_nccl_transfer(const sw_request_t *request)
{
    return request->path_state;
}

sw_status_t sw_nccl_enlist(sw_request_t *request);
/* Launch every enlisted transfer, as one NCCL group. */
void sw_nccl_launch(int64_t timeout_ms);
void sw_nccl_matched(sw_request_t *request, sw_message_t *message);
/* No receive will take a refused message's bytes off its lane, so the unmatched ones there fail. */
void sw_nccl_refuse(sw_message_t *message);
/* Fail the lane along with the request. Later requests on it fail, since they would get this one's
 * bytes, and so do those that share its kernel. */
void sw_nccl_withdraw(sw_request_t *request);
void sw_nccl_advance(sw_request_t *request);
