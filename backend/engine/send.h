/* Sends: their envelopes, and the sender's half of moving CPU payloads. */
#pragma once

#include "engine/frames.h"
#include "engine/request.h"

/* If a small CPU message can go straight into a ring, put it there, and make `request`, which is
 * only allocated, its completed handle. That leaves the engine nothing to hand over. */
bool sw_send_at_once(sw_request_t *request, sw_group_t *group, const sw_tensor_t *tensor,
                     const sw_layout_t *layout, sw_route_t route);

sw_status_t sw_send_start(sw_request_t *request);
/* Post the envelope of a payload that follows later. */
void sw_send_announce(sw_request_t *request, uint8_t flags);
/* Forget the announcement: the receiver needs nothing more of it. */
void sw_send_retract(sw_request_t *request);
/* Take a failing send out of every line, so that nothing reads its data any more. */
void sw_send_withdraw(sw_request_t *request);
/* Go on from a copy of a CPU tensor, so that a receive may overwrite it. False without memory. */
bool sw_send_from_copy(sw_request_t *request);
/* For that: make its frame in the backlog, which traffic.c keeps, point at the copy. */
void sw_peer_repoint(sw_request_t *inline_send);
/* The receive that filled its tensor has completed. */
void sw_send_unblock(sw_request_t *request);
/* Whether it waits because the receiver has neither a receive nor room for it. */
bool sw_send_lacks_budget(const sw_request_t *request);
void sw_send_explain(const sw_request_t *request, sw_text_t *text);

/* Someone waits for this request. If it is an unmatched send, have the receiver buffer it soon. */
void sw_send_hurry(sw_request_t *request);
void sw_send_urge_overdue(int64_t now);

void sw_send_on_answer(sw_peer_t *peer, const sw_control_t *frame);
/* The link has no more need of the bytes that it was given. The send may complete. */
void sw_send_on_written(sw_request_t *request);
/* Write the next DATA frame to the peer. Returns its size, or 0 if there was no room. */
size_t sw_send_stream(sw_peer_t *peer);
