/* The staged path's table, and the operations in it. staging.h says how the path works. */
#pragma once

#include "path/staged/staging.h"

extern const sw_path_ops_t sw_staged_path;

/* ---- send.c ---- */

sw_status_t sw_staged_send(sw_request_t *request);
void sw_staged_answered(sw_request_t *request, const sw_control_t *frame);
void sw_staged_unblock(sw_request_t *request);
/* Take the send's share out of its outbox's `promised`. Repeated calls do nothing. */
void sw_staged_end_promise(sw_request_t *request);
/* Stage as much as there is room for, on the side stream; or all of it, beside a caller's. */
void sw_staged_send_pieces(sw_request_t *request);
void sw_staged_send_on(sw_request_t *request, void *stream);

/* ---- receive.c ---- */

/* Drain the pieces that are ready, on the side stream; or beside a caller's, where the copy may
 * wait for them. */
void sw_staged_receive_pieces(sw_request_t *request);
void sw_staged_receive_on(sw_request_t *request, void *stream, int64_t timeout_ms);

/* ---- give_back.c ---- */

sw_status_t sw_staged_rewind(sw_request_t *request, int64_t since);
sw_status_t sw_staged_copy_out(const sw_request_t *receive, void *to);
void sw_staged_redeliver(sw_request_t *request);
/* For a receive whose message waits in host memory: have a thread copy it, once the work before
 * the post has finished. Inside SW_ENTER_GPU(). The request may complete. */
void sw_staged_upload_if_ready(sw_request_t *request);
