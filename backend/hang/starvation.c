#include "hang/starvation.h"

#include "engine/describe.h"
#include "engine/group.h"
#include "engine/waits.h"

/* A connection does not say whose it is until it has been accepted, so a failure to accept holds up
 * every peer that is not yet admitted. */
static bool cannot_read(const sw_peer_t *peer)
{
    if (peer->gone)
        return false;
    if (sw_link_is_admitted(&peer->link))
        return sw_shortage_has_lasted(peer->paused_since);
    return sw_shortage_has_lasted(sw_shortage.accept_since[peer->transport_number]);
}

static bool is_unreachable(const sw_group_t *group, int rank)
{
    const sw_peer_t *peer = group->members[rank].peer;
    return cannot_read(peer) || (!peer->gone && sw_shortage_has_lasted(peer->undialled_since));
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
    SW_EACH_CHILD (child, group) {
        if (is_unreachable(group, child))
            return true;
    }
    return group->rank > 0 && is_unreachable(group, sw_group_parent(group));
}

static bool is_transfer_held_up(const sw_request_t *request)
{
    if (sw_request_has(request, SW_GPU_ENQUEUED))
        return false;
    return request->rank == SW_ANY_SOURCE ? cannot_read_source(request)
                                          : is_unreachable(request->group, request->rank);
}

static bool is_held_up(const sw_request_t *request)
{
    if (sw_request_has_ended(request))
        return false;
    if (request->kind == SW_BARRIER)
        return is_barrier_held_up(request->group);
    if (request->kind == SW_SEND || request->kind == SW_RECEIVE)
        return is_transfer_held_up(request);
    const sw_list_t *parts =
        request->kind == SW_COMPOUND ? &request->compound.parts : &request->collective.parts;
    SW_EACH_PART (part, parts) {
        if (is_transfer_held_up(part))
            return true;
    }
    return false;
}

bool sw_starvation_holds_up(void *request)
{
    if (!sw_shortage.logged_at || !is_held_up(request))
        return false;
    sw_peer_retry(0); /* which may also fail it */
    return is_held_up(request);
}

sw_status_t sw_starvation_check(const sw_request_t *request)
{
    if (!sw_shortage.logged_at || !is_held_up(request))
        return SW_OK;
    return SW_FAIL(SW_ERR_TIMEOUT, "%s gave up waiting to %s: this process %s",
                   sw_group_self_text(request->group).chars,
                   sw_request_text(sw_wait_first_part(request)).chars, sw_shortage.cause);
}

/* Parts of values and collectives are left out: they cannot match another receive's message. */
static bool is_starved_receive(const sw_request_t *request)
{
    return is_unmatched_receive(request) && !sw_is_part_channel(request->channel) &&
           cannot_read_source(request);
}

/* Failing a compound request would lose the data that its other parts have moved, and a receive
 * that was given to NCCL cannot be cancelled. */
static bool can_fail_without_loss(const sw_request_t *receive)
{
    const sw_request_t *whole = receive->whole;
    if (!whole)
        return !sw_request_is_out_of_band(receive);
    return whole->compound.parts.next == whole->compound.parts.prev && !whole->compound.sends &&
           sw_list_empty(&whole->compound.received);
}

/* Fails all of the group's starved receives or none: one that stayed would take the message of one
 * that failed. */
static void fail_starved_receives(sw_group_t *group)
{
    bool watched = false;
    SW_EACH_REQUEST (request, &group->transfers) {
        if (!is_starved_receive(request))
            continue;
        if (!can_fail_without_loss(request))
            return;
        watched |= sw_request_is_awaited(request) || request->polled || request->receive.urgent;
    }
    SW_EACH_REQUEST (request, &group->transfers) {
        if (watched && is_starved_receive(request))
            sw_request_fail(request, SW_FAIL(SW_ERR_SYSTEM, "this process %s", sw_shortage.cause));
    }
}

static void on_retried(void)
{
    static int64_t handled_shortage;
    if (handled_shortage == sw_shortage.lasting_at)
        return;
    handled_shortage = sw_shortage.lasting_at;
    SW_EACH_GROUP (group)
        fail_starved_receives(group);
}

const sw_module_t sw_starvation_module = {.retried = on_retried};
