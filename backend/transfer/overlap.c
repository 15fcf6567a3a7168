#include "transfer/overlap.h"

#include "engine/describe.h"
#include "engine/group.h"

#include <stdlib.h>
#include <string.h>

typedef struct claims {
    sw_intervals_t sends, receives;
    uint64_t made;
} claims_t;

static SW_STATE claims_t claims = {.receives.disjoint = true};

struct sw_reservation {
    sw_footprint_t footprint;
    sw_use_t use;
    int64_t numbers[]; /* its shape, and then its strides */
};

/* Not SW_STATE: their handles outlast the engine, and are released in a forked child. */
static sw_intervals_t reserved;
static atomic_size_t reservations;

static sw_request_t *owner_of(const sw_interval_t *range)
{
    return range ? SW_CONTAINER(range, sw_request_t, claim.range) : NULL;
}

static sw_intervals_t *set_of(const sw_request_t *request)
{
    return request->kind == SW_SEND ? &claims.sends : &claims.receives;
}

static bool is_any(const sw_interval_t *member, const sw_interval_t *wanted)
{
    return member != wanted;
}

static bool is_earlier(const sw_interval_t *member, const sw_interval_t *wanted)
{
    return owner_of(member)->claim.order < owner_of(wanted)->claim.order;
}

/* An out-of-band receive into the tensor of a send in its own batch would have to wait for that
 * send. In a swap so would the peer's, and neither would end. */
static bool is_unposted(const sw_interval_t *member, const sw_interval_t *wanted)
{
    (void)wanted;
    return owner_of(member)->state == SW_REQUEST_DRAFT;
}

#define OVERLAPS ": that memory overlaps a pending transfer's (%s). Wait for that first"

static sw_status_t refuse_for(const sw_request_t *request, const char *earlier)
{
    return SW_FAIL(SW_ERR_INVALID, "%s cannot %s" OVERLAPS,
                   sw_group_self_text(request->group).chars, sw_request_text(request).chars,
                   earlier);
}

SW_RARE static sw_status_t refuse(const sw_request_t *request, const sw_request_t *earlier)
{
    return refuse_for(request, sw_request_summary(earlier).chars);
}

/* ---- Reservations ---- */

static const sw_reservation_t *reservation_of(const sw_interval_t *range)
{
    return range ? SW_CONTAINER(range, sw_reservation_t, footprint.range) : NULL;
}

static bool conflicts(const sw_reservation_t *wanted, sw_use_t pending,
                      const sw_footprint_t *footprint)
{
    bool is_ordered = wanted->use == SW_USE_SEND || wanted->use == SW_USE_RECEIVE;
    return (pending >= SW_USE_PLACE || wanted->use == SW_USE_WRITE ||
            (pending == SW_USE_RECEIVE && !is_ordered)) &&
           sw_footprints_may_touch(&wanted->footprint, footprint);
}

static bool reservation_conflicts(const sw_interval_t *member, const sw_interval_t *wanted)
{
    const sw_reservation_t *pending = reservation_of(member);
    return conflicts(reservation_of(wanted), pending->use, &pending->footprint);
}

static sw_use_t use_of(const sw_request_t *request)
{
    return request->kind == SW_SEND ? SW_USE_SEND : SW_USE_RECEIVE;
}

static bool claim_conflicts(const sw_interval_t *member, const sw_interval_t *wanted)
{
    const sw_request_t *pending = owner_of(member);
    return conflicts(reservation_of(wanted), use_of(pending),
                     &(sw_footprint_t){*member, pending->layout, NULL});
}

static sw_text_t use_text(sw_use_t use, const sw_layout_t *layout)
{
    return sw_text_of(use == SW_USE_SEND ? "send of %s" : "recv into %s",
                      sw_layout_text(layout).chars);
}

