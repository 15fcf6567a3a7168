#include "engine/liveness.h"

#include "engine/compound.h"
#include "engine/peer.h"
#include "engine/progress.h"

#include <inttypes.h>

/* Members that have no link to us are probed, so that watching a group holds no descriptors. */
#define PATROL_PERIOD (250 * SW_MS)
#define PROBE_PERIOD (400 * SW_MS)
/* A member may die just after passing a barrier or collective that is still finishing here. */
#define GRACE (200 * SW_MS)

sw_status_t sw_liveness_check_member(const sw_group_t *group, int rank)
{
    const sw_member_t *member = &group->members[rank];
    switch (member->presence) {
    case SW_MEMBER_PRESENT:
        return SW_OK;
    case SW_MEMBER_DIED:
        return SW_FAIL(SW_ERR_PEER_DIED, "rank %d %s", member->job_rank, member->peer->link.end);
    case SW_MEMBER_ABORTED:
        return SW_FAIL(SW_ERR_PEER_DIED, "rank %d aborted the group", member->job_rank);
    case SW_MEMBER_LEFT:
        break;
    }
    if (member->abandoned_by_it == 0)
        return SW_FAIL(SW_ERR_PEER_LEFT, "rank %d closed the group", member->job_rank);
    return SW_FAIL(SW_ERR_PEER_LEFT,
                   "rank %d closed the group with %" PRIu64 " send(s) to this rank undelivered",
                   member->job_rank, member->abandoned_by_it);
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
        bool safe = (message && !message->lost) || (request->cuda && request->cuda->queued);
        if (request->rank == rank && !safe)
            sw_request_fail(request, sw_liveness_check_member(group, rank));
    }
}

static void depart(sw_group_t *group, int rank, sw_presence_t how)
{
    group->members[rank].presence = how;
    group->departed++;
    if (how != SW_MEMBER_LEFT && group->lost++ == 0)
        group->first_lost_at = sw_now();
    fail_transfers_with(group, rank);
}

void sw_liveness_on_leave(sw_group_t *group, const sw_control_t *frame)
{
    sw_member_t *member = &group->members[frame->index];
    if (member->presence != SW_MEMBER_PRESENT)
        return;
    member->barriers_passed = frame->count;
    member->abandoned_by_it = frame->unsent;
    depart(group, frame->index,
           frame->flags & SW_FLAG_ABORTED ? SW_MEMBER_ABORTED : SW_MEMBER_LEFT);
}

void sw_liveness_review(sw_group_t *group)
{
    for (int rank = 0; rank < group->size; rank++) {
        const sw_member_t *member = &group->members[rank];
        if (member->presence == SW_MEMBER_PRESENT && member->peer && member->peer->gone)
            depart(group, rank, SW_MEMBER_DIED);
    }
}

void sw_liveness_review_all(void)
{
    SW_LIST_EACH (node, &sw_engine.groups)
        sw_liveness_review(SW_CONTAINER(node, sw_group_t, in_groups));
}

/* ---- Waits on a whole group ---- */

static bool has_presence(const sw_member_t *member, uint64_t presence)
{
    return member->presence == presence;
}

static bool left_before_barrier(const sw_member_t *member, uint64_t number)
{
    return member->presence == SW_MEMBER_LEFT && member->barriers_passed < number;
}

/* The dead come first: whoever aborted probably did so because of them. */
static sw_status_t blame_the_lost(const sw_group_t *group)
{
    sw_text_t dead = sw_group_list_ranks(group, has_presence, SW_MEMBER_DIED);
    if (dead.chars[0])
        return SW_FAIL(SW_ERR_PEER_DIED, "%s died, or exited without closing the group",
                       dead.chars);
    return SW_FAIL(SW_ERR_PEER_DIED, "%s aborted the group",
                   sw_group_list_ranks(group, has_presence, SW_MEMBER_ABORTED).chars);
}

/* Skips a member that any group has probed since `fresh_since`. */
static void probe_member(sw_group_t *group, int rank, int64_t now, int64_t fresh_since)
{
    const sw_member_t *member = &group->members[rank];
    if (rank != group->rank && member->presence == SW_MEMBER_PRESENT &&
        member->peer->probed_at < fresh_since)
        sw_peer_probe(member->peer, now);
}

