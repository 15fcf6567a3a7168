#include "engine/cuda.h"

#include "device/pool.h"
#include "engine/group.h"
#include "engine/peer.h"
#include "engine/send.h"

#include <inttypes.h>
#include <stdlib.h>

/* An eighth of the arena is kept for transfers whose ends are both ready, so that unreceived
 * messages cannot hold them up. It takes two pieces, so that both GPUs can copy at once. */
enum { RESERVE_SHARE = 8, PIECES_IN_RESERVE = 2 };

/* Over TCP: the bytes of a piece, and how many may stand ahead of other frames in the backlog. */
enum { SHIPMENT_SIZE = 1 << 20, MOST_BACKLOG = 4 << 20 };

typedef struct shipment {
    sw_list_t node;
    sw_slot_t slot;
} shipment_t;

/* Our arena for one peer, on one of our GPUs. */
typedef struct sw_outbox {
    sw_list_t in_engine;
    sw_peer_t *peer;
    sw_gpu_t *gpu;
    int32_t index;
    bool shared; /* the peer has been sent its descriptors */
    int users;
    sw_arena_t arena;
    sw_pool_t general, reserve;
    sw_list_t waiting; /* unmatched sends that found no room, in order */
} outbox_t;

/* ---- Outboxes ---- */

static sw_status_t create_outbox(sw_peer_t *peer, sw_gpu_t *gpu, outbox_t **outbox_out)
{
    outbox_t *outbox = malloc(sizeof *outbox);
    if (!outbox)
        return SW_FAIL_MEMORY();
    *outbox = (outbox_t){.peer = peer, .gpu = gpu, .index = peer->outboxes_made++};
    const sw_settings_t *settings = &sw_engine.settings;
    bool on_gpu = !sw_peer_is_remote(peer) &&
                  (settings->cuda_ipc == SW_CHOICE_ON ||
                   (settings->cuda_ipc == SW_CHOICE_AUTO && sw_gpu_open_to_peers(gpu)));
    sw_status_t status = sw_arena_create(&outbox->arena, gpu, settings->cuda_staging, !on_gpu);
    if (status != SW_OK) {
        free(outbox);
        return SW_FAIL(status,
                       "cannot allocate %" PRIu64 " MiB of staging memory "
                       "(STAGEWIRE_CUDA_STAGING): %s",
                       settings->cuda_staging >> 20, sw_last_error());
    }
    uint32_t cells = (uint32_t)(outbox->arena.size / outbox->arena.cell_size);
    sw_pool_init(&outbox->reserve, &outbox->arena, 0, cells / RESERVE_SHARE);
    sw_pool_init(&outbox->general, &outbox->arena, cells / RESERVE_SHARE, cells);
    sw_list_init(&outbox->waiting);
    sw_list_append(&sw_engine.outboxes, &outbox->in_engine);
    *outbox_out = outbox;
    return SW_OK;
}

sw_status_t sw_outbox_get(sw_peer_t *peer, sw_gpu_t *gpu, outbox_t **outbox_out)
{
    outbox_t *found = NULL;
    SW_LIST_EACH (node, &sw_engine.outboxes) {
        outbox_t *outbox = SW_CONTAINER(node, outbox_t, in_engine);
        if (outbox->peer == peer && outbox->gpu == gpu)
            found = outbox;
    }
    if (!found)
        SW_TRY(create_outbox(peer, gpu, &found));
    found->users++;
    *outbox_out = found;
    return SW_OK;
}

static void release_if_idle(outbox_t *outbox)
{
    if (outbox->users > 0 || !outbox->peer->gone)
        return;
    sw_list_remove(&outbox->in_engine);
    sw_pool_close(&outbox->general);
    sw_pool_close(&outbox->reserve);
    sw_arena_close(&outbox->arena);
    free(outbox);
}

void sw_outbox_put(outbox_t *outbox)
{
    outbox->users--;
    release_if_idle(outbox);
}

void sw_outbox_release_idle(const sw_peer_t *peer)
{
    SW_LIST_EACH (node, &sw_engine.outboxes) {
        outbox_t *outbox = SW_CONTAINER(node, outbox_t, in_engine);
        if (outbox->peer == peer)
            release_if_idle(outbox);
    }
}

