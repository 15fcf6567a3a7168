#include "engine/group.h"

#include "engine/accord.h"
#include "engine/describe.h"
#include "engine/loss.h"
#include "engine/match.h"
#include "engine/nccl_lane.h"
#include "engine/peer.h"
#include "engine/progress.h"
#include "engine/resend.h"

#include <inttypes.h>
#include <stdlib.h>

/* The least that a close waits for its last frames to leave. */
#define FAREWELL_TIME SW_SECOND

sw_group_t *sw_group_find(uint64_t id)
{
    sw_entry_t *entry = sw_table_find(&sw_engine.groups_by_id, id, 0);
    return entry ? SW_CONTAINER(entry, sw_group_t, by_id) : NULL;
}

sw_status_t sw_group_usable(sw_group_t *group)
{
    if (group->failure != SW_OK) {
        sw_loss_blame(group->lost_rank);
        return SW_FAIL(group->failure, "the group has failed: %s", group->failure_text.chars);
    }
    if (group->state != SW_GROUP_OPEN)
        return SW_FAIL(SW_ERR_CLOSED, "%s has closed the group", sw_group_self_text(group).chars);
    return SW_OK;
}

void sw_group_track(sw_group_t *group, sw_request_t *request)
{
    sw_list_t *list = request->kind == SW_BARRIER      ? &group->barriers
                      : request->kind == SW_COLLECTIVE ? &group->collectives
                      : request->kind == SW_COMPOUND   ? &group->compounds
                                                       : &group->transfers;
    sw_list_append(list, &request->in_group);
}

static bool is_idle(const sw_group_t *group)
{
    return sw_list_empty(&group->transfers) && sw_list_empty(&group->compounds) &&
           sw_list_empty(&group->collectives);
}

static void free_if_unused(sw_group_t *group)
{
    if (group->destroyed && is_idle(group))
        free(group);
}

void sw_group_untrack(sw_group_t *group, sw_request_t *request)
{
    sw_list_remove(&request->in_group);
    free_if_unused(group);
}

void sw_group_note_failed_send(const sw_request_t *request)
{
    sw_group_t *group = request->group;
    group->members[request->rank].abandoned_by_us++;
    if (!group->first_failed_send.chars[0])
        group->first_failed_send = sw_error_save();
}

static sw_control_t addressed(const sw_group_t *group, int rank, sw_control_t frame)
{
    frame.subject = group->members[rank].group_id;
    frame.index = group->rank;
    return frame;
}

void sw_group_tell(sw_group_t *group, int rank, sw_control_t frame)
{
    sw_peer_tell(group->members[rank].peer, addressed(group, rank, frame));
}

void sw_group_tell_more(sw_group_t *group, int rank, sw_control_t frame, const void *body,
                        size_t size)
{
    sw_peer_tell_more(group->members[rank].peer, addressed(group, rank, frame), body, size);
}

sw_text_t sw_group_self_text(const sw_group_t *group)
{
    sw_text_t text = {""};
    sw_text_append(&text, "rank %d", group->members[group->rank].job_rank);
    if (group->name[0])
        sw_text_append(&text, " (in group \"%s\")", group->name);
    return text;
}

/* ---- Leaving ---- */

/* What is queued on a GPU is left to finish: its caller may already count on it. */
static void fail_requests(sw_list_t *requests, bool sends_too, sw_status_t status,
                          const char *cause)
{
    SW_LIST_EACH (node, requests) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        if ((sends_too || request->kind != SW_SEND) && !sw_request_is_queued(request))
            sw_request_fail(request, SW_FAIL(status, "%s", cause));
    }
}

/* Appends what was never received to `report`. */
static void stop_receiving(sw_group_t *group, sw_status_t status, const char *cause,
                           sw_text_t *report)
{
    group->state = SW_GROUP_CLOSING;
    fail_requests(&group->barriers, false, status, cause);
    fail_requests(&group->collectives, false, status, cause);
    fail_requests(&group->transfers, false, status, cause);
    size_t count = 0;
    sw_text_t first = {""};
    SW_LIST_EACH (node, &group->messages) {
        sw_message_t *message = SW_CONTAINER(node, sw_message_t, in_group);
        if (count++ == 0)
            first = sw_heading_text(&message->heading);
        sw_message_free(message, SW_FRAME_REFUSED);
    }
    if (count)
        sw_text_append(report, " It never received %zu message(s); the first is %s.", count,
                       first.chars);
}

/* A member that is in touch and hears nothing takes our exit for a death. */
static void stop_sending(sw_group_t *group, sw_status_t status, const char *cause, uint8_t flags)
{
    fail_requests(&group->transfers, true, status, cause);
    for (int rank = 0; rank < group->size; rank++) {
        sw_member_t *member = &group->members[rank];
        if (member->peer && member->in_touch && rank != group->rank &&
            member->presence == SW_MEMBER_PRESENT)
            sw_group_tell(group, rank,
                          (sw_control_t){.type = SW_FRAME_LEAVE,
                                         .flags = flags,
                                         .count = group->barriers_passed,
                                         .detail = member->abandoned_by_us,
                                         .collectives = group->collectives_entered});
        member->frames_at_close = member->peer ? member->peer->frames_posted : 0;
    }
    group->state = SW_GROUP_CLOSED;
    sw_table_remove(&sw_engine.groups_by_id, &group->by_id);
    sw_list_remove(&group->in_groups);
    sw_match_close(group);
    sw_accord_close(group);
    sw_resend_close(group);
    sw_nccl_close_group(group);
    sw_engine.news = true;
}