/* Whether something pending rules this use out. If so, it is described in `text_out`. */
static bool find_conflict(const sw_footprint_t *footprint, sw_use_t use, sw_text_t *text_out)
{
    const sw_reservation_t wanted = {*footprint, use};
    const sw_interval_t *range = &wanted.footprint.range;
    const sw_reservation_t *reservation =
        reservation_of(sw_intervals_find(&reserved, range, reservation_conflicts));
    const sw_request_t *request = NULL;
    if (use != SW_USE_SEND && use != SW_USE_RECEIVE)
        request = owner_of(sw_intervals_find(&claims.receives, range, claim_conflicts));
    if (!request && use == SW_USE_WRITE)
        request = owner_of(sw_intervals_find(&claims.sends, range, claim_conflicts));
    if (reservation)
        *text_out = use_text(reservation->use, &reservation->footprint.layout);
    else if (request)
        *text_out = use_text(use_of(request), &request->layout);
    return reservation || request;
}

sw_status_t sw_overlap_check(const sw_footprint_t *footprint, sw_use_t use)
{
    sw_text_t pending;
    if (!find_conflict(footprint, use, &pending))
        return SW_OK;
    return SW_FAIL(SW_ERR_INVALID, "cannot %s %s" OVERLAPS,
                   use <= SW_USE_READ ? "send" : "receive into",
                   sw_layout_text(&footprint->layout).chars, pending.chars);
}

sw_status_t sw_overlap_reserve(const sw_footprint_t *footprint, sw_use_t use,
                               sw_reservation_t **reservation_out)
{
    int ndim = footprint->layout.ndim;
    size_t size = (size_t)ndim * sizeof(int64_t);
    sw_reservation_t *reservation = malloc(sizeof *reservation + 2 * size);
    if (!reservation)
        return SW_FAIL_MEMORY();
    *reservation = (sw_reservation_t){*footprint, use};
    reservation->footprint.layout = sw_layout_copy(&footprint->layout, reservation->numbers);
    if (footprint->strides)
        reservation->footprint.strides =
            memcpy(reservation->numbers + ndim, footprint->strides, size);
    sw_intervals_insert(&reserved, &reservation->footprint.range);
    reservations++;
    *reservation_out = reservation;
    return SW_OK;
}

void sw_overlap_unreserve(sw_reservation_t *reservation)
{
    sw_intervals_remove(&reserved, &reservation->footprint.range);
    reservations--;
    free(reservation);
}

bool sw_overlap_has_reservations(void)
{
    return reservations > 0;
}

/* ---- Claims ---- */

bool sw_overlap_is_awaited(const void *data, size_t size)
{
    sw_interval_t range = {.start = (uintptr_t)data, .end = (uintptr_t)data + size};
    return size > 0 &&
           ((claims.receives.root && sw_intervals_find(&claims.receives, &range, is_any)) ||
            (reserved.root && sw_intervals_find(&reserved, &range, is_any)));
}

/* A send that passes on what a pending receive brings has nothing to copy yet. */
static bool can_be_copied(const sw_interval_t *member, const sw_interval_t *wanted)
{
    (void)wanted;
    return owner_of(member)->path->send_from_copy && !sw_overlap_find_earlier(owner_of(member));
}

/* Has the pending sends of these bytes go on from copies, so that `request` may write them. */
SW_RARE static sw_status_t copy_sends(const sw_request_t *request, const sw_interval_t *range)
{
    for (sw_request_t *send;
         (send = owner_of(sw_intervals_find(&claims.sends, range, can_be_copied)));) {
        sw_request_hold(send);
        sw_engine_begin_slow_call();
        bool copied = send->path->send_from_copy(send);
        sw_engine_end_slow_call();
        if (copied && send->claim.order)
            sw_overlap_release(send);
        sw_request_release(send);
        SW_TRY(copied ? sw_group_usable(request->group) : SW_FAIL_MEMORY());
    }
    return SW_OK;
}

SW_RARE static sw_status_t check_reservations(const sw_request_t *request)
{
    sw_text_t pending;
    sw_footprint_t footprint = {request->claim.range, request->layout, NULL};
    return find_conflict(&footprint, use_of(request), &pending) ? refuse_for(request, pending.chars)
                                                                : SW_OK;
}

