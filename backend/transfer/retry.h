/* Guards on routes, which refuse a retry that would skip, repeat or reorder a message. */
#pragma once

#include "engine/group.h"

typedef enum sw_retry_reason {
    SW_RETRY_SUSPENDED,       /* a request's wait has failed, and its handle is still there */
    SW_RETRY_SEND_GIVEN_UP,   /* it will still arrive, so no send may follow */
    SW_RETRY_RECEIVE_DROPPED, /* it takes a message that nobody reads, so no receive may follow */
    SW_RETRY_VERB_HAD_SENT,   /* until this receive has been made alone */
} sw_retry_reason_t;

/* For any reason but the first. */
void sw_retry_refuse(sw_group_t *group, sw_retry_reason_t reason, sw_route_t route);

/* As sw_request_suspend() and the three functions after it in stagewire.h. */
void sw_retry_suspend(sw_request_t *request);
void sw_retry_resume(sw_request_t *request);
void sw_retry_drop_unread(sw_request_t *request);
sw_status_t sw_retry_check_order(sw_request_t *request);

/* Before a post. `sends` says whether the request that this is a part of does. */
sw_status_t sw_retry_check(const sw_request_t *request, bool sends);
/* As a receive that has passed that check is really posted. */
void sw_retry_on_receive(sw_request_t *receive);
