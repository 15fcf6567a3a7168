/* Checks stalled collectives periodically: a member may be gone, or have made another call. */
#pragma once

#include "collective/scheduler.h"

/* Call before each post. It starts the checks and makes one at once, which may halt the group. */
void sw_monitor_on_post(sw_scheduler_t *scheduler);

bool sw_monitor_on_query(const sw_inbound_t *inbound);
