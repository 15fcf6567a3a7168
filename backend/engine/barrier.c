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

void sw_barrier_start(sw_request_t *request)
{
    sw_group_t *group = request->group;
    sw_request_begin(request);
    sw_status_t status = sw_liveness_watch_group(group);
    if (status != SW_OK) {
        sw_request_fail(request, status);
        return;
    }
    request->number = ++group->barriers_entered;
    report_arrivals(group);
}

void sw_barrier_on_frame(sw_group_t *group, const sw_control_t *frame)
{
    if (frame->type == SW_FRAME_ARRIVE) {
        group->members[frame->index].subtree_arrived = frame->count;
        report_arrivals(group);
    } else if (group->state != SW_GROUP_JOINING) {
        release(group, frame->count);
    }
}