sw_status_t sw_overlap_claim(sw_request_t *request)
{
    if (request->layout.size == 0 || request->channel & (SW_CHANNEL_VALUE | SW_CHANNEL_COLLECTIVE))
        return SW_OK;
    sw_interval_t *range = &request->claim.range;
    range->start = (uintptr_t)request->data;
    range->end = range->start + request->layout.size;
    /* The tensors of a value may lie in its own reservations, so their binding checks them. */
    if (reserved.root && request->channel != SW_CHANNEL_PART)
        SW_TRY(check_reservations(request));
    const sw_request_t *rival = request->kind == SW_RECEIVE
                                    ? owner_of(sw_intervals_find(&claims.receives, range, is_any))
                                    : NULL;
    if (!rival && request->kind == SW_RECEIVE && sw_request_is_out_of_band(request))
        rival = owner_of(sw_intervals_find(&claims.sends, range, is_unposted));
    if (rival)
        return refuse(request, rival);
    request->claim.order = ++claims.made;
    sw_intervals_insert(set_of(request), range);
    return request->kind == SW_RECEIVE && claims.sends.root ? copy_sends(request, range) : SW_OK;
}

sw_request_t *sw_overlap_find_earlier(const sw_request_t *request)
{
    const sw_intervals_t *others = request->kind == SW_SEND ? &claims.receives : &claims.sends;
    return others->root && request->claim.order
               ? owner_of(sw_intervals_find(others, &request->claim.range, is_earlier))
               : NULL;
}

static void follow(sw_request_t *request, sw_request_t *blocker)
{
    if (!blocker->claim.followers.next)
        sw_list_init(&blocker->claim.followers);
    sw_list_append(&blocker->claim.followers, &request->claim.in_followers);
    request->claim.blocker = blocker;
    sw_request_make_urgent(blocker);
}

sw_status_t sw_overlap_clear(const sw_request_t *request, const void *data, size_t size,
                             bool writes)
{
    if (size == 0 || !(claims.receives.root || claims.sends.root))
        return SW_OK;
    sw_interval_t range = {.start = (uintptr_t)data, .end = (uintptr_t)data + size};
    const sw_request_t *earlier = owner_of(sw_intervals_find(&claims.receives, &range, is_any));
    if (!earlier && writes) {
        SW_TRY(copy_sends(request, &range));
        earlier = owner_of(sw_intervals_find(&claims.sends, &range, is_any));
    }
    return earlier ? refuse(request, earlier) : SW_OK;
}

sw_status_t sw_overlap_order(sw_request_t *request)
{
    sw_request_t *earlier = sw_overlap_find_earlier(request);
    if (!earlier)
        return SW_OK;
    /* Only on a GPU can a receive be held back. */
    if (sw_request_is_out_of_band(request) ||
        (request->kind == SW_RECEIVE && earlier->path->send_from_copy))
        return refuse(request, earlier);
    follow(request, earlier);
    return SW_OK;
}

sw_status_t sw_overlap_fail_relay(const sw_request_t *send, const sw_request_t *receive)
{
    sw_status_t status = sw_request_failure(receive);
    sw_error_set("%s; a pending %s was to pass that tensor on", sw_last_error(),
                 sw_request_summary(send).chars);
    sw_group_halt(send->group, status); /* its receiver must not take the next message for it */
    return status;
}

static void unblock(sw_request_t *request, const sw_request_t *blocker)
{
    if (request->kind == SW_SEND && blocker->failure != SW_OK) {
        sw_text_t error = sw_error_save();
        sw_overlap_fail_relay(request, blocker);
        sw_error_set("%s", error.chars);
        /* It stays blocked, by itself, until its group is torn down. */
        request->claim.blocker = request;
        return;
    }
    request->claim.blocker = NULL;
    sw_request_t *next = sw_overlap_find_earlier(request);
    if (next)
        follow(request, next);
    else
        SW_CALL_PATH(request, unblock);
    sw_wake_waiters();
}

void sw_overlap_release(sw_request_t *request)
{
    sw_claim_t *claim = &request->claim;
    sw_intervals_remove(set_of(request), &claim->range);
    claim->order = 0;
    if (claim->blocker)
        sw_list_remove(&claim->in_followers);
    claim->blocker = NULL;
    while (sw_overlap_has_followers(request))
        unblock(SW_CONTAINER(sw_list_pop(&claim->followers), sw_request_t, claim.in_followers),
                request);
}

void sw_overlap_on_stream_ordered(sw_request_t *request)
{
    if (request->claim.order && sw_request_has(request, SW_GPU_ENQUEUED) &&
        !sw_overlap_has_followers(request))
        sw_overlap_release(request);
}
