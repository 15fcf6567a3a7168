#include "engine/cuda.h"

#include "engine/gpu_wait.h"
#include "engine/group.h"
#include "engine/inbox.h"
#include "engine/loss.h"
#include "engine/message.h"
#include "engine/peer.h"

#include <stdlib.h>

typedef struct piece {
    sw_list_t in_message; /* in a mirror, then in the engine's list until it is drained */
    sw_inbox_t *inbox;
    sw_slot_t slot;
} piece_t;

/* ---- Pieces ---- */

static void free_piece(piece_t *piece)
{
    sw_list_remove(&piece->in_message);
    sw_inbox_put(piece->inbox);
    free(piece);
}

static void tell_freed(const sw_inbox_t *inbox, const sw_slot_t *slot)
{
    sw_peer_tell(inbox->peer,
                 (sw_control_t){.type = SW_FRAME_FREED, .index = inbox->index, .slot = *slot});
}

bool sw_cuda_return_drained_pieces(void)
{
    SW_LIST_EACH (node, &sw_engine.landed_pieces) {
        piece_t *piece = SW_CONTAINER(node, piece_t, in_message);
        if (piece->inbox->peer->gone || sw_arena_is_free(&piece->inbox->arena, &piece->slot)) {
            tell_freed(piece->inbox, &piece->slot);
            free_piece(piece);
        }
    }
    return !sw_list_empty(&sw_engine.landed_pieces);
}

char *sw_cuda_piece_place(sw_peer_t *peer, const sw_control_t *frame)
{
    const sw_inbox_t *inbox = sw_inbox_of_piece(peer, frame);
    return inbox ? sw_arena_bytes(&inbox->arena, &frame->slot) : NULL;
}

bool sw_cuda_on_piece(sw_peer_t *peer, const sw_control_t *frame)
{
    sw_inbox_t *inbox = sw_inbox_of_piece(peer, frame);
    if (!inbox)
        return false;
    bool mirrored = sw_peer_is_remote(peer);
    if (mirrored)
        sw_arena_mark_filled(&inbox->arena, &frame->slot);
    sw_message_t *message = sw_message_find(peer, frame->subject);
    if (!message) {
        sw_arena_discard(&inbox->arena, &frame->slot);
        if (mirrored)
            tell_freed(inbox, &frame->slot);
        return true;
    }
    const sw_heading_t *heading = &message->heading;
    if (heading->memory != SW_MEMORY_CUDA ||
        frame->slot.size > heading->layout.size - message->arrived)
        return false;
    piece_t *piece = malloc(sizeof *piece);
    if (!piece) {
        sw_link_cut_off(&peer->link);
        return false;
    }
    *piece = (piece_t){.inbox = sw_inbox_hold(inbox), .slot = frame->slot};
    sw_list_append(&message->pieces, &piece->in_message);
    sw_group_count_bytes(heading,
                         mirrored                      ? SW_PATH_CUDA_TCP
                         : inbox->arena.in_host_memory ? SW_PATH_CUDA_HOST
                                                       : SW_PATH_CUDA_IPC,
                         frame->slot.size);
    sw_message_add_arrived(message, frame->slot.size);
    if (message->request)
        sw_cuda_activate(message->request);
    else if (message->given_back)
        sw_cuda_poll_soon();
    return true;
}

static piece_t *first_piece(const sw_message_t *message)
{
    return sw_list_empty(&message->pieces)
               ? NULL
               : SW_CONTAINER(message->pieces.next, piece_t, in_message);
}

/* Its slot is drained, or queued to be. A local sender sees that for itself. */
static void free_first_piece(sw_message_t *message)
{
    piece_t *piece = SW_CONTAINER(sw_list_pop(&message->pieces), piece_t, in_message);
    if (!sw_peer_is_remote(piece->inbox->peer) || piece->inbox->peer->gone) {
        free_piece(piece);
        return;
    }
    sw_list_append(&sw_engine.landed_pieces, &piece->in_message);
    sw_cuda_poll_soon();
}

void sw_cuda_discard_pieces(sw_message_t *message)
{
    for (const piece_t *piece; (piece = first_piece(message)); free_first_piece(message))
        sw_arena_discard(&piece->inbox->arena, &piece->slot);
}

bool sw_cuda_hold_pieces(sw_message_t *message)
{
    for (const piece_t *piece; (piece = first_piece(message)); free_first_piece(message)) {
        sw_arena_t *arena = &piece->inbox->arena;
        if (!sw_arena_is_filled(arena, &piece->slot) ||
            sw_inbox_attach(piece->inbox, message->gpu) != SW_OK)
            return false;
        int entered = sw_gpu_enter(message->gpu);
        sw_status_t status =
            sw_arena_drain(arena, message->gpu, &piece->slot, message->held + message->held_end,
                           message->gpu->side_stream);
        if (status == SW_OK)
            status = sw_cuda_finish_side_stream(message->gpu);
        sw_gpu_leave(entered);
        if (status != SW_OK) {
            sw_group_halt(message->heading.group, status);
            return false;
        }
        message->held_end += piece->slot.size;
    }
    return true;
}

