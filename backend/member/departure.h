/* Who has left or died, and which requests can therefore never complete.
 *
 * A member that leaves tells the members near it and those that it has exchanged messages with, so
 * they take an exit without that for a death. In a group too large for all to be near, each member
 * keeps a link to the next, and word of a departure spreads from neighbour to neighbour. */
#pragma once

#include "engine/group.h"

static inline bool sw_group_has_lost_a_member(const sw_group_t *group)
{
    return group->departures.first_lost.how != SW_MEMBER_PRESENT;
}

void sw_departure_init(sw_group_t *group);
/* Once the group is open: act on the departures that were seen while it was being joined. */
void sw_departure_start(sw_group_t *group);
/* SW_OK while the member is present. */
sw_status_t sw_departure_check_member(const sw_group_t *group, int rank);
/* An error if a near member has closed or aborted the group without entering that collective. */
sw_status_t sw_departure_check_leavers(const sw_group_t *group, uint64_t collective);
bool sw_departure_on_leave(const sw_inbound_t *inbound);
bool sw_departure_on_gossip(const sw_inbound_t *inbound);

bool sw_group_awaits_any_source(sw_group_t *group);
/* In a large group, keep a link open to the next member that is present, to notice its death. */
void sw_departure_watch_next(sw_group_t *group);
/* The errors for group->departures.first_lost and group->departures.first_leaver. */
sw_status_t sw_departure_blame_the_lost(const sw_group_t *group);
sw_status_t sw_departure_blame_the_leaver(const sw_group_t *group);
