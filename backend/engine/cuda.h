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

/* The three steps of a wait on a stream. The first and last do nothing for a CPU request. */
sw_status_t sw_cuda_refuse_capture(sw_request_t *request, void *stream);
/* True if the whole copy could be queued now. After a failure the request may have been freed. */
bool sw_cuda_queue_on(sw_request_t *request, void *stream);
sw_status_t sw_cuda_order_after(sw_request_t *request, void *stream);

/* Fail the groups whose streams the sentry has let past a dead sender's message. */
void sw_cuda_notice_forced_waits(void);
/* Free the arenas shared with a peer that is gone, as far as nothing uses them. */
void sw_cuda_release_idle_arenas(sw_peer_t *peer);

/* For the two files below, inside sw_gpu_enter(). */
bool sw_cuda_is_ready(sw_request_t *request);
/* Make `stream` wait for the request's event. */
sw_status_t sw_cuda_follow(sw_request_t *request, void *stream);
/* Note that a copy of `size` more bytes has been queued on `stream`. */
sw_status_t sw_cuda_record_copy(sw_request_t *request, void *stream, size_t size);
/* For a receive whose sender has gone with its copy unfinished. */
sw_status_t sw_cuda_blame_sender(const sw_request_t *request, const char *consequence);
/* The peer can no longer be kept in step, so the group fails with the request. */
void sw_cuda_fail_group(sw_request_t *request, sw_status_t status);

/* ---- Sending: cuda_send.c ---- */

/* Begins the request, or detaches it on failure. */
sw_status_t sw_cuda_start_send(sw_request_t *request);
void sw_cuda_on_clear(sw_request_t *request);
void sw_cuda_send_pieces(sw_request_t *request);
void sw_cuda_send_on(sw_request_t *request, void *stream);
/* Post the request's filled pieces to a remote peer, as far as the link has room. */
void sw_cuda_ship(sw_cuda_transfer_t *transfer);
void sw_cuda_drop_shipments(sw_cuda_transfer_t *transfer);
/* False if the frame is malformed. */
bool sw_cuda_on_freed(const sw_peer_t *peer, const sw_control_t *frame);
/* Stage sends that were waiting for room. True if some still wait. */
bool sw_outbox_poll_all(void);
/* Finds or allocates our arena for that peer and GPU. Release with sw_outbox_put(). */
sw_status_t sw_outbox_get(sw_peer_t *peer, sw_gpu_t *gpu, struct sw_outbox **outbox_out);
void sw_outbox_put(struct sw_outbox *outbox);
void sw_outbox_release_idle(const sw_peer_t *peer);
/* A static text, or NULL if our sends to this local peer are staged on the GPU, or would be. */
const char *sw_outbox_why_not_ipc(const sw_peer_t *peer);

/* ---- Receiving: cuda_receive.c ---- */

/* Both are false if the frame is malformed. */
bool sw_cuda_on_arena(sw_peer_t *peer, const sw_control_t *frame);
bool sw_cuda_on_piece(sw_peer_t *peer, const sw_control_t *frame);
/* Where the bytes that follow a remote PIECE frame go; NULL if it is malformed. */
char *sw_cuda_piece_place(sw_peer_t *peer, const sw_control_t *frame);
/* Tell remote senders of the slots that have been drained. True if some have yet to be. */
bool sw_inbox_poll_all(void);
void sw_cuda_discard_pieces(sw_message_t *message);
void sw_cuda_receive_pieces(sw_request_t *request);
void sw_cuda_receive_on(sw_request_t *request, void *stream);
/* Let go of the inbox that the request has copied from. */
void sw_inbox_detach(sw_cuda_transfer_t *transfer);
void sw_inbox_release_idle(sw_peer_t *peer);

/* ---- Tracing: stream_trace.c ---- */

typedef struct sw_stream_wait sw_stream_wait_t;

/* Around a wait on a stream. The first gives NULL, or something to pass to the second. */
sw_stream_wait_t *sw_stream_wait_begin(const sw_request_t *request, void *stream, bool own_streams);
void sw_stream_wait_end(sw_stream_wait_t *wait, const sw_request_t *request);
/* Write the waits that have ended. True if others remain. */
bool sw_stream_waits_poll(void);
void sw_stream_waits_close(void);
