#include "engine/cuda.h"

#include "engine/group.h"
#include "engine/outbox.h"
#include "engine/peer.h"
#include "engine/send.h"

#include <stdlib.h>

/* So that both GPUs can copy at once. */
enum { PIECES_IN_RESERVE = 2 };

/* Over TCP: the bytes of a piece, and how many may stand ahead of other frames in the backlog. */
enum { SHIPMENT_SIZE = 1 << 20, MOST_BACKLOG = 4 << 20 };

typedef struct shipment {
    sw_list_t node;
    sw_slot_t slot;
} shipment_t;

/* ---- Staging ---- */

static bool take_slot(sw_outbox_t *outbox, sw_pool_t *pool, size_t size, bool thorough,
                      sw_slot_t *slot_out)
{
    return sw_outbox_share(outbox) && sw_pool_take(pool, size, thorough, slot_out);
}

static sw_status_t copy_into(sw_request_t *request, sw_pool_t *pool, const sw_slot_t *slot,
                             void *stream)
{
    sw_outbox_t *outbox = request->cuda->outbox;
    sw_status_t status =
        sw_arena_fill(&outbox->arena, outbox->gpu, slot, request->data + request->done, stream);
    if (status == SW_OK)
        return sw_cuda_record_copy(request, stream, slot->size);
    sw_pool_undo(pool);
    return status;
}

static sw_status_t fill_shipments(sw_request_t *request, sw_pool_t *pool, sw_slot_t rest,
                                  void *stream)
{
    size_t cell_size = pool->arena->cell_size,
           most = SW_MAX(1, SHIPMENT_SIZE / cell_size) * cell_size;
    for (bool more = true; more;) {
        shipment_t *shipment = malloc(sizeof *shipment);
        if (!shipment) {
            sw_pool_undo(pool);
            return SW_FAIL_MEMORY();
        }
        shipment->slot = (sw_slot_t){rest.cell, rest.sequence, SW_MIN(most, rest.size)};
        more = rest.size > most;
        sw_status_t status = copy_into(request, pool, &shipment->slot, stream);
        if (status != SW_OK) {
            free(shipment);
            return status;
        }
        sw_list_append(&request->cuda->shipments, &shipment->node);
        if (more && !sw_pool_split(pool, most, &rest))
            return SW_FAIL_MEMORY();
    }
    return SW_OK;
}

static sw_status_t fill_slot(sw_request_t *request, sw_pool_t *pool, const sw_slot_t *slot,
                             void *stream)
{
    return sw_peer_is_remote(request->cuda->outbox->peer)
               ? fill_shipments(request, pool, *slot, stream)
               : copy_into(request, pool, slot, stream);
}

static void post_piece(sw_request_t *request, const sw_slot_t *slot)
{
    sw_outbox_t *outbox = request->cuda->outbox;
    sw_control_t head = {.type = SW_FRAME_PIECE,
                         .index = outbox->index,
                         .subject = request->send.by_id.key[0],
                         .slot = *slot};
    sw_frame_t frame = {.head = &head, .head_size = sizeof head};
    if (sw_peer_is_remote(outbox->peer))
        frame = (sw_frame_t){&head, sizeof head, sw_arena_bytes(&outbox->arena, slot), slot->size,
                             SW_LINK_BULK};
    sw_peer_post(outbox->peer, &frame, NULL);
    request->cuda->frames_needed = outbox->peer->frames_posted;
}

static void on_staged(sw_request_t *request, const sw_slot_t *slot)
{
    if (sw_peer_is_remote(request->cuda->outbox->peer))
        sw_cuda_poll_soon();
    else
        post_piece(request, slot);
    if (request->done == request->layout.size) {
        sw_send_retract(request);
        sw_cuda_mark_queued(request);
    }
}

/* For a send that has been announced. False if there was no room, or it has failed. */
static bool stage(sw_request_t *request, sw_pool_t *pool, size_t size, bool thorough, void *stream)
{
    sw_slot_t slot;
    if (!take_slot(request->cuda->outbox, pool, size, thorough, &slot))
        return false;
    sw_status_t status = request->cuda->ready ? SW_OK : sw_cuda_follow(request, stream);
    if (status == SW_OK)
        status = fill_slot(request, pool, &slot, stream);
    if (status == SW_OK)
        on_staged(request, &slot);
    else
        sw_cuda_fail_group(request, status);
    return status == SW_OK;
}

static void await_room(sw_request_t *request)
{
    sw_outbox_t *outbox = request->cuda->outbox;
    if (request->layout.size <= sw_pool_capacity(&outbox->general))
        sw_list_append(&outbox->waiting, &request->in_line);
    sw_cuda_poll_soon();
}

