/* Asks members how many barriers and collectives they have entered, to name who is missing from
 * one. Only the near members are asked, so that a whole job can do this at once. */
#pragma once

#include "engine/group.h"

#define SW_ROLL_CALL_TIME SW_SCALED(300 * SW_MS)

/* Ask one member. From then on each of the two sends the other a LEAVE when it closes. */
void sw_roll_call_member(sw_group_t *group, int rank);
bool sw_roll_call_on_call(const sw_inbound_t *inbound);
bool sw_roll_call_on_answer(const sw_inbound_t *inbound);

/* Record that this member and we will send each other a LEAVE, without asking it. */
static inline void sw_roll_call_introduce(sw_member_t *member)
{
    member->owed_leave = member->owes_leave = true;
}

/* The rest take a barrier or a collective that is in flight. */

void sw_roll_call_start(const sw_request_t *request);
bool sw_roll_call_is_answered(const sw_request_t *request);
bool sw_roll_call_is_silent(const sw_request_t *request, int rank);
/* The member that a hang report should follow next; this rank if there is none. */
int sw_roll_call_suspect(const sw_request_t *request);
/* Such as "Not in the barrier: rank 4. Not answering: rank 1"; empty if nobody is known to be. */
sw_text_t sw_roll_call_text(const sw_request_t *request);
