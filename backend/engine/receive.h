/* Receives: checking each against the message that it matches, and delivering CPU payloads. */
#pragma once

#include "engine/message.h"

void sw_receive_start(sw_request_t *request);
/* Take a failing receive out of matching, and refuse its message. */
void sw_receive_withdraw(sw_request_t *request);
void sw_receive_explain(const sw_request_t *request, sw_text_t *text);

/* Part a pending receive from its message, which keeps what has come. False without memory. */
bool sw_receive_let_go(sw_request_t *request);
/* Offer a message that was taken before to the next matching receive. */
void sw_receive_offer_again(sw_message_t *message);

/* Arguments are borrowed only for the call. */
void sw_receive_on_inline(const sw_heading_t *heading, const void *payload);
/* A short cut for a wait: if the frame is the very message that this CPU receive expects, shape and
 * all, complete it. Otherwise the frame is left to sw_dispatch(). */
bool sw_receive_if_expected(sw_request_t *request, const void *frame, size_t size);
void sw_receive_on_announce(const sw_heading_t *heading, const sw_offer_t *offer, uint8_t flags);
void sw_receive_on_urge(sw_peer_t *peer, uint64_t id);
/* False if the bytes were not asked for. */
bool sw_receive_on_data(sw_peer_t *peer, uint64_t id, const void *bytes, size_t size);
/* The same in two steps. The place is NULL if the message is gone or these bytes are not wanted,
 * and is good only until something else happens. */
char *sw_receive_place(const sw_peer_t *peer, uint64_t id, size_t size);
void sw_receive_on_placed(const sw_peer_t *peer, uint64_t id, size_t size);

/* Copy one slice of the message whose turn it is. False if there is none. */
bool sw_receive_copy_slice(void);
