#include "transfer/retry.h"

#include "engine/describe.h"
#include "transfer/match.h"

#include <stdlib.h>

typedef struct sw_retry_guard {
    struct sw_retry_guard *next;
    sw_retry_reason_t reason;
    sw_route_t route;
    const sw_request_t *owner; /* the suspended request; only compared */
} guard_t;

static bool covers(const guard_t *guard, sw_route_t route)
{
    return guard->route.channel == route.channel && guard->route.tag == route.tag &&
           (guard->route.rank == route.rank || guard->route.rank == SW_ANY_SOURCE ||
            route.rank == SW_ANY_SOURCE);
}

static guard_t **find(const sw_request_t *request, sw_retry_reason_t reason)
{
    guard_t **place = &request->group->retry_guards[request->kind];
    while (*place && !((*place)->reason == reason && covers(*place, sw_request_route(request))))
        place = &(*place)->next;
    return place;
}

static void add(sw_group_t *group, sw_request_kind_t kind, guard_t wanted)
{
    guard_t *guard = malloc(sizeof *guard);
    if (!guard) {
        sw_group_halt(group, SW_FAIL_MEMORY());
        return;
    }
    *guard = wanted;
    guard->next = group->retry_guards[kind];
    group->retry_guards[kind] = guard;
}

static void forget(guard_t **place)
{
    guard_t *guard = *place;
    *place = guard->next;
    free(guard);
}

/* With no owner, all of them. */
static void forget_guards(sw_group_t *group, const sw_request_t *owner)
{
    for (int kind = SW_SEND; kind <= SW_RECEIVE; kind++) {
        for (guard_t **place = &group->retry_guards[kind]; *place;) {
            if (!owner || (*place)->owner == owner)
                forget(place);
            else
                place = &(*place)->next;
        }
    }
}

void sw_retry_refuse(sw_group_t *group, sw_retry_reason_t reason, sw_route_t route)
{
    add(group, reason == SW_RETRY_SEND_GIVEN_UP ? SW_SEND : SW_RECEIVE,
        (guard_t){.reason = reason, .route = route});
}

/* ---- Handles ---- */

enum { MOST_RECEIVES = 2 }; /* a verb's: one from each neighbour */

/* The receives that the program asked for, which leaves out the tensors of its values. */
static int find_receives(sw_request_t *request, const sw_request_t *found[MOST_RECEIVES])
{
    int count = 0;
    if (request->kind == SW_RECEIVE)
        found[count++] = request;
    const sw_list_t *lists[] = {&request->compound.received, &request->compound.parts};
    for (int i = 0; i < 2 && request->kind == SW_COMPOUND; i++) {
        SW_EACH_PART (part, lists[i]) {
            if (part->kind == SW_RECEIVE && part->channel != SW_CHANNEL_PART)
                found[count++] = part;
        }
    }
    return count;
}

static void guard_receives(sw_group_t *group, sw_request_t *request, guard_t guard)
{
    const sw_request_t *receives[MOST_RECEIVES];
    for (int i = find_receives(request, receives); i-- > 0;) {
        guard.route = sw_request_route(receives[i]);
        add(group, SW_RECEIVE, guard);
    }
}

static bool is_collective(const sw_request_t *request)
{
    return request->kind == SW_BARRIER || request->kind == SW_COLLECTIVE;
}

void sw_retry_suspend(sw_request_t *request)
{
    sw_group_t *own = sw_request_open_group(request);
    if (!own)
        return;
    SW_EACH_GROUP (group) {
        SW_EACH_REQUEST (transfer, &group->transfers)
            (transfer->whole ? transfer->whole : transfer)->saw_failed_wait = true;
    }
    if (request->suspended)
        return;
    request->suspended = true;
    own->suspended_collectives += is_collective(request);
    guard_t guard = {.reason = SW_RETRY_SUSPENDED, .owner = request};
    guard_receives(own, request, guard);
    guard.route = request->kind == SW_SEND ? sw_request_route(request) : request->compound.sent;
    if (request->kind == SW_SEND || (request->kind == SW_COMPOUND && request->compound.sends))
        add(own, SW_SEND, guard);
}

void sw_retry_resume(sw_request_t *request)
{
    sw_group_t *group = sw_request_open_group(request);
    if (!group || !request->suspended)
        return;
    request->suspended = false;
    group->suspended_collectives -= is_collective(request);
    forget_guards(group, request);
}

void sw_retry_drop_unread(sw_request_t *request)
{
    sw_group_t *group = sw_request_open_group(request);
    if (group && request->saw_failed_wait && !request->abandoned)
        guard_receives(group, request, (guard_t){.reason = SW_RETRY_RECEIVE_DROPPED});
}

sw_status_t sw_retry_check_order(sw_request_t *request)
{
    sw_group_t *group = sw_request_open_group(request);
    const sw_request_t *receives[MOST_RECEIVES];
    for (int i = group ? find_receives(request, receives) : 0; i-- > 0;) {
        if (sw_match_has_overtaken(group, receives[i]))
            return SW_FAIL(SW_ERR_INVALID,
                           "%s retried a receive before it dropped the handle whose wait had "
                           "failed, and the retry took the message after that one's. Drop this "
                           "handle too, and receive again",
                           sw_group_self_text(group).chars);
    }
    return SW_OK;
}

/* ---- Posts ---- */

static sw_status_t refuse(const sw_request_t *request, const char *why)
{
    return SW_FAIL(SW_ERR_INVALID, "%s did not %s: %s", sw_group_self_text(request->group).chars,
                   sw_request_text(request).chars, why);
}

SW_RARE sw_status_t sw_retry_check(const sw_request_t *request, bool sends)
{
    if (*find(request, SW_RETRY_SEND_GIVEN_UP))
        return refuse(request, "an earlier such send timed out or was interrupted, but will still "
                               "arrive, and this one might repeat it. Use another tag or group. To "
                               "outlast a timeout, keep the handle of an isend and wait again");
    if (request->kind == SW_SEND && *find(request, SW_RETRY_SUSPENDED))
        return refuse(request, "the wait for an earlier such send has failed, but it will still "
                               "arrive, and this one might repeat it. First wait for that again");
    if (*find(request, SW_RETRY_RECEIVE_DROPPED))
        return refuse(request, "an earlier such receive was dropped unread after another wait had "
                               "failed, so this one would skip its message. After a failed wait, "
                               "wait for the other receives or cancel() them");
    if (sends && *find(request, SW_RETRY_VERB_HAD_SENT))
        return refuse(request, "it gave up a verb that had already sent, and would now send again. "
                               "First use a verb that only receives");
    return SW_OK;
}

SW_RARE void sw_retry_on_receive(sw_request_t *receive)
{
    for (guard_t **place; *(place = find(receive, SW_RETRY_VERB_HAD_SENT));)
        forget(place);
    if (*find(receive, SW_RETRY_SUSPENDED))
        (receive->whole ? receive->whole : receive)->may_be_retry = true;
}

static void on_group_closed(sw_group_t *group)
{
    forget_guards(group, NULL);
}

const sw_module_t sw_retry_module = {.group_closed = on_group_closed};
