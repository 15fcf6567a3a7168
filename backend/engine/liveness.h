/* Who has left or died, and which requests can therefore never complete.
 *
 * A member that leaves tells the members near it and those that it has had dealings with, so to
 * them an exit without a word is a death. In a group too large for all to be near, each member
 * keeps a link to the next, and news of a departure spreads from neighbour to neighbour. */
#pragma once

#include "engine/group.h"

static inline bool sw_group_has_lost_a_member(const sw_group_t *group)
{
    return group->first_lost.how != SW_MEMBER_PRESENT;
}

/* ---- One member at a time: departure.c ---- */

/* For a group that has just been joined. */
void sw_liveness_start(sw_group_t *group);
/* SW_OK while the member is present. */
sw_status_t sw_liveness_check_member(const sw_group_t *group, int rank);
/* An error if a near member has closed the group without entering the collective of that number. */
sw_status_t sw_liveness_check_leavers(const sw_group_t *group, uint64_t collective);
void sw_liveness_on_leave(sw_group_t *group, const sw_control_t *frame);
/* False if the frame is malformed. */
bool sw_liveness_on_hearsay(sw_group_t *group, const sw_control_t *frame);
/* Take note of the members whose process is gone without having left. */
void sw_liveness_review_all(void);

bool sw_group_awaits_any_source(sw_group_t *group);
/* In a large group, see to the link with the next member that is present. */
void sw_departure_watch_next(sw_group_t *group);
/* The errors for group->first_lost and group->first_leaver. */
sw_status_t sw_departure_blame_the_lost(const sw_group_t *group);
sw_status_t sw_departure_blame_the_leaver(const sw_group_t *group);

/* ---- All members at once: liveness.c ---- */

/* SW_OK while these ranks, or 0 to count - 1, are present, after looking for them. Names the dead
 * first. SW_OK if the group is closed, and so knows nothing. */
sw_status_t sw_liveness_probe_members(sw_group_t *group, const int *ranks, int count);
/* For a request that depends on every member: an error if one has died, and otherwise all of them
 * are watched until no such request is left. */
sw_status_t sw_liveness_watch_group(sw_group_t *group);
/* For sw_group_check(). */
sw_status_t sw_liveness_check_group(sw_group_t *group);
void sw_liveness_patrol(int64_t now);
