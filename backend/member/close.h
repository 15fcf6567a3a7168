/* Leaving a group, in order or at once. */
#pragma once

#include "engine/group.h"

/* As sw_group_close() with `flush`, and otherwise sw_group_abort(). Drops the lock. `*first_out`
 * says whether this call began the close, and so also finished it. A later call can only abort the
 * first one's flush. */
sw_status_t sw_group_leave(sw_group_t *group, bool flush, bool *first_out);
