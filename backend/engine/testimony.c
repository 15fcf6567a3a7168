#include "engine/testimony.h"

#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/liveness.h"
#include "engine/peer.h"
#include "engine/roll_call.h"
#include "engine/send.h"
#include "engine/wait.h"

#include <inttypes.h>
#include <string.h>

#define STORE(field, text) memccpy(field, text, 0, sizeof(field) - 1)

/* Of a million unreceived messages, the oldest are the telling ones. */
enum { MESSAGES_COMPARED = 1024 };

/* ---- Near misses ---- */

/* In order of how well it explains the wait. */
typedef enum difference { UNRELATED, SOURCE, TAG, PIPELINE, CALL, GROUP, MEMORY } difference_t;

static difference_t compare(const sw_request_t *receive, const sw_heading_t *heading)
{
    const sw_group_t *group = receive->group;
    bool same_source = receive->rank == SW_ANY_SOURCE
                           ? heading->group == group
                           : heading->peer == group->members[receive->rank].peer;
    bool same_tag = heading->tag == receive->tag, same_call = heading->channel == receive->channel;
    if (heading->channel == SW_CHANNEL_PART)
        return UNRELATED;
    if (heading->group != group)
        return same_source && same_tag && same_call ? GROUP : UNRELATED;
    if (!same_source)
        return same_tag && same_call ? SOURCE : UNRELATED;
    if (same_call && sw_is_stage_channel(heading->channel) &&
        sw_tag_pipeline(heading->tag) != sw_tag_pipeline(receive->tag))
        return PIPELINE;
    return !same_call ? CALL : same_tag ? MEMORY : TAG;
}

static void append_held(sw_text_t *text, const sw_heading_t *heading)
{
    sw_text_append(text, "holds an unreceived message %s", sw_heading_summary(heading).chars);
}

static void remark_on_near_miss(const sw_request_t *receive, sw_text_t *remark)
{
    static const char *const questions[] = {
        [SOURCE] = "Is the source right?",
        [TAG] = "Do the tags differ?",
        [PIPELINE] = "Do the ranks make their pipelines in the same order?",
        [CALL] =
            "Do the calls differ? Tensors, values and each stage verb match only their own kind.",
        [GROUP] = "Do the groups differ?",
        [MEMORY] = "Do the device types differ?",
    };
    const sw_heading_t *nearest = NULL;
    difference_t best = UNRELATED;
    SW_LIST_EACH (group_node, &sw_engine.groups) {
        const sw_group_t *group = SW_CONTAINER(group_node, sw_group_t, in_groups);
        int compared = 0;
        SW_LIST_EACH (node, &group->messages) {
            const sw_message_t *message = SW_CONTAINER(node, sw_message_t, in_group);
            difference_t found = message->request ? UNRELATED : compare(receive, &message->heading);
            if (found > best) {
                best = found;
                nearest = &message->heading;
            }
            if (++compared == MESSAGES_COMPARED)
                break;
        }
    }
    if (!nearest)
        return;
    append_held(remark, nearest);
    sw_text_append(remark, ". %s", questions[best]);
}

/* ---- A process that waits ---- */

static void remark_on_send(const sw_request_t *send, sw_text_t *remark)
{
    const sw_member_t *member = &send->group->members[send->rank];
    if (send->lane)
        sw_text_append(remark, "sends over NCCL, where a send needs its receive.");
    else if (sw_send_lacks_budget(send))
        sw_text_append(remark,
                       "has filled its send budget: rank %d has posted no receive for this "
                       "message, and has no room to hold it (%s).",
                       member->job_rank,
                       send->cuda ? "STAGEWIRE_CUDA_STAGING" : "STAGEWIRE_SEND_BUDGET");
}

