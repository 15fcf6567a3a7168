/* Pending transfers that share memory take effect in the order of their posts.
 *
 *   receive, then send     the send is announced, and its bytes wait for the receive's
 *   send, then receive     a CPU send goes on from a copy; on a GPU the receive waits for the send
 *   receive, then receive  refused
 *
 * A transfer holds a claim on its tensor. Memory that a binding fills or lends by other means has a
 * reservation, which cannot be ordered, so an overlap with one is refused. */
#pragma once

#include "base/footprint.h"
#include "engine/request.h"

/* As a request is prepared. May drop the lock. Release with sw_overlap_release(), if claim.order
 * is set, also after a failure. */
sw_status_t sw_overlap_claim(sw_request_t *request);
void sw_overlap_release(sw_request_t *request);
/* A stream of the caller's follows the transfer, and so orders whatever comes after. */
void sw_overlap_on_stream_ordered(sw_request_t *request);

/* As it starts: put it after the transfers that came before. One that is out of band cannot be held
 * back, so it is refused unless its caller has waited for sw_overlap_find_earlier(). */
sw_status_t sw_overlap_order(sw_request_t *request);
sw_request_t *sw_overlap_find_earlier(const sw_request_t *request);
/* Fail the group of a send whose tensor a failed receive was to fill, and give the error. */
sw_status_t sw_overlap_fail_relay(const sw_request_t *send, const sw_request_t *receive);

/* For a collective, which takes no claim. If it `writes` these bytes, their pending sends go on
 * from copies. It is refused if a pending receive is to write them. May drop the lock. */
sw_status_t sw_overlap_clear(const sw_request_t *request, const void *data, size_t size,
                             bool writes);

/* As sw_memory_check(), sw_memory_reserve() and sw_memory_release(), for a tensor with elements. */
sw_status_t sw_overlap_check(const sw_footprint_t *footprint, sw_use_t use);
sw_status_t sw_overlap_reserve(const sw_footprint_t *footprint, sw_use_t use,
                               sw_reservation_t **reservation_out);
void sw_overlap_unreserve(sw_reservation_t *reservation);
/* Needs no lock. If not, sw_overlap_check() passes every send and receive. */
bool sw_overlap_has_reservations(void);

/* Whether a pending receive or a reservation may lie among these bytes. */
bool sw_overlap_is_awaited(const void *data, size_t size);

static inline bool sw_overlap_has_followers(const sw_request_t *request)
{
    return request->claim.followers.next && !sw_list_empty(&request->claim.followers);
}
