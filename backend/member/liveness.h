/* Watches the members on behalf of waits that depend on a whole group. */
#pragma once

#include "member/departure.h"

/* Probes `ranks`, or with NULL ranks 0 to count - 1, and fails if one is gone. The error names a
 * dead member in preference to one that has left. A closed group tracks nobody, and gives SW_OK. */
sw_status_t sw_liveness_probe_members(sw_group_t *group, const int *ranks, int count);
/* For a request that depends on every member: an error if one has died, and otherwise all of them
 * are watched until no such request is left. */
sw_status_t sw_liveness_watch_group(sw_group_t *group);
/* For sw_group_check(). */
sw_status_t sw_liveness_check_group(sw_group_t *group);
/* As sw_group_on_failure(). */
sw_status_t sw_liveness_notify_failure(sw_group_t *group, sw_group_callback_t callback,
                                       void *context);