static sw_status_t start(sw_request_t *request)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    sw_outbox_t *outbox = transfer->outbox;
    size_t size = request->layout.size;
    sw_slot_t slot;
    if (!request->claim.blocker &&
        take_slot(outbox, &outbox->general, size, sw_list_empty(&outbox->waiting), &slot)) {
        SW_TRY(fill_slot(request, &outbox->general, &slot, transfer->stream));
        sw_request_begin(request);
        sw_send_announce(request, 0);
        on_staged(request, &slot);
        return SW_OK;
    }
    SW_TRY(SW_CU(cuEventRecord, transfer->event->handle, transfer->stream));
    sw_request_begin(request);
    sw_send_announce(request, SW_FLAG_URGED);
    if (!request->claim.blocker)
        await_room(request);
    return SW_OK;
}

sw_status_t sw_cuda_start_send(sw_request_t *request)
{
    int entered = sw_gpu_enter(request->cuda->gpu);
    sw_status_t status = start(request);
    if (status != SW_OK)
        sw_request_unprepare(request);
    sw_gpu_leave(entered);
    return status;
}

void sw_cuda_unblock_send(sw_request_t *request)
{
    bool cleared = sw_list_linked(&request->cuda->in_engine);
    if (cleared)
        sw_cuda_poll_soon();
    else
        await_room(request);
}

void sw_cuda_on_clear(sw_request_t *request)
{
    sw_list_remove(&request->in_line);
    sw_cuda_activate(request);
    sw_cuda_advance(request);
}

void sw_cuda_send_pieces(sw_request_t *request)
{
    sw_outbox_t *outbox = request->cuda->outbox;
    if (!sw_cuda_is_ready(request))
        return;
    size_t most = sw_pool_capacity(&outbox->reserve) / PIECES_IN_RESERVE;
    most -= most % outbox->arena.cell_size;
    for (bool staged = true; staged && !request->cuda->queued;) {
        size_t size = SW_MIN(most, request->layout.size - request->done);
        staged = stage(request, &outbox->reserve, size, true, outbox->gpu->side_stream) ||
                 (!request->cuda->queued &&
                  stage(request, &outbox->general, size, false, outbox->gpu->side_stream));
    }
}

void sw_cuda_send_on(sw_request_t *request, void *stream)
{
    sw_outbox_t *outbox = request->cuda->outbox;
    int entered = sw_gpu_enter(outbox->gpu);
    stage(request, &outbox->general, request->layout.size, false, stream);
    sw_gpu_leave(entered);
}

static void stage_waiting_sends(sw_outbox_t *outbox)
{
    int entered = sw_gpu_enter(outbox->gpu);
    while (!sw_list_empty(&outbox->waiting)) {
        sw_request_t *request = SW_CONTAINER(outbox->waiting.next, sw_request_t, in_line);
        sw_engine.news |=
            sw_request_is_awaited(request); /* its caller need not wait until it is ready */
        if (!sw_cuda_is_ready(request) ||
            !stage(request, &outbox->general, request->layout.size, true, outbox->gpu->side_stream))
            break;
    }
    sw_gpu_leave(entered);
}

bool sw_cuda_poll_outboxes(void)
{
    bool waiting = false;
    SW_LIST_EACH (node, &sw_engine.outboxes) {
        sw_outbox_t *outbox = SW_CONTAINER(node, sw_outbox_t, in_engine);
        if (!sw_list_empty(&outbox->waiting))
            stage_waiting_sends(outbox);
        waiting |= !sw_list_empty(&outbox->waiting);
        waiting |= outbox->state == SW_OUTBOX_OFFERED && !sw_outbox_share(outbox);
    }
    return waiting;
}

/* ---- Shipping to another host ---- */

void sw_cuda_ship(sw_cuda_transfer_t *transfer)
{
    size_t shipped = 0;
    while (!sw_list_empty(&transfer->shipments) && shipped < MOST_BACKLOG &&
           transfer->outbox->peer->backlog_bytes < MOST_BACKLOG && !transfer->outbox->peer->gone) {
        const sw_slot_t *slot = &SW_CONTAINER(transfer->shipments.next, shipment_t, node)->slot;
        if (!sw_arena_is_filled(&transfer->outbox->arena, slot))
            return;
        post_piece(transfer->request, slot);
        shipped += slot->size;
        sw_engine.cuda_moved_at = sw_now();
        free(SW_CONTAINER(sw_list_pop(&transfer->shipments), shipment_t, node));
    }
}

void sw_cuda_drop_shipments(sw_cuda_transfer_t *transfer)
{
    for (sw_list_t *node; (node = sw_list_pop(&transfer->shipments));) {
        shipment_t *shipment = SW_CONTAINER(node, shipment_t, node);
        sw_arena_discard(&transfer->outbox->arena, &shipment->slot);
        free(shipment);
    }
}
