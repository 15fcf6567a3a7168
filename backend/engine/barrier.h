/* The barrier. Arrivals are counted up a binary tree and released down it, so it needs at most
 * three links a rank.
 *
 * A member leaves a barrier the same way. Its retraction goes up as far as its arrival went, and
 * either the consent or the release comes back, so all members pass or none does. */
#pragma once

#include "engine/group.h"

void sw_barrier_start(sw_request_t *request);
void sw_barrier_on_frame(sw_group_t *group, const sw_control_t *frame);

/* Ask to leave the latest barrier. The request then completes, well or with SW_ERR_CANCELLED. */
void sw_barrier_retract(sw_request_t *request);
/* End it with SW_ERR_CANCELLED without waiting for that. The next barrier rejoins it if need be. */
void sw_barrier_leave_unclaimed(sw_request_t *request);
