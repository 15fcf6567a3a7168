/* The barrier. Arrivals are counted up a binary tree and released down it, so it needs at most
 * three links a rank. */
#pragma once

#include "engine/group.h"

void sw_barrier_start(sw_request_t *request);
void sw_barrier_on_frame(sw_group_t *group, const sw_control_t *frame);