static int find_blocker(const sw_request_t *wait, sw_testimony_t *testimony, sw_text_t *remark)
{
    const sw_group_t *group = wait->group;
    if (wait->kind == SW_BARRIER || wait->kind == SW_COLLECTIVE) {
        int suspect = sw_roll_call_suspect(wait);
        testimony->ending = suspect == group->rank ? SW_ENDING_COLLECTIVE : SW_ENDING_NONE;
        return suspect;
    }
    if (sw_request_is_moving(wait))
        testimony->moving = sw_request_is_relied_on(wait) || sw_cuda_awaits_sender(wait)
                                ? SW_MOTION_AWAITS_GPU
                                : SW_MOTION_UNDER_WAY;
    if (wait->claim.blocker)
        sw_text_append(remark, "must first finish an earlier transfer on the same memory (%s).",
                       sw_request_summary(wait->claim.blocker).chars);
    else if (wait->opening_lane)
        sw_text_append(remark, "is making its first NCCL transfer there, which blocks until the "
                               "other rank has posted its side.");
    else if (sw_request_is_up_to_gpu(wait))
        testimony->ending = SW_ENDING_GPU;
    else if (wait->kind == SW_SEND)
        remark_on_send(wait, remark);
    else if (wait->kind == SW_RECEIVE && !testimony->moving)
        remark_on_near_miss(wait, remark);
    if (wait->kind == SW_COMPOUND) /* its placer is running */
        testimony->ending = SW_ENDING_BUSY;
    else if (wait->rank == SW_ANY_SOURCE && group->size != 2)
        testimony->ending = SW_ENDING_ANY_SOURCE;
    return wait->rank == SW_ANY_SOURCE ? group->size - 1 - group->rank : wait->rank;
}

static void testify_waiting(const sw_request_t *wait, sw_testimony_t *testimony)
{
    const sw_group_t *group = wait->group;
    sw_text_t state = sw_request_summary(wait), remark = {""};
    int blocker = find_blocker(wait, testimony, &remark);
    const sw_member_t *member = &group->members[blocker];
    testimony->job_rank = group->members[group->rank].job_rank;
    if (sw_request_waits_on_gpu(wait))
        sw_text_append(&state, ", on its GPU");
    if (wait->kind == SW_BARRIER || wait->kind == SW_COLLECTIVE) {
        sw_text_t missing = sw_roll_call_text(wait);
        if (missing.chars[0])
            sw_text_append(&state, ". %s", missing.chars);
    }
    if (testimony->ending == SW_ENDING_NONE) {
        testimony->next = sw_peer_id(member->peer);
        testimony->next_job_rank = member->job_rank;
        if (sw_liveness_check_member(group, blocker) != SW_OK) {
            testimony->ending = SW_ENDING_GONE;
            sw_text_append(&remark, "%sknows that %s.", remark.chars[0] ? " It " : "",
                           sw_last_error());
        } else if (!sw_peer_is_remote(member->peer) &&
                   sw_shm_peer_is_stopped(&member->peer->link)) {
            testimony->ending = SW_ENDING_STOPPED;
        }
    }
    STORE(testimony->state, state.chars);
    STORE(testimony->remark, remark.chars);
}

/* ---- A process that does not ---- */

static void remark_on_busy(sw_text_t *remark)
{
    if (sw_engine.setback != SW_OK) {
        sw_text_append(remark, "has posted nothing since this failure: %s", sw_engine.setback_text);
        return;
    }
    SW_LIST_EACH (node, &sw_engine.groups) {
        const sw_group_t *group = SW_CONTAINER(node, sw_group_t, in_groups);
        if (group->collective_on_gpu) {
            sw_text_append(
                remark,
                "may be waiting for its GPU, where it has queued collective %" PRIu64 " (%s)%s.",
                group->collectives_entered, group->collective_name, sw_group_suffix(group).chars);
            return;
        }
    }
}

sw_testimony_t sw_testimony_give(const sw_request_t *wait, int64_t now)
{
    sw_testimony_t testimony = {.process = sw_engine.endpoint.address.id};
    if (wait) {
        testimony.duration = wait->waited_since ? now - wait->waited_since : 0;
        testify_waiting(sw_wait_first_part(wait), &testimony);
        return testimony;
    }
    testimony.ending = SW_ENDING_BUSY;
    testimony.duration = now - SW_MAX(sw_engine.posted_at, sw_engine.waited_at);
    sw_text_t state = {""}, remark = {""};
    sw_text_append(&state, "busy outside Stagewire for %.1f s", sw_seconds(testimony.duration));
    remark_on_busy(&remark);
    STORE(testimony.state, state.chars);
    STORE(testimony.remark, remark.chars);
    return testimony;
}

sw_testimony_t sw_testimony_of_transfer(sw_motion_t motion)
{
    sw_testimony_t testimony = {.process = sw_engine.endpoint.address.id,
                                .ending = motion == SW_MOTION_AWAITS_GPU ? SW_ENDING_GPU
                                                                         : SW_ENDING_SLOW_TRANSFER,
                                .state = "answers, and has posted its side"};
    if (!sw_list_empty(&sw_engine.cuda_requests))
        STORE(testimony.remark, "has transfers that wait for work on its GPU.");
    return testimony;
}
