/* Members that leave or die: what fails with them, who hears of it, and in which words. */
#include "engine/liveness.h"

#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/loss.h"
#include "engine/peer.h"
#include "engine/roll_call.h"
#include "link/interface.h"

#include <inttypes.h>
#include <string.h>

/* `ranks` is "rank 2", or a list that starts with this member. */
static sw_status_t blame(const char *ranks, const sw_member_t *member, sw_presence_t how)
{
    const sw_link_t *link = member->peer ? &member->peer->link : NULL;
    sw_text_t text = {""};
    sw_text_append(&text, "%s ", ranks);
    if (how == SW_MEMBER_LEFT || how == SW_MEMBER_ABORTED)
        sw_text_append(&text, "%s the group", how == SW_MEMBER_LEFT ? "closed" : "aborted");
    else if (link && link->end && strcmp(link->end, SW_LINK_DIED) != 0)
        sw_text_append(&text, "%s", link->end);
    else
        sw_text_append(&text, how == SW_MEMBER_DIED ? SW_LINK_DIED
                                                    : "died, or closed the group and exited");
    if (member->abandoned_by_it)
        sw_text_append(&text, " with %" PRIu64 " send(s) to this rank undelivered",
                       member->abandoned_by_it);
    if (link && sw_link_is_tcp(link) && how != SW_MEMBER_LEFT) {
        char buffer[128];
        sw_text_append(&text, " (on %s, %s", member->peer->host_name,
                       sw_inet_text(&link->tcp.inet).chars);
        if (link->end && link->tcp.error)
            sw_text_append(&text, ": %s", strerror_r(link->tcp.error, buffer, sizeof buffer));
        sw_text_append(&text, ")");
    }
    return SW_FAIL(how == SW_MEMBER_LEFT ? SW_ERR_PEER_LEFT : SW_ERR_PEER_DIED, "%s", text.chars);
}

static sw_status_t blame_one(const sw_member_t *member, sw_presence_t how)
{
    return blame(sw_rank_list_text(&(sw_rank_list_t){1, {member->job_rank}}).chars, member, how);
}

sw_status_t sw_liveness_check_member(const sw_group_t *group, int rank)
{
    const sw_member_t *member = &group->members[rank];
    if (member->presence == SW_MEMBER_PRESENT)
        return SW_OK;
    sw_status_t status = blame_one(member, member->presence);
    sw_loss_add_context(member);
    return status;
}

sw_status_t sw_liveness_check_leavers(const sw_group_t *group, uint64_t collective)
{
    for (int i = 0; group->departed && i < group->near_count; i++) {
        const sw_member_t *member = &group->members[group->near[i]];
        if (member->presence == SW_MEMBER_LEFT && member->collectives_entered < collective)
            return sw_liveness_check_member(group, group->near[i]);
    }
    return SW_OK;
}

/* ---- Large groups ---- */

static bool is_large(const sw_group_t *group)
{
    return group->size > 2 * SW_NEAR_DISTANCE + 1;
}

bool sw_group_awaits_any_source(sw_group_t *group)
{
    if (!group->receives_from_any)
        return false;
    SW_LIST_EACH (node, &group->transfers) {
        if (SW_CONTAINER(node, sw_request_t, in_group)->rank == SW_ANY_SOURCE)
            return true;
    }
    return false;
}

/* Past the near members a leaver has doomed every barrier already, so only a receive from any
 * source is worth more links. Otherwise the last rank to close would call all the others. */
void sw_departure_watch_next(sw_group_t *group)
{
    if (!is_large(group) || group->state != SW_GROUP_OPEN)
        return;
    while (group->watched != group->rank &&
           group->members[group->watched].presence != SW_MEMBER_PRESENT)
        group->watched = (group->watched + 1) % group->size;
    const sw_member_t *member = &group->members[group->watched];
    if (member->in_touch && group->watched != group->rank)
        sw_peer_dial(member->peer);
    else if (!member->in_touch && sw_group_awaits_any_source(group))
        sw_roll_call_member(group, group->watched);
}

static void spread(sw_group_t *group, const sw_departure_t *departure)
{
    if (!is_large(group) || group->state == SW_GROUP_JOINING || departure->how == SW_MEMBER_PRESENT)
        return;
    for (int i = 0; i < group->near_count; i++) {
        if (group->members[group->near[i]].presence == SW_MEMBER_PRESENT)
            sw_group_tell(group, group->near[i],
                          (sw_control_t){.type = SW_FRAME_HEARSAY,
                                         .flags = (uint8_t)departure->how,
                                         .count = departure->barriers_passed,
                                         .detail = (uint64_t)departure->rank});
    }
}

/* Keeps what dooms waits on the whole group, and passes on only what changes that. It leaves the
 * member's presence alone: its last messages may still be in its link. */