static void probe_members(sw_group_t *group, int64_t now, int64_t fresh_since)
{
    for (int rank = 0; rank < group->size; rank++)
        probe_member(group, rank, now, fresh_since);
}

static int64_t fresh_probe_time(const sw_group_t *group, int64_t now)
{
    /* A member that has left may have done so because another died. */
    return group->departed ? now : now - PROBE_PERIOD;
}

sw_status_t sw_liveness_probe_members(sw_group_t *group, const int *ranks, int count)
{
    if (group->state != SW_GROUP_OPEN)
        return SW_OK;
    int64_t now = sw_now();
    for (int i = 0; i < count; i++)
        probe_member(group, ranks ? ranks[i] : i, now, fresh_probe_time(group, now));
    sw_progress_step();
    int worst = group->rank;
    for (int i = 0; i < count; i++) {
        int rank = ranks ? ranks[i] : i;
        if (group->members[rank].presence > group->members[worst].presence)
            worst = rank;
    }
    return sw_liveness_check_member(group, worst);
}

static sw_status_t check_after_grace(const sw_group_t *group, int64_t now)
{
    return group->lost && now - group->first_lost_at >= GRACE ? blame_the_lost(group) : SW_OK;
}

sw_status_t sw_liveness_check_group(sw_group_t *group)
{
    SW_TRY(sw_group_usable(group));
    int64_t now = sw_now();
    probe_members(group, now, now - PROBE_PERIOD);
    return check_after_grace(group, now);
}

sw_status_t sw_liveness_watch_group(sw_group_t *group)
{
    int64_t now = sw_now();
    group->watched_since = now;
    sw_engine_wake_by(SW_TIMER_PATROL, now + PATROL_PERIOD);
    return check_after_grace(group, now);
}

static sw_status_t check_barrier(const sw_group_t *group, const sw_request_t *barrier, int64_t now)
{
    if (group->lost || !group->departed)
        return check_after_grace(group, now);
    sw_text_t left = sw_group_list_ranks(group, left_before_barrier, barrier->number);
    return left.chars[0] ? SW_FAIL(SW_ERR_PEER_LEFT, "%s closed the group", left.chars) : SW_OK;
}

static sw_status_t check_any_source(const sw_group_t *group, int64_t now)
{
    /* The grace leaves time for a send to ourselves. */
    if (!group->lost && group->departed > 0 && group->departed == group->size - 1 &&
        now - group->watched_since >= GRACE)
        return SW_FAIL(SW_ERR_PEER_LEFT, "every other rank has closed the group");
    return check_after_grace(group, now);
}

static bool waits_on_all(sw_group_t *group)
{
    if (!group->watched_since)
        return false;
    SW_LIST_EACH (node, &group->transfers) {
        if (SW_CONTAINER(node, sw_request_t, in_group)->rank == SW_ANY_SOURCE)
            return true;
    }
    return !sw_list_empty(&group->barriers);
}

static void fail_hopeless_waits(sw_group_t *group, int64_t now)
{
    SW_LIST_EACH (node, &group->barriers) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        sw_status_t status = check_barrier(group, request, now);
        if (status != SW_OK)
            sw_request_fail(request, status);
    }
    if (check_any_source(group, now) == SW_OK)
        return;
    SW_LIST_EACH (node, &group->transfers) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        if (request->rank == SW_ANY_SOURCE)
            sw_request_fail(request, check_any_source(group, now));
    }
}

void sw_liveness_patrol(int64_t now)
{
    SW_LIST_EACH (node, &sw_engine.groups) {
        sw_group_t *group = SW_CONTAINER(node, sw_group_t, in_groups);
        if (waits_on_all(group))
            probe_members(group, now, fresh_probe_time(group, now));
        else
            group->watched_since = 0;
    }
    sw_progress_step();
    SW_LIST_EACH (node, &sw_engine.groups) {
        sw_group_t *group = SW_CONTAINER(node, sw_group_t, in_groups);
        if (group->watched_since) {
            fail_hopeless_waits(group, now);
            sw_engine_wake_by(SW_TIMER_PATROL, now + PATROL_PERIOD);
        }
        sw_compound_end_stranded(group);
    }
}
