#include "engine/cuda.h"

#include "engine/group.h"
#include "engine/message.h"
#include "engine/peer.h"
#include "engine/progress.h"

#include <stdlib.h>

/* A peer has an arena for each of its GPUs. */
enum { MOST_INBOXES = 256 };

/* A peer's arena as we read it, or our mirror of a remote peer's. */
typedef struct sw_inbox {
    sw_list_t in_peer;
    sw_peer_t *peer;
    int32_t index;
    int users;
    sw_arena_t arena;
    sw_sentry_t sentry;
} inbox_t;

typedef struct piece {
    sw_list_t in_message; /* in a mirror, then in the engine's list until it is drained */
    inbox_t *inbox;
    sw_slot_t slot;
} piece_t;

/* ---- Inboxes ---- */

static inbox_t *find_inbox(sw_peer_t *peer, int32_t index)
{
    SW_LIST_EACH (node, &peer->inboxes) {
        inbox_t *inbox = SW_CONTAINER(node, inbox_t, in_peer);
        if (inbox->index == index)
            return inbox;
    }
    return NULL;
}

static sw_status_t open_inbox(inbox_t *inbox, const sw_control_t *frame)
{
    sw_link_t *link = &inbox->peer->link;
    if (sw_link_is_tcp(link))
        return sw_arena_mirror(&inbox->arena, frame->count);
    int fds[SW_PACKET_FDS];
    sw_shm_take_fds(link, fds);
    sw_progress_kick();
    SW_TRY(sw_arena_adopt(&inbox->arena, fds, frame->count, frame->flags & SW_FLAG_HOST_MEMORY));
    sw_status_t status = sw_sentry_start(&inbox->sentry, link->shm.in_socket, link->shm.pidfd);
    if (status != SW_OK)
        sw_arena_close(&inbox->arena);
    return status;
}

bool sw_cuda_on_arena(sw_peer_t *peer, const sw_control_t *frame)
{
    if (frame->count > SW_MAX_STAGING || frame->index < 0 || frame->index >= MOST_INBOXES ||
        find_inbox(peer, frame->index))
        return false;
    inbox_t *inbox = malloc(sizeof *inbox);
    if (inbox)
        *inbox = (inbox_t){.peer = peer, .index = frame->index};
    if (inbox && open_inbox(inbox, frame) == SW_OK) {
        sw_list_append(&peer->inboxes, &inbox->in_peer);
        return true;
    }
    free(inbox);
    sw_link_cut_off(&peer->link);
    return false;
}

static void release_if_idle(inbox_t *inbox)
{
    if (inbox->users > 0 || !inbox->peer->gone)
        return;
    sw_list_remove(&inbox->in_peer);
    if (!sw_peer_is_remote(inbox->peer))
        sw_sentry_stop(&inbox->sentry);
    sw_arena_close(&inbox->arena);
    free(inbox);
}

static void put_inbox(inbox_t *inbox)
{
    inbox->users--;
    release_if_idle(inbox);
}

void sw_inbox_detach(sw_cuda_transfer_t *transfer)
{
    if (transfer->watch.arena)
        sw_sentry_unwatch(&transfer->inbox->sentry, &transfer->watch);
    put_inbox(transfer->inbox);
}

static void free_piece(piece_t *piece)
{
    sw_list_remove(&piece->in_message);
    put_inbox(piece->inbox);
    free(piece);
}

void sw_inbox_release_idle(sw_peer_t *peer)
{
    sw_inbox_poll_all();
    SW_LIST_EACH (node, &peer->inboxes)
        release_if_idle(SW_CONTAINER(node, inbox_t, in_peer));
}

/* ---- Pieces ---- */

static void tell_freed(const inbox_t *inbox, const sw_slot_t *slot)
{
    sw_peer_tell(inbox->peer,
                 (sw_control_t){.type = SW_FRAME_FREED, .index = inbox->index, .slot = *slot});
}

