/* Posting a send or a receive. It takes three steps, so that several go all or none: a path is
 * selected, the transfer gets what it needs, and it starts. */
#pragma once

#include "engine/request.h"

/* Needs no lock. A draft of that kind; release it with sw_request_release(). */
sw_status_t sw_transfer_new(sw_request_kind_t kind, sw_group_t *group, const sw_tensor_t *tensor,
                            sw_route_t route, sw_request_t **request_out);
/* As sw_transfer_new(), for a request from sw_request_allocate(). */
void sw_transfer_init(sw_request_t *request, sw_request_kind_t kind, sw_group_t *group,
                      const sw_tensor_t *tensor, const sw_layout_t *layout, sw_route_t route);

/* The first two steps, for drafts that are listed by their `in_whole`, sends first if they are a
 * verb's. It may drop the lock. Release each with sw_transfer_unprepare() or by starting it. */
sw_status_t sw_transfer_prepare_all(sw_group_t *group, sw_list_t *parts);
void sw_transfer_unprepare(sw_request_t *request);
/* Fails only on a CUDA error or an overlap, having sent nothing and unprepared the request.
 * sw_transfer_launch() must follow before the lock is dropped. */
sw_status_t sw_transfer_start(sw_request_t *request);
/* Hand the out-of-band transfers that have started to their library. Drops the lock if there are
 * any. Failures become theirs. */
void sw_transfer_launch(int64_t timeout_ms);

/* All of that for one draft, which cannot be out of band. */
sw_status_t sw_transfer_post(sw_request_t *request);

/* Open the link to its peer. Preparing does this too. */
sw_status_t sw_request_reach_peer(const sw_request_t *request);