static void abort_group(sw_group_t *group, sw_status_t status, const char *cause)
{
    if (group->state == SW_GROUP_CLOSED)
        return;
    stop_receiving(group, status, cause, &(sw_text_t){""});
    stop_sending(group, status, cause, SW_FLAG_ABORTED);
}

void sw_group_halt(sw_group_t *group, sw_status_t status)
{
    if (group->failure != SW_OK)
        return;
    group->failure = status;
    group->lost_rank = sw_last_lost_rank();
    group->failure_text = sw_error_save();
    if (group->state == SW_GROUP_CLOSED)
        return;
    group->state = SW_GROUP_CLOSING;
    sw_engine.halted = true;
}

void sw_group_abort_halted(void)
{
    while (sw_engine.halted) {
        sw_engine.halted = false;
        SW_LIST_EACH (node, &sw_engine.groups) {
            sw_group_t *group = SW_CONTAINER(node, sw_group_t, in_groups);
            if (group->failure != SW_OK)
                abort_group(group, group->failure, group->failure_text.chars);
        }
    }
}

static bool is_flushed(void *argument)
{
    const sw_group_t *group = argument;
    return sw_list_empty(&group->transfers) || group->state == SW_GROUP_CLOSED;
}

/* Bytes that only our kernel holds outlive this process, but not its container or its host. */
static bool has_said_farewell(void *argument)
{
    const sw_group_t *group = argument;
    for (int rank = 0; rank < group->size; rank++) {
        sw_peer_t *peer = group->members[rank].peer;
        if (peer && sw_list_linked(&peer->in_linked) &&
            (!sw_peer_has_written(peer, peer->frames_posted) ||
             (sw_engine.users == 1 && sw_peer_is_remote(peer) &&
              !sw_peer_has_received(peer, group->members[rank].frames_at_close))))
            return false;
    }
    return true;
}

static sw_status_t check_interrupt(void *unused)
{
    (void)unused;
    return sw_check_interrupt();
}

/* Nothing wakes us for an acknowledgement, so we look every millisecond. */
static sw_status_t say_farewell(sw_group_t *group, int64_t deadline)
{
    for (int64_t now = sw_now(), asked_at = now; now < deadline; now = sw_now()) {
        sw_status_t status = sw_progress_until(has_said_farewell, group, now + SW_MS);
        if (status != SW_ERR_TIMEOUT)
            return status;
        if (now - asked_at >= FAREWELL_TIME / 10) {
            asked_at = now;
            SW_TRY(sw_engine_unlocked(check_interrupt, NULL));
        }
    }
    return SW_OK;
}

static sw_status_t close_group(sw_group_t *group, int64_t deadline)
{
    sw_progress_step(); /* so that the report sees messages that were left in the rings */
    SW_TRY(sw_group_usable(group));
    sw_text_t report = {""};
    stop_receiving(group, SW_ERR_CLOSED, "the group was closed", &report);
    sw_status_t status = sw_progress_until(is_flushed, group, deadline);
    if (status == SW_ERR_TIMEOUT && !sw_list_empty(&group->transfers))
        sw_text_append(&report, " Transfers were unfinished after STAGEWIRE_FLUSH_TIMEOUT.");
    sw_group_abort_halted();
    if (group->state != SW_GROUP_CLOSED)
        stop_sending(group, SW_ERR_CLOSED, "the group was closed before that rank took it", 0);
    if (status == SW_ERR_INTERRUPTED)
        return SW_FAIL(status, "closing the group was interrupted");
    if (group->failure != SW_OK)
        return sw_group_usable(group);

    uint64_t failed = 0;
    for (int rank = 0; rank < group->size; rank++)
        failed += group->members[rank].abandoned_by_us;
    if (failed)
        sw_text_append(&report, " %" PRIu64 " send(s) failed; the first: %s.", failed,
                       group->first_failed_send.chars);
    if (!report.chars[0])
        return SW_OK;
    return SW_FAIL(SW_ERR_UNDELIVERED, "%s closed the group with messages undelivered.%s",
                   sw_group_self_text(group).chars, report.chars);
}

sw_status_t sw_group_leave(sw_group_t *group, bool flush)
{
    sw_engine_lock();
    sw_group_abort_halted();
    /* The first caller sees the close through. A second can only cut its flush short. */
    bool first = group->holds_engine;
    group->holds_engine = false;
    sw_status_t status = SW_OK;
    int64_t deadline = sw_now() + (flush ? sw_engine.settings.flush_timeout : 0);
    if (!flush)
        abort_group(group, SW_ERR_CLOSED, "the group was aborted");
    else if (first)
        status = close_group(group, deadline);
    if (!first)
        return sw_engine_leave(SW_OK);

    sw_text_t error = sw_error_save();
    bool patient = status == SW_OK || status == SW_ERR_UNDELIVERED;
    if (say_farewell(group, SW_MAX(patient ? deadline : 0, sw_now() + FAREWELL_TIME)) != SW_OK) {
        status = SW_FAIL(SW_ERR_INTERRUPTED, "closing the group was interrupted");
        error = sw_error_save();
    }
    sw_engine_leave(SW_OK);
    sw_engine_release();
    return status == SW_OK ? SW_OK : SW_FAIL(status, "%s", error.chars);
}

void sw_group_delete(sw_group_t *group)
{
    sw_engine_lock();
    group->destroyed = true;
    free_if_unused(group);
    sw_engine_leave(SW_OK);
}
