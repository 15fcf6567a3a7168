/* The stage verbs: from a stage and a direction to a rank and a queue. */
#pragma once

#include "transfer/compound.h"

/* An error unless the placement is valid, and has the group's size. Needs no lock. */
sw_status_t sw_stage_check_placement(const sw_group_t *group, const sw_placement_t *placement);
/* Called without the lock. Release *request_out with sw_request_release(). */
sw_status_t sw_stage_post(uint64_t pipeline, const sw_stage_t *stage,
                          const sw_transfers_t *transfers, sw_request_t **request_out);
/* Called without the lock. Starts `draft`, as sw_draft_init() does, for a value of that microbatch
 * to or from `rank`, and gives the value's route. */
sw_status_t sw_stage_draft_microbatch(sw_draft_t *draft, sw_group_t *group, int rank,
                                      const sw_microbatch_t *microbatch, sw_route_t *route_out);
/* Wait for a verb's request on behalf of a caller who gets no handle. Called with the lock. */
sw_status_t sw_stage_finish(const sw_stage_t *stage, sw_request_t *request);
