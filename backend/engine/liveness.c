/* Watches the members on behalf of waits that depend on a whole group. */
#include "engine/liveness.h"

#include "engine/compound.h"
#include "engine/peer.h"
#include "engine/progress.h"

/* Local members that have no link to us are probed, which holds no descriptor. */
#define PATROL_PERIOD (250 * SW_MS)
#define PROBE_PERIOD (400 * SW_MS)
/* A member may die just after passing a barrier or collective that is still finishing here. */
#define GRACE (200 * SW_MS)

/* Skips a member that any group has probed since `fresh_since`. */
static void probe_member(sw_group_t *group, int rank, int64_t now, int64_t fresh_since)
{
    const sw_member_t *member = &group->members[rank];
    if (rank != group->rank && member->presence == SW_MEMBER_PRESENT &&
        member->peer->probed_at < fresh_since)
        sw_peer_probe(member->peer, now);
}

static void probe_near_members(sw_group_t *group, int64_t now, int64_t fresh_since)
{
    for (int i = 0; i < group->near_count; i++)
        probe_member(group, group->near[i], now, fresh_since);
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
    for (int i = 0; i < count && count <= SW_MAX_NEAR; i++)
        probe_member(group, ranks ? ranks[i] : i, now, fresh_probe_time(group, now));
    sw_progress_step();
    int worst = group->rank;
    for (int i = 0; i < count; i++) {
        int rank = ranks ? ranks[i] : i;
        if (sw_group_has_lost_a_member(group) && rank == group->first_lost.rank)
            return sw_departure_blame_the_lost(group);
        if (group->members[rank].presence > group->members[worst].presence)
            worst = rank;
    }
    return sw_liveness_check_member(group, worst);
}

static sw_status_t check_after_grace(const sw_group_t *group, int64_t now)
{
    return sw_group_has_lost_a_member(group) && now - group->first_lost_at >= GRACE
               ? sw_departure_blame_the_lost(group)
               : SW_OK;
}

sw_status_t sw_liveness_check_group(sw_group_t *group)
{
    SW_TRY(sw_group_usable(group));
    int64_t now = sw_now();
    probe_near_members(group, now, now - PROBE_PERIOD);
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
    if (sw_group_has_lost_a_member(group) || group->first_leaver.barriers_passed >= barrier->number)
        return check_after_grace(group, now);
    return sw_departure_blame_the_leaver(group);
}

static sw_status_t check_any_source(const sw_group_t *group, int64_t now)
{
    /* The grace leaves time for a send to ourselves. */
    if (!sw_group_has_lost_a_member(group) && group->departed > 0 &&
        group->departed == group->size - 1 && now - group->watched_since >= GRACE)
        return SW_FAIL(SW_ERR_PEER_LEFT, "every other rank has closed the group");
    return check_after_grace(group, now);
}

static bool waits_on_all(sw_group_t *group)
{
    return group->watched_since &&
           (!sw_list_empty(&group->barriers) || sw_group_awaits_any_source(group));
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
        if (waits_on_all(group)) {
            probe_near_members(group, now, fresh_probe_time(group, now));
            sw_departure_watch_next(group);
        } else {
            group->watched_since = 0;
        }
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
