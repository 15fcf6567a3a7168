/* Who has left or died, and which requests can therefore never complete.
 *
 * A member that leaves tells the members near it and those that it has had dealings with, so to
 * them an exit without a word is a death. In a group too large for all to be near, each member
 * keeps a link to the next, and news of a departure spreads from neighbour to neighbour. */
#pragma once

#include "engine/group.h"

/* For a group that has just been joined. */
void sw_liveness_start(sw_group_t *group);

/* SW_OK while the member is present. */
sw_status_t sw_liveness_check_member(const sw_group_t *group, int rank);
/* The same for these ranks, or for 0 to count - 1, after looking for them. Names the dead first.
 * SW_OK if the group is closed, and so knows nothing. */
sw_status_t sw_liveness_probe_members(sw_group_t *group, const int *ranks, int count);
/* For a request that depends on every member: an error if one has died, and otherwise all of them
 * are watched until no such request is left. */
sw_status_t sw_liveness_watch_group(sw_group_t *group);
/* For sw_group_check(). */
sw_status_t sw_liveness_check_group(sw_group_t *group);

void sw_liveness_on_leave(sw_group_t *group, const sw_control_t *frame);
/* False if the frame is malformed. */
bool sw_liveness_on_hearsay(sw_group_t *group, const sw_control_t *frame);
/* Take note of the members whose process is gone without having left. */
void sw_liveness_review_all(void);
void sw_liveness_patrol(int64_t now);
