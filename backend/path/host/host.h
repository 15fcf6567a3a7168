/* The path of CPU tensors. A small payload goes inline. A larger one is announced, and then
 * streamed through the link in DATA frames, read straight from the sender's memory, or given to the
 * proxy. */
#pragma once

#include "engine/dispatch.h"
#include "engine/path.h"

extern const sw_path_ops_t sw_host_path;

/* Its operations, in send.c */
sw_status_t sw_host_send(sw_request_t *request);
void sw_host_answered(sw_request_t *request, const sw_control_t *frame);
void sw_host_hurry(sw_request_t *request);
void sw_host_unblock(sw_request_t *request);
bool sw_host_send_from_copy(sw_request_t *request);
void sw_host_withdraw(sw_request_t *request);

/* and in receive.c */
void sw_host_fetch(sw_message_t *message);
void sw_host_matched(sw_request_t *request, sw_message_t *message);
sw_status_t sw_host_rewind(sw_request_t *request, int64_t since);
void sw_host_unmatch(sw_message_t *message);
void sw_host_redeliver(sw_request_t *request);
bool sw_host_on_data(const sw_inbound_t *inbound);