/* ---- Copying out ---- */

/* Whether the piece can be copied out. Otherwise the request may have been freed. */
static bool can_drain(sw_request_t *request, const piece_t *piece)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    sw_status_t status = sw_inbox_attach(piece->inbox, transfer->gpu);
    if (status == SW_OK && !sw_arena_is_filled(&piece->inbox->arena, &piece->slot))
        status = sw_cuda_check_sender(request);
    if (status > SW_PENDING)
        sw_request_fail(request, status);
    else if (!transfer->inbox) /* it must stay mapped until the request's copies have finished */
        transfer->inbox = sw_inbox_hold(piece->inbox);
    return status == SW_OK;
}

/* True if the request has more pieces to come. Otherwise it may have been freed. */
static bool drain_first_piece(sw_request_t *request, void *stream)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    sw_message_t *message = request->receive.message;
    piece_t *piece = first_piece(message);
    sw_arena_t *arena = &piece->inbox->arena;
    sw_status_t status = SW_OK;
    if (!transfer->ready || transfer->copying)
        status = sw_cuda_follow(request, stream);
    if (status == SW_OK)
        status = sw_arena_drain(arena, transfer->gpu, &piece->slot, request->data + request->done,
                                stream);
    if (status == SW_OK)
        status = sw_cuda_record_copy(request, stream, piece->slot.size);
    if (status != SW_OK) {
        sw_cuda_fail_group(request, status);
        return false;
    }
    free_first_piece(message);
    if (request->done < request->layout.size)
        return true;
    sw_message_free(message, SW_FRAME_TAKEN);
    sw_cuda_mark_queued(request);
    return false;
}

void sw_cuda_receive_pieces(sw_request_t *request)
{
    sw_message_t *message = request->receive.message;
    if (!sw_cuda_deliver_held(request))
        return;
    for (const piece_t *piece; (piece = first_piece(message));) {
        if (!can_drain(request, piece) || !sw_arena_is_filled(&piece->inbox->arena, &piece->slot) ||
            !sw_cuda_is_ready(request) ||
            !drain_first_piece(request, request->cuda->gpu->side_stream))
            return;
    }
    if (message->flow == SW_FLOW_NONE && sw_cuda_is_ready(request))
        sw_message_stream(message);
}

/* What has landed in a mirror is there, so any stream may copy it without waiting for anyone. */
static void drain_landed_pieces(sw_request_t *request, void *stream)
{
    const piece_t *piece;
    int entered = sw_gpu_enter(request->cuda->gpu);
    do
        request->cuda->ready = false; /* the side stream must not queue behind the caller's work */
    while (drain_first_piece(request, stream) && (piece = first_piece(request->receive.message)) &&
           can_drain(request, piece));
    sw_gpu_leave(entered);
}

void sw_cuda_receive_on(sw_request_t *request, void *stream, int64_t timeout_ms)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    const sw_message_t *message = request->receive.message;
    const piece_t *piece =
        message && request->done >= message->held_end ? first_piece(message) : NULL;
    if (!piece || !can_drain(request, piece))
        return;
    if (sw_peer_is_remote(piece->inbox->peer)) {
        drain_landed_pieces(request, stream);
        return;
    }
    if (piece->slot.size != request->layout.size)
        return;
    if (!sw_arena_is_filled(&piece->inbox->arena, &piece->slot)) {
        transfer->awaited = piece->slot;
        if (sw_gpu_wait_begin(request, timeout_ms) != SW_OK) {
            transfer->awaited.size = 0; /* the poll copies it once it is there */
            return;
        }
    }
    int entered = sw_gpu_enter(transfer->gpu);
    drain_first_piece(request, stream);
    sw_gpu_leave(entered);
}

bool sw_cuda_awaits_sender(const sw_request_t *request)
{
    const sw_cuda_transfer_t *transfer = request->cuda;
    return transfer && transfer->awaited.size &&
           !sw_arena_was_filled(&transfer->inbox->arena, &transfer->awaited);
}

sw_status_t sw_cuda_check_sender(const sw_request_t *request)
{
    const sw_member_t *member = &request->group->members[request->rank];
    /* One that has only closed the group leaves its queued copies to run. */
    if (!member->peer->gone && member->presence != SW_MEMBER_ABORTED)
        return SW_OK;
    sw_error_set("rank %d %s before its GPU had produced the message", member->job_rank,
                 member->presence == SW_MEMBER_LEFT      ? "exited"
                 : member->presence == SW_MEMBER_ABORTED ? "aborted the group"
                                                         : "died");
    sw_loss_add_context(member);
    return SW_ERR_PEER_DIED;
}
