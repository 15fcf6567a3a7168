/* CUDA transfers through staging arenas: hosts match, GPUs move.
 *
 * No stream ever waits for work that has not been queued. A PIECE frame leaves only after the
 * sender has queued its copy, and the receiver queues its wait only after it has that frame.
 *
 * A copy goes on a caller's stream when the caller is there to ask for it. Otherwise it goes on the
 * side stream, once polling shows that both of its ends are ready.
 *
 * For a peer on another host the arena is pinned host memory, of which the peer keeps a mirror.
 * Each piece is shipped to the same slot there as soon as it is filled, so the two copies and the
 * network overlap. nccl_lane.h has the other way between hosts. */
#pragma once

#include "engine/frames.h"
#include "engine/request.h"

/* ---- Both directions: cuda.c ---- */

/* Before a request is prepared; the second once its lane is known. They drop the lock the first
 * time, and do nothing for a CPU tensor. The second gives SW_PENDING if it has dropped it. */
sw_status_t sw_cuda_open_gpu(sw_request_t *request);
sw_status_t sw_cuda_open_outbox(sw_request_t *request);
/* Both, for a request by itself and with no lane. */
sw_status_t sw_cuda_set_up(sw_request_t *request);

/* Give a new request its CUDA state, unless the tensor is empty. Release with sw_cuda_detach(). */
sw_status_t sw_cuda_attach(sw_request_t *request);
void sw_cuda_detach(sw_request_t *request);

/* Have the poll look after the request from now on. */
void sw_cuda_activate(sw_request_t *request);
/* No more copies will be queued: the request completes when those that are have finished. */
void sw_cuda_mark_queued(sw_request_t *request);
/* Take whatever step is possible now. The request may complete. */
void sw_cuda_advance(sw_request_t *request);
void sw_cuda_poll(int64_t now);
/* Something has changed, so poll soon. */
void sw_cuda_poll_soon(void);
/* Whether our own GPU has yet to run a copy that was queued before then, and needs no peer. */
bool sw_cuda_has_copy_from_before(int64_t time);

/* The three steps of a wait on a stream. The first and last do nothing for a CPU request. The
 * timeout is the caller's, for gpu_wait.h. */
sw_status_t sw_cuda_refuse_capture(sw_request_t *request, void *stream);
/* True if the whole copy could be queued now. After a failure the request may have been freed. */
bool sw_cuda_queue_on(sw_request_t *request, void *stream, int64_t timeout_ms);
sw_status_t sw_cuda_order_after(sw_request_t *request, void *stream, int64_t timeout_ms);

/* For the two files below, inside sw_gpu_enter(). */
bool sw_cuda_is_ready(sw_request_t *request);
/* Make `stream` wait for the request's event. */
sw_status_t sw_cuda_follow(sw_request_t *request, void *stream);
/* Note that a copy of `size` more bytes has been queued on `stream`. */
sw_status_t sw_cuda_record_copy(sw_request_t *request, void *stream, size_t size);
/* The peer can no longer be kept in step, so the group fails with the request. */
void sw_cuda_fail_group(sw_request_t *request, sw_status_t status);

/* ---- Sending: cuda_send.c ---- */

/* Begins the request, or detaches it on failure. */
sw_status_t sw_cuda_start_send(sw_request_t *request);
void sw_cuda_unblock_send(sw_request_t *request);
void sw_cuda_on_clear(sw_request_t *request);
void sw_cuda_send_pieces(sw_request_t *request);
void sw_cuda_send_on(sw_request_t *request, void *stream);
/* Post the request's filled pieces to a remote peer, as far as the link has room. */
void sw_cuda_ship(sw_cuda_transfer_t *transfer);
void sw_cuda_drop_shipments(sw_cuda_transfer_t *transfer);
/* Stage sends that were waiting for room, and make offers that were. True if some still wait. */
bool sw_cuda_poll_outboxes(void);

/* ---- Receiving: cuda_receive.c ---- */

/* False if the frame is malformed. */
bool sw_cuda_on_piece(sw_peer_t *peer, const sw_control_t *frame);
/* Where the bytes that follow a remote PIECE frame go; NULL if it is malformed. */
char *sw_cuda_piece_place(sw_peer_t *peer, const sw_control_t *frame);
/* Tell remote senders of the slots that have been drained. True if some have yet to be. */
bool sw_cuda_return_drained_pieces(void);
/* Copy the pieces that are filled to the message's buffer. False if one is not. */
bool sw_cuda_hold_pieces(sw_message_t *message);
void sw_cuda_discard_pieces(sw_message_t *message);
void sw_cuda_receive_pieces(sw_request_t *request);
void sw_cuda_receive_on(sw_request_t *request, void *stream, int64_t timeout_ms);
/* Whether a stream waits for the request's sender to fill a slot. */
bool sw_cuda_awaits_sender(const sw_request_t *request);
/* For a receive whose slot is not filled: an error if its sender has gone or failed. */
sw_status_t sw_cuda_check_sender(const sw_request_t *request);

/* ---- Messages that a receive gives back: cuda_salvage.c ----
 *
 * What had reached the tensor waits in host memory. These copy under the lock. */

/* Both return once the side stream has run dry. The second is called inside sw_gpu_enter(). */
sw_status_t sw_cuda_copy_now(sw_gpu_t *gpu, void *to, const void *from, size_t size);
sw_status_t sw_cuda_finish_side_stream(sw_gpu_t *gpu);
/* Whether no copy into the request's tensor is still to run. */
bool sw_cuda_is_at_rest(sw_request_t *request);
/* For a receive at rest that is about to let go of its message. */
sw_status_t sw_cuda_salvage(sw_request_t *request);
/* Keep the later pieces of such messages moving. True if some are still to come. */
bool sw_cuda_poll_salvage(void);
/* For the receive that gets one: copy what is held, if its GPU is ready. True if the request has
 * pieces to drain next. Otherwise it may have been freed. Inside sw_gpu_enter(). */
bool sw_cuda_deliver_held(sw_request_t *request);
/* The same as it is matched, giving the GPU a moment. The request may complete. */
void sw_cuda_take_given_back(sw_request_t *request);

/* ---- Tracing: stream_trace.c ---- */

typedef struct sw_stream_wait sw_stream_wait_t;

/* Around a wait on a stream. The first gives NULL, or something to pass to the second. */
sw_stream_wait_t *sw_stream_wait_begin(const sw_request_t *request, void *stream, bool own_streams);
void sw_stream_wait_end(sw_stream_wait_t *wait, const sw_request_t *request);
/* Write the waits that have ended. True if others remain. */
bool sw_stream_waits_poll(void);
void sw_stream_waits_close(void);