const char *sw_outbox_why_not_ipc(const sw_peer_t *peer)
{
    if (sw_engine.settings.cuda_ipc == SW_CHOICE_OFF)
        return "STAGEWIRE_CUDA_IPC is 0";
    SW_LIST_EACH (node, &sw_engine.outboxes) {
        const outbox_t *outbox = SW_CONTAINER(node, outbox_t, in_engine);
        if (outbox->peer == peer && outbox->arena.in_host_memory)
            return "some GPU has no peer access to the sender's";
    }
    return NULL;
}

static bool share(outbox_t *outbox)
{
    if (!outbox->shared && (sw_peer_is_remote(outbox->peer) ||
                            sw_shm_send_fds(&outbox->peer->link, outbox->arena.fds) == SW_OK)) {
        outbox->shared = true;
        sw_peer_tell(outbox->peer,
                     (sw_control_t){.type = SW_FRAME_ARENA,
                                    .flags = outbox->arena.in_host_memory ? SW_FLAG_HOST_MEMORY : 0,
                                    .index = outbox->index,
                                    .count = outbox->arena.size});
    }
    return outbox->shared;
}

/* ---- Staging ---- */

static bool take_slot(outbox_t *outbox, sw_pool_t *pool, size_t size, bool thorough,
                      sw_slot_t *slot_out)
{
    return share(outbox) && sw_pool_take(pool, size, thorough, slot_out);
}

static sw_status_t copy_into(sw_request_t *request, sw_pool_t *pool, const sw_slot_t *slot,
                             void *stream)
{
    outbox_t *outbox = request->cuda->outbox;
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
    outbox_t *outbox = request->cuda->outbox;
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

static sw_status_t start(sw_request_t *request)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    outbox_t *outbox = transfer->outbox;
    size_t size = request->layout.size;
    sw_slot_t slot;
    if (take_slot(outbox, &outbox->general, size, sw_list_empty(&outbox->waiting), &slot)) {
        SW_TRY(fill_slot(request, &outbox->general, &slot, transfer->stream));
        sw_request_begin(request);
        sw_send_announce(request, 0);
        on_staged(request, &slot);
        return SW_OK;
    }
    SW_TRY(SW_CU(cuEventRecord, transfer->event->handle, transfer->stream));
    sw_request_begin(request);
    sw_send_announce(request, SW_FLAG_URGED);
    if (size <= sw_pool_capacity(&outbox->general)) {
        sw_list_append(&outbox->waiting, &request->in_line);
        sw_cuda_poll_soon();
    }
    return SW_OK;
}

sw_status_t sw_cuda_start_send(sw_request_t *request)
{
    int entered = sw_gpu_enter(request->cuda->gpu);
    sw_status_t status = start(request);
    if (status != SW_OK)
        sw_cuda_detach(request);
    sw_gpu_leave(entered);
    return status;
}

void sw_cuda_on_clear(sw_request_t *request)
{
    sw_list_remove(&request->in_line);
    sw_cuda_activate(request);
    sw_cuda_advance(request);
}

void sw_cuda_send_pieces(sw_request_t *request)
{
    outbox_t *outbox = request->cuda->outbox;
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
    outbox_t *outbox = request->cuda->outbox;
    int entered = sw_gpu_enter(outbox->gpu);
    stage(request, &outbox->general, request->layout.size, false, stream);
    sw_gpu_leave(entered);
}

static void stage_waiting_sends(outbox_t *outbox)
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

bool sw_outbox_poll_all(void)
{
    bool waiting = false;
    /* A failure may release other outboxes, but never this one: the failed send still holds it. */
    for (sw_list_t *node = sw_engine.outboxes.next; node != &sw_engine.outboxes;
         node = node->next) {
        outbox_t *outbox = SW_CONTAINER(node, outbox_t, in_engine);
        if (!sw_list_empty(&outbox->waiting))
            stage_waiting_sends(outbox);
        waiting |= !sw_list_empty(&outbox->waiting);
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

bool sw_cuda_on_freed(const sw_peer_t *peer, const sw_control_t *frame)
{
    SW_LIST_EACH (node, &sw_engine.outboxes) {
        outbox_t *outbox = SW_CONTAINER(node, outbox_t, in_engine);
        if (outbox->peer == peer && outbox->index == frame->index &&
            sw_arena_holds(&outbox->arena, &frame->slot)) {
            sw_arena_discard(&outbox->arena, &frame->slot);
            if (outbox->users > 0)
                sw_cuda_poll_soon();
            return true;
        }
    }
    return false;
}
