#include "engine/shortage.h"

#include "engine/describe.h"
#include "engine/group.h"
#include "engine/peer.h"
#include "engine/wait.h"

#include <stdio.h>

/* A program near its limit is often short for a moment only. */
#define GRACE (250 * SW_MS)

static bool has_lasted(int64_t since)
{
    return since && sw_now() - since >= GRACE;
}

void sw_shortage_note(int64_t *since, sw_status_t status)
{
    sw_shortage_t *shortage = &sw_engine.shortage;
    if (status <= SW_PENDING) {
        *since = 0;
        return;
    }
    int64_t now = sw_now();
    if (!*since)
        *since = now;
    snprintf(shortage->cause, sizeof shortage->cause, "%.199s", sw_last_error());
    sw_engine_wake_by(SW_TIMER_RETRY, now + SW_RETRY_PERIOD);
    if (!has_lasted(*since))
        return;
    shortage->needs_review = true;
    if (*since > shortage->logged_at) {
        shortage->logged_at = now;
        sw_engine_log("this process %s. It keeps trying, and no message is lost", shortage->cause);
    }
}

static sw_status_t blame_this_process(void)
{
    return SW_FAIL(SW_ERR_SYSTEM, "this process %s", sw_engine.shortage.cause);
}

/* ---- Which requests it holds up ---- */

/* A connection does not say whose it is until it has been accepted. */
static bool cannot_read(const sw_peer_t *peer)
{
    const sw_shortage_t *shortage = &sw_engine.shortage;
    if (peer->gone)
        return false;
    if (sw_link_is_admitted(&peer->link))
        return has_lasted(peer->paused_since);
    return has_lasted(sw_peer_is_remote(peer) ? shortage->remote_since : shortage->local_since);
}

static bool is_cut_off(const sw_group_t *group, int rank)
{
    const sw_peer_t *peer = group->members[rank].peer;
    return cannot_read(peer) || (!peer->gone && has_lasted(peer->undialled_since));
}

static bool is_unmatched_receive(const sw_request_t *request)
{
    return request->kind == SW_RECEIVE && !sw_request_is_moving(request);
}

static bool cannot_read_source(const sw_request_t *receive)
{
    const sw_group_t *group = receive->group;
    if (receive->rank != SW_ANY_SOURCE)
        return cannot_read(group->members[receive->rank].peer);
    for (int rank = 0; rank < group->size; rank++) {
        if (cannot_read(group->members[rank].peer))
            return true;
    }
    return false;
}

static bool is_barrier_held_up(const sw_group_t *group)
{
    int first = sw_group_first_child(group);
    for (int child = first; child < SW_MIN(first + 2, group->size); child++) {
        if (is_cut_off(group, child))
            return true;
    }
    return group->rank > 0 && is_cut_off(group, sw_group_parent(group));
}

static bool is_transfer_held_up(const sw_request_t *request)
{
    if (sw_request_is_queued(request))
        return false;
    return request->rank == SW_ANY_SOURCE ? cannot_read_source(request)
                                          : is_cut_off(request->group, request->rank);
}

static bool is_held_up(const sw_request_t *request)
{
    if (!request->group || request->kind == SW_COLLECTIVE)
        return false;
    if (request->kind == SW_BARRIER)
        return is_barrier_held_up(request->group);
    if (request->kind != SW_COMPOUND)
        return is_transfer_held_up(request);
    SW_LIST_EACH (node, &request->compound.parts) {
        if (is_transfer_held_up(sw_request_part(node)))
            return true;
    }
    return false;
}

bool sw_shortage_stalls(const sw_request_t *request)
{
    if (!sw_engine.shortage.logged_at || !is_held_up(request))
        return false;
    sw_peer_retry(0); /* which may also fail it */
    return is_held_up(request);
}

sw_status_t sw_shortage_check(const sw_request_t *request)
{
    if (!sw_engine.shortage.logged_at || !is_held_up(request))
        return SW_OK;
    return SW_FAIL(SW_ERR_TIMEOUT, "%s gave up waiting to %s: this process %s",
                   sw_group_self_text(request->group).chars,
                   sw_request_text(sw_wait_first_part(request)).chars, sw_engine.shortage.cause);
}

sw_status_t sw_shortage_check_accepting(void)
{
    const sw_shortage_t *shortage = &sw_engine.shortage;
    return has_lasted(shortage->local_since) || has_lasted(shortage->remote_since)
               ? blame_this_process()
               : SW_OK;
}

/* ---- Failing receives ---- */

/* A value's tensors have tags of their own, so they take no other receive's message. */
static bool waits_in_vain(const sw_request_t *request)
{
    return is_unmatched_receive(request) && request->channel != SW_CHANNEL_PART &&
           cannot_read_source(request);
}

/* A verb would lose what its other parts have moved, and NCCL's kernel cannot be taken back. */
static bool can_fail_without_loss(const sw_request_t *receive)
{
    const sw_request_t *whole = receive->whole;
    if (!whole)
        return !receive->lane;
    return whole->compound.parts.next == whole->compound.parts.prev && !whole->compound.sends &&
           sw_list_empty(&whole->compound.received);
}

/* All of them or none: one that stayed would take the message of one that failed. */
static void review(sw_group_t *group)
{
    bool watched = false;
    SW_LIST_EACH (node, &group->transfers) {
        const sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        if (!waits_in_vain(request))
            continue;
        if (!can_fail_without_loss(request))
            return;
        watched |= sw_request_is_awaited(request) || request->polled || request->receive.eager;
    }
    SW_LIST_EACH (node, &group->transfers) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        if (watched && waits_in_vain(request))
            sw_request_fail(request, blame_this_process());
    }
}

void sw_shortage_review(void)
{
    if (!sw_engine.shortage.needs_review)
        return;
    sw_engine.shortage.needs_review = false;
    SW_LIST_EACH (node, &sw_engine.groups)
        review(SW_CONTAINER(node, sw_group_t, in_groups));
}
