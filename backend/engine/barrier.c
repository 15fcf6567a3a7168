#include "engine/barrier.h"

#include "engine/liveness.h"

static int children_end(const sw_group_t *group)
{
    return SW_MIN(sw_group_first_child(group) + 2, group->size);
}

static void release(sw_group_t *group, uint64_t count)
{
    group->barriers_passed = count;
    for (int child = sw_group_first_child(group); child < children_end(group); child++)
        sw_group_tell(group, child, (sw_control_t){.type = SW_FRAME_RELEASE, .count = count});
    SW_LIST_EACH (node, &group->barriers) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        if (request->number > count)
            break;
        sw_request_complete(request);
    }
}

static void report_arrivals(sw_group_t *group)
{
    uint64_t count = group->barriers_entered;
    for (int child = sw_group_first_child(group); child < children_end(group); child++)
        count = SW_MIN(count, group->members[child].subtree_arrived);
    if (count <= group->barriers_reported)
        return;
    group->barriers_reported = count;
    if (group->rank == 0)
        release(group, count);
    else
        sw_group_tell(group, sw_group_parent(group),
                      (sw_control_t){.type = SW_FRAME_ARRIVE, .count = count});
}

/* ---- Retracting ---- */

static void cancel(sw_request_t *request)
{
    sw_request_record_failure(request, SW_FAIL(SW_ERR_CANCELLED, "the barrier was withdrawn"));
    sw_request_complete(request);
}

static void consent(sw_group_t *group, int rank, uint64_t number)
{
    if (rank != group->rank) {
        sw_member_t *child = &group->members[rank];
        child->subtree_arrived = SW_MIN(child->subtree_arrived, number - 1);
        sw_group_tell(group, rank, (sw_control_t){.type = SW_FRAME_RETRACTED, .count = number});
        return;
    }
    group->barriers_entered = number - 1;
    group->barrier_left_at = sw_now();
    group->barrier_unclaimed = false;
    sw_request_t *latest = sw_list_empty(&group->barriers)
                               ? NULL
                               : SW_CONTAINER(group->barriers.prev, sw_request_t, in_group);
    if (latest && latest->number == number)
        cancel(latest);
}

static void answer_retraction(sw_group_t *group, int rank)
{
    uint64_t number = group->members[rank].retracting;
    if (number > group->barriers_passed && number <= group->barriers_reported) {
        sw_group_tell(group, sw_group_parent(group),
                      (sw_control_t){.type = SW_FRAME_RETRACT, .count = number});
        return;
    }
    group->members[rank].retracting = 0;
    if (number > group->barriers_passed) /* otherwise the release is the answer */
        consent(group, rank, number);
}

static void answer_children(sw_group_t *group)
{
    for (int child = sw_group_first_child(group); child < children_end(group); child++)
        answer_retraction(group, child);
}

void sw_barrier_retract(sw_request_t *request)
{
    sw_group_t *group = request->group;
    group->members[group->rank].retracting = request->number;
    answer_retraction(group, group->rank);
}

void sw_barrier_leave_unclaimed(sw_request_t *request)
{
    request->group->barrier_unclaimed = true;
    cancel(request);
}

/* ---- Entering ---- */

void sw_barrier_start(sw_request_t *request)
{
    sw_group_t *group = request->group;
    sw_request_begin(request);
    answer_children(group); /* they may have asked while we were joining */
    bool rejoining = group->barrier_unclaimed;
    bool passed = rejoining && group->barriers_passed >= group->barriers_entered;
    sw_status_t status = passed ? SW_OK : sw_liveness_watch_group(group);
    if (status != SW_OK) {
        sw_request_fail(request, status);
        return;
    }
    group->barrier_unclaimed = false;
    group->members[group->rank].retracting = 0;
    group->barrier_left_at = 0;
    request->number = group->barriers_entered += !rejoining;
    if (passed)
        sw_request_complete(request);
    else
        report_arrivals(group);
}

void sw_barrier_on_frame(sw_group_t *group, const sw_control_t *frame)
{
    bool joined = group->state != SW_GROUP_JOINING;
    if (frame->type == SW_FRAME_ARRIVE) {
        group->members[frame->index].subtree_arrived = frame->count;
    } else if (frame->type == SW_FRAME_RETRACT) {
        sw_member_t *child = &group->members[frame->index];
        if (!child->retracting || frame->count < child->retracting)
            child->retracting = frame->count;
    } else if (frame->type == SW_FRAME_RELEASE && joined) {
        release(group, frame->count);
    } else if (frame->type == SW_FRAME_RETRACTED && frame->count > group->barriers_passed) {
        group->barriers_reported = SW_MIN(group->barriers_reported, frame->count - 1);
    }
    if (joined && frame->type != SW_FRAME_ARRIVE) {
        answer_retraction(group, group->rank);
        answer_children(group);
    }
    report_arrivals(group);
}
