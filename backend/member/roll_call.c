#include "member/roll_call.h"

#include "engine/describe.h"

static void call(sw_group_t *group, int rank, int64_t waited)
{
    group->members[rank].owed_leave = true;
    group->members[rank].roll_call.answered = false;
    sw_group_post_control(group, rank,
                          (sw_control_t){.type = SW_FRAME_ROLL_CALL,
                                         .count = group->by_id.key[0],
                                         .detail = (uint64_t)rank,
                                         .collectives = (uint64_t)waited});
}

void sw_roll_call_member(sw_group_t *group, int rank)
{
    call(group, rank, 0);
}

/* A barrier that we withdrew from during the asker's wait still counts as entered. Ranks that wait
 * for the same absent one time out together, and must not name each other as missing. */
static uint64_t barriers_entered_during(const sw_group_t *group, uint64_t waited)
{
    bool just_left =
        group->barrier.left_at && (uint64_t)(sw_now() - group->barrier.left_at) < waited;
    return group->barrier.entered + just_left;
}

/* One byte, which is enough to tell most collectives' names apart. */
static uint8_t hash_name(const char *name)
{
    uint8_t mark = 0;
    while (*name)
        mark = (uint8_t)(mark * 31 + *name++);
    return mark;
}

/* The reply's address is taken from the frame, since a group that is being joined has no member
 * table yet. If the group is closed here, the reply is a LEAVE. */
bool sw_roll_call_on_call(const sw_inbound_t *inbound)
{
    sw_group_t *group = inbound->group;
    const sw_control_t *frame = inbound->frame;

    sw_control_t answer = {.type = SW_FRAME_LEAVE,
                           .index = (uint16_t)frame->detail,
                           .subject = frame->count,
                           .count = UINT64_MAX,
                           .collectives = UINT64_MAX};
    if (group) {
        sw_roll_call_introduce(&group->members[frame->index]);
        answer.type = SW_FRAME_PRESENT;
        answer.count = barriers_entered_during(group, frame->collectives);
        answer.detail = group->collective.entered;
        answer.flags = hash_name(group->collective.name);
    }
    sw_peer_post_control(inbound->peer, answer);
    return true;
}

bool sw_roll_call_on_answer(const sw_inbound_t *inbound)
{
    sw_group_t *group = inbound->group;
    const sw_control_t *frame = inbound->frame;

    sw_member_t *member = &group->members[frame->index];
    member->roll_call.answered = member->owes_leave = true;
    member->roll_call.barriers = frame->count;
    member->roll_call.collectives = frame->detail;
    member->roll_call.collective_mark = frame->flags;
    return true;
}

static bool may_be_missing(const sw_request_t *request, int rank)
{
    const sw_member_t *member = &request->group->members[rank];
    return request->number > (request->kind == SW_BARRIER ? member->roll_call.barriers
                                                          : member->roll_call.collectives);
}

static bool is_in_another_collective(const sw_request_t *request, int rank)
{
    const sw_member_t *member = &request->group->members[rank];
    return request->kind == SW_COLLECTIVE && member->roll_call.collectives == request->number &&
           member->roll_call.collective_mark != hash_name(request->collective.name);
}

void sw_roll_call_start(const sw_request_t *request)
{
    sw_group_t *group = request->group;
    int64_t now = sw_now();
    /* Every inquiry that passes through asks for a roll call, and a new one would discard the
     * answers so far. */
    if (now - group->roll_call.started_at < SW_ROLL_CALL_TIME &&
        group->roll_call.number == request->number)
        return;
    group->roll_call.started_at = now;
    group->roll_call.number = request->number;
    for (int i = 0; i < group->near_count; i++) {
        sw_member_t *member = &group->members[group->near[i]];
        if (request->kind == SW_BARRIER &&
            member->presence == SW_MEMBER_PRESENT) /* it may have withdrawn since */
            member->roll_call.barriers = SW_MIN(member->roll_call.barriers, request->number - 1);
        if (may_be_missing(request, group->near[i]))
            call(group, group->near[i], request->waited_since ? now - request->waited_since : 0);
    }
}

bool sw_roll_call_is_silent(const sw_request_t *request, int rank)
{
    const sw_member_t *member = &request->group->members[rank];
    return may_be_missing(request, rank) && !member->roll_call.answered &&
           member->presence == SW_MEMBER_PRESENT;
}

bool sw_roll_call_is_answered(const sw_request_t *request)
{
    for (int i = 0; i < request->group->near_count; i++) {
        if (sw_roll_call_is_silent(request, request->group->near[i]))
            return false;
    }
    return true;
}

int sw_roll_call_suspect(const sw_request_t *request)
{
    const sw_group_t *group = request->group;
    for (int i = 0; i < group->near_count; i++) {
        if (may_be_missing(request, group->near[i]) ||
            is_in_another_collective(request, group->near[i]))
            return group->near[i];
    }
    SW_EACH_CHILD (child, group) {
        if (request->kind == SW_BARRIER &&
            group->members[child].barrier.subtree_arrived < request->number)
            return child;
    }
    return sw_group_parent(group);
}

sw_text_t sw_roll_call_text(const sw_request_t *request)
{
    const sw_group_t *group = request->group;
    sw_rank_list_t elsewhere = {0}, silent = {0};
    for (int i = 0; i < group->near_count; i++) {
        int rank = group->near[i];
        if (may_be_missing(request, rank))
            sw_rank_list_add(sw_roll_call_is_silent(request, rank) ? &silent : &elsewhere,
                             group->members[rank].job_rank);
    }
    sw_text_t text = {""};
    if (elsewhere.count)
        sw_text_append(&text, "Not in the %s: %s",
                       request->kind == SW_BARRIER ? "barrier" : "collective",
                       sw_rank_list_text(&elsewhere).chars);
    if (silent.count)
        sw_text_append(&text, "%sNot answering: %s", elsewhere.count ? ". " : "",
                       sw_rank_list_text(&silent).chars);
    return text;
}
