#include "engine/barrier.h"

#include "engine/liveness.h"
#include "engine/progress.h"

#define ROLL_CALL_TIME (300 * SW_MS)

static int first_child(const sw_group_t *group)
{
    return 2 * group->rank + 1;
}

static int children_end(const sw_group_t *group)
{
    return SW_MIN(first_child(group) + 2, group->size);
}

static void release(sw_group_t *group, uint64_t count)
{
    group->barriers_passed = count;
    for (int child = first_child(group); child < children_end(group); child++)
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
    for (int child = first_child(group); child < children_end(group); child++)
        count = SW_MIN(count, group->members[child].subtree_arrived);
    if (count <= group->barriers_reported)
        return;
    group->barriers_reported = count;
    if (group->rank == 0)
        release(group, count);
    else
        sw_group_tell(group, (group->rank - 1) / 2,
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
    sw_member_t *member = &group->members[frame->index];
    if (frame->type == SW_FRAME_ARRIVE) {
        member->subtree_arrived = frame->count;
        report_arrivals(group);
    } else if (group->state == SW_GROUP_JOINING) {
        return;
    } else if (frame->type == SW_FRAME_RELEASE) {
        release(group, frame->count);
    } else if (frame->type == SW_FRAME_ROLL_CALL) {
        sw_group_tell(group, frame->index,
                      (sw_control_t){.type = SW_FRAME_PRESENT, .count = group->barriers_entered});
    } else {
        member->answered = true;
        member->barriers_entered = frame->count;
        sw_engine.news = true;
    }
}

/* ---- Naming who is missing ---- */

static bool is_silent(const sw_member_t *member, uint64_t number)
{
    return !member->answered && member->barriers_entered < number;
}

static bool is_elsewhere(const sw_member_t *member, uint64_t number)
{
    return member->answered && member->barriers_entered < number;
}

static bool roll_call_is_over(void *argument)
{
    const sw_request_t *request = argument;
    const sw_group_t *group = request->group;
    for (int rank = 0; group && rank < group->size; rank++) {
        const sw_member_t *member = &group->members[rank];
        if (member->presence == SW_MEMBER_PRESENT && is_silent(member, request->number))
            return false;
    }
    return true;
}

void sw_barrier_explain(sw_request_t *request, sw_text_t *text)
{
    sw_group_t *group = request->group;
    group->members[group->rank].barriers_entered = group->barriers_entered;
    for (int rank = 0; rank < group->size; rank++) {
        group->members[rank].answered = false;
        if (is_silent(&group->members[rank], request->number))
            sw_group_tell(group, rank, (sw_control_t){.type = SW_FRAME_ROLL_CALL});
    }
    sw_progress_until(roll_call_is_over, request, sw_now() + ROLL_CALL_TIME);
    if (!request->group)
        return;
    sw_text_t elsewhere = sw_group_list_ranks(group, is_elsewhere, request->number);
    sw_text_t silent = sw_group_list_ranks(group, is_silent, request->number);
    if (elsewhere.chars[0])
        sw_text_append(text, ". Not in the barrier: %s", elsewhere.chars);
    if (silent.chars[0])
        sw_text_append(text, ". Not answering: %s", silent.chars);
}