bool sw_inbox_poll_all(void)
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
    const inbox_t *inbox = find_inbox(peer, frame->index);
    if (!inbox || !sw_arena_holds(&inbox->arena, &frame->slot))
        return NULL;
    return sw_arena_bytes(&inbox->arena, &frame->slot);
}

bool sw_cuda_on_piece(sw_peer_t *peer, const sw_control_t *frame)
{
    inbox_t *inbox = find_inbox(peer, frame->index);
    if (!inbox || !sw_arena_holds(&inbox->arena, &frame->slot))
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
    *piece = (piece_t){.inbox = inbox, .slot = frame->slot};
    inbox->users++;
    sw_list_append(&message->pieces, &piece->in_message);
    sw_group_count_bytes(heading,
                         mirrored                      ? SW_PATH_CUDA_TCP
                         : inbox->arena.in_host_memory ? SW_PATH_CUDA_HOST
                                                       : SW_PATH_CUDA_IPC,
                         frame->slot.size);
    sw_message_add_arrived(message, frame->slot.size);
    if (message->request)
        sw_cuda_activate(message->request);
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

/* ---- Copying out ---- */

/* The arena must stay mapped until the request's copies have finished. */
static void hold_inbox(sw_cuda_transfer_t *transfer, inbox_t *inbox)
{
    if (!transfer->inbox) {
        transfer->inbox = inbox;
        inbox->users++;
    }
}

/* True if the request has more pieces to come. Otherwise it may have been freed. */
static bool drain_first_piece(sw_request_t *request, void *stream)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    sw_message_t *message = request->receive.message;
    piece_t *piece = first_piece(message);
    sw_arena_t *arena = &piece->inbox->arena;
    hold_inbox(transfer, piece->inbox);
    sw_status_t status = sw_arena_attach(arena, transfer->gpu);
    if (status != SW_OK) {
        sw_request_fail(request,
                        SW_FAIL(status,
                                "cannot map the sender's staging memory (%s). If "
                                "the two GPUs have no peer access, set STAGEWIRE_CUDA_IPC=0",
                                sw_last_error()));
        return false;
    }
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
    for (const piece_t *piece; (piece = first_piece(message));) {
        if (!sw_arena_is_filled(&piece->inbox->arena, &piece->slot)) {
            if (message->heading.peer->gone)
                sw_request_fail(request, sw_cuda_blame_sender(request, ""));
            return;
        }
        if (!sw_cuda_is_ready(request) ||
            !drain_first_piece(request, request->cuda->gpu->side_stream))
            return;
    }
    if (message->flow == SW_FLOW_NONE && sw_cuda_is_ready(request))
        sw_message_stream(message);
}

/* What has landed in a mirror is there, so any stream may copy it without waiting for anyone. */
static void drain_landed_pieces(sw_request_t *request, void *stream)
{
    int entered = sw_gpu_enter(request->cuda->gpu);
    do
        request->cuda->ready = false; /* the side stream must not queue behind the caller's work */
    while (drain_first_piece(request, stream) && first_piece(request->receive.message));
    sw_gpu_leave(entered);
}

void sw_cuda_receive_on(sw_request_t *request, void *stream)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    const piece_t *piece = request->receive.message ? first_piece(request->receive.message) : NULL;
    if (piece && sw_peer_is_remote(piece->inbox->peer)) {
        drain_landed_pieces(request, stream);
        return;
    }
    if (!piece || piece->slot.size != request->layout.size)
        return;
    inbox_t *inbox = piece->inbox;
    if (!sw_arena_is_filled(&inbox->arena, &piece->slot)) {
        hold_inbox(transfer, inbox);
        transfer->watch.arena = &inbox->arena;
        transfer->watch.slot = piece->slot;
        sw_sentry_watch(&inbox->sentry, &transfer->watch);
        if (inbox->peer->gone || atomic_load(&transfer->watch.forced)) {
            sw_request_fail(request, sw_cuda_blame_sender(request, ""));
            return;
        }
    }
    int entered = sw_gpu_enter(transfer->gpu);
    drain_first_piece(request, stream);
    sw_gpu_leave(entered);
}