static void note_departure(sw_group_t *group, sw_departure_t departure)
{
    if (departure.how == SW_MEMBER_LEFT &&
        departure.barriers_passed < group->first_leaver.barriers_passed) {
        group->first_leaver = departure;
        spread(group, &departure);
    } else if (departure.how >= SW_MEMBER_ABORTED && departure.how > group->first_lost.how) {
        if (group->first_lost.how == SW_MEMBER_PRESENT)
            group->first_lost_at = sw_now();
        group->first_lost = departure;
        spread(group, &departure);
    }
}

bool sw_liveness_on_hearsay(sw_group_t *group, const sw_control_t *frame)
{
    if (frame->detail >= (uint64_t)group->size || frame->flags > SW_MEMBER_DIED)
        return false;
    note_departure(group,
                   (sw_departure_t){(int)frame->detail, (sw_presence_t)frame->flags, frame->count});
    return true;
}

/* ---- One member goes ---- */

/* Messages that are all here stay receivable, and so do sends whose last copy is queued. */
static void fail_transfers_with(sw_group_t *group, int rank)
{
    SW_LIST_EACH (node, &group->messages) {
        sw_message_t *message = SW_CONTAINER(node, sw_message_t, in_group);
        if (message->heading.source == rank && message->arrived < message->heading.layout.size)
            sw_message_mark_lost(message);
    }
    SW_LIST_EACH (node, &group->transfers) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        const sw_message_t *message = request->kind == SW_RECEIVE ? request->receive.message : NULL;
        bool safe = (message && !message->lost) || sw_request_is_queued(request);
        if (request->rank == rank && !safe)
            sw_request_fail(request, sw_liveness_check_member(group, rank));
    }
}

static void depart(sw_group_t *group, sw_departure_t departure)
{
    sw_member_t *member = &group->members[departure.rank];
    member->presence = departure.how;
    if (departure.how >= SW_MEMBER_ABORTED && member->peer) {
        blame_one(member, departure.how);
        sw_loss_note(member, departure.how == SW_MEMBER_DIED, sw_error_save().chars);
    }
    member->departed_at = sw_now();
    group->departed++;
    note_departure(group, departure);
    fail_transfers_with(group, departure.rank);
    if (departure.rank == group->watched)
        sw_departure_watch_next(group);
    if (!sw_list_empty(&sw_engine.nccl_lanes))
        sw_cuda_poll_soon();
    sw_engine.news = true;
}

void sw_liveness_on_leave(sw_group_t *group, const sw_control_t *frame)
{
    sw_member_t *member = &group->members[frame->index];
    if (member->presence != SW_MEMBER_PRESENT || frame->index == group->rank)
        return;
    member->abandoned_by_it = frame->detail;
    member->collectives_entered = frame->collectives;
    sw_presence_t how = frame->flags & SW_FLAG_ABORTED ? SW_MEMBER_ABORTED : SW_MEMBER_LEFT;
    depart(group, (sw_departure_t){frame->index, how, frame->count});
}

static sw_departure_t explain_exit(const sw_group_t *group, int rank)
{
    if (group->members[rank].will_tell)
        return (sw_departure_t){rank, SW_MEMBER_DIED, 0};
    const sw_departure_t *heard[] = {&group->first_leaver, &group->first_lost};
    for (int i = 0; i < 2; i++) {
        if (heard[i]->how != SW_MEMBER_PRESENT && heard[i]->rank == rank)
            return *heard[i];
    }
    return (sw_departure_t){rank, SW_MEMBER_MISSING, 0};
}

static void review(sw_group_t *group)
{
    for (int rank = 0; rank < group->size; rank++) {
        const sw_member_t *member = &group->members[rank];
        if (member->presence == SW_MEMBER_PRESENT && member->peer && member->peer->gone)
            depart(group, explain_exit(group, rank));
    }
}

void sw_liveness_review_all(void)
{
    SW_LIST_EACH (node, &sw_engine.groups)
        review(SW_CONTAINER(node, sw_group_t, in_groups));
}

void sw_liveness_start(sw_group_t *group)
{
    spread(group, &group->first_leaver);
    spread(group, &group->first_lost);
    sw_departure_watch_next(group);
    review(group);
}

/* The dead come first: whoever aborted probably did so because of them. */
sw_status_t sw_departure_blame_the_lost(const sw_group_t *group)
{
    const sw_member_t *first = &group->members[group->first_lost.rank];
    sw_rank_list_t lost = {1, {first->job_rank}};
    for (int rank = 0; rank < group->size; rank++) {
        if (group->members[rank].presence == group->first_lost.how &&
            rank != group->first_lost.rank)
            sw_rank_list_add(&lost, group->members[rank].job_rank);
    }
    sw_status_t status = blame(sw_rank_list_text(&lost).chars, first, group->first_lost.how);
    sw_loss_add_context(first);
    return status;
}

sw_status_t sw_departure_blame_the_leaver(const sw_group_t *group)
{
    const sw_member_t *leaver = &group->members[group->first_leaver.rank];
    sw_status_t status = blame_one(leaver, SW_MEMBER_LEFT);
    sw_loss_add_context(leaver);
    return status;
}
