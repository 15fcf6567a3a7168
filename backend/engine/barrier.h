/* The barrier. Arrivals are counted up a binary tree and released down it, so it needs at most
 * three links a rank. Only a timeout asks everyone, to name who is missing. */
#pragma once

#include "engine/group.h"

void sw_barrier_start(sw_request_t *request);
void sw_barrier_on_frame(sw_group_t *group, const sw_control_t *frame);
/* Drops the lock for a moment, and the request may complete meanwhile. */
void sw_barrier_explain(sw_request_t *request, sw_text_t *text);
