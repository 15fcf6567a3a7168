#include "engine/cuda.h"

#include "engine/gpu_wait.h"
#include "engine/group.h"
#include "engine/inbox.h"
#include "engine/liveness.h"
#include "engine/nccl_lane.h"
#include "engine/outbox.h"
#include "engine/overlap.h"
#include "engine/peer.h"
#include "engine/progress.h"

#include <stdlib.h>

/* The driver cannot wake us without stalling a stream, so we poll: often while a transfer needs us
 * to queue its next copy, seldom if only its end is left to see, and less as nothing moves. */
#define EAGER_POLL (30 * SW_US)
#define LAZY_POLL (500 * SW_US)
#define SLOWEST_POLL (5 * SW_MS)
enum { BACKOFF_DIVISOR = 16, BUSY_STREAMS_NOTED = 8 };

/* ---- Slow first steps ---- */

static bool has_gpu_bytes(const sw_request_t *request)
{
    return request->memory == SW_MEMORY_CUDA && request->layout.size > 0;
}

static sw_status_t open_gpu(void *request)
{
    return sw_gpu_open(((const sw_request_t *)request)->device);
}

sw_status_t sw_cuda_open_gpu(sw_request_t *request)
{
    if (!has_gpu_bytes(request) || sw_gpu_find(request->device))
        return SW_OK;
    SW_TRY(sw_engine_unlocked(open_gpu, request));
    return sw_group_usable(request->group);
}

/* NULL for a send to a peer that is gone, which fails as it starts. */
static sw_peer_t *staging_peer(const sw_request_t *request)
{
    if (request->kind != SW_SEND || request->lane || !has_gpu_bytes(request))
        return NULL;
    sw_peer_t *peer = request->group->members[request->rank].peer;
    return peer->gone ? NULL : peer;
}

sw_status_t sw_cuda_open_outbox(sw_request_t *request)
{
    sw_peer_t *peer = staging_peer(request);
    if (!peer || sw_outbox_find(peer, sw_gpu_find(request->device)))
        return SW_OK;
    SW_TRY(sw_outbox_open(peer, sw_gpu_find(request->device)));
    SW_TRY(sw_group_usable(request->group));
    return SW_PENDING;
}

sw_status_t sw_cuda_set_up(sw_request_t *request)
{
    SW_TRY(sw_cuda_open_gpu(request));
    sw_status_t status;
    while ((status = sw_cuda_open_outbox(request)) == SW_PENDING)
        continue;
    return status;
}

/* ---- A request's CUDA state ---- */

static sw_status_t attach(sw_request_t *request, sw_gpu_t *gpu)
{
    SW_TRY(sw_stream_refuse_capture(request->stream));
    sw_cuda_transfer_t *transfer = calloc(1, sizeof *transfer);
    if (!transfer)
        return SW_FAIL_MEMORY();
    transfer->request = request;
    transfer->gpu = gpu;
    transfer->stream = request->stream;
    sw_list_init(&transfer->in_engine);
    sw_list_init(&transfer->shipments);
    sw_list_init(&transfer->nccl.in_lane);
    request->cuda = transfer;
    sw_engine.cuda_transfers++;
    SW_TRY(sw_event_get(gpu, &transfer->event));
    /* A send records its event when it knows whether its copy goes first. */
    if (staging_peer(request)) {
        transfer->outbox = sw_outbox_hold(sw_outbox_find(staging_peer(request), gpu));
        return SW_OK;
    }
    return SW_CU(cuEventRecord, transfer->event->handle, transfer->stream);
}

sw_status_t sw_cuda_attach(sw_request_t *request)
{
    if (request->layout.size == 0)
        return SW_OK;
    sw_gpu_t *gpu = sw_gpu_find(request->device);
    int entered = sw_gpu_enter(gpu);
    sw_status_t status = attach(request, gpu);
    if (status != SW_OK)
        sw_request_unprepare(request);
    sw_gpu_leave(entered);
    return status;
}

void sw_cuda_detach(sw_request_t *request)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    request->cuda = NULL;
    sw_engine.cuda_transfers--;
    request->lane = NULL;
    sw_list_remove(&transfer->in_engine);
    sw_list_remove(&transfer->nccl.in_lane);
    sw_cuda_drop_shipments(transfer);
    if (transfer->event)
        sw_event_put(transfer->gpu, transfer->event);
    if (transfer->outbox)
        sw_outbox_put(transfer->outbox);
    if (transfer->inbox)
        sw_inbox_put(transfer->inbox);
    free(transfer);
}

bool sw_cuda_is_ready(sw_request_t *request)
{
    /* An error counts too: the copy that follows reports it. */
    sw_cuda_transfer_t *transfer = request->cuda;
    if (request->claim.blocker || transfer->paused)
        return false;
    transfer->ready = transfer->ready || sw_event_test(transfer->event) != SW_PENDING;
    return transfer->ready;
}

sw_status_t sw_cuda_follow(sw_request_t *request, void *stream)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    if (sw_stream_same(stream, transfer->stream))
        return SW_OK;
    return SW_CU(cuStreamWaitEvent, stream, transfer->event->handle, 0);
}

sw_status_t sw_cuda_record_copy(sw_request_t *request, void *stream, size_t size)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    transfer->copying = true;
    transfer->stream = stream;
    request->done += size;
    sw_engine.cuda_moved_at = transfer->recorded_at = sw_now();
    return SW_CU(cuEventRecord, transfer->event->handle, stream);
}

void sw_cuda_fail_group(sw_request_t *request, sw_status_t status)
{
    sw_request_withdraw(request, status);
    sw_cuda_mark_queued(request); /* it completes later, so our callers' pointers stay good */
    sw_group_halt(request->group, sw_request_failure(request));
}

/* ---- Polling ---- */

static bool needs_the_host(const sw_cuda_transfer_t *transfer)
{
    return !transfer->queued || !sw_list_empty(&transfer->shipments);
}

static void poll_within(int64_t delay)
{
    sw_engine.cuda_moved_at = sw_now();
    sw_engine_wake_by(SW_TIMER_CUDA, sw_engine.cuda_moved_at + delay);
}

void sw_cuda_poll_soon(void)
{
    poll_within(EAGER_POLL);
}

void sw_cuda_activate(sw_request_t *request)
{
    if (!sw_list_linked(&request->cuda->in_engine))
        sw_list_append(&sw_engine.cuda_requests, &request->cuda->in_engine);
    poll_within(needs_the_host(request->cuda) ? EAGER_POLL : LAZY_POLL);
    sw_engine.news |= sw_request_is_awaited(request);
}

void sw_cuda_mark_queued(sw_request_t *request)
{
    request->cuda->queued = true;
    sw_list_remove(&request->cuda->in_engine); /* keeps the list in the order of the events */
    sw_cuda_activate(request);
}

/* Fails the request if its frames will never be read. */
static bool frames_have_left(sw_request_t *request)
{
    sw_group_t *group = request->group;
    if (sw_list_empty(&request->cuda->shipments) &&
        sw_peer_has_written(group->members[request->rank].peer, request->cuda->frames_needed))
        return true;
    sw_status_t status = group->state == SW_GROUP_CLOSED
                             ? SW_FAIL(SW_ERR_CLOSED, "the group was closed before it had left")
                             : sw_liveness_check_member(group, request->rank);
    if (status != SW_OK)
        sw_request_withdraw(request, status);
    return status != SW_OK;
}

static void finish_if_copied(sw_request_t *request)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    sw_status_t status = transfer->copying ? sw_event_test(transfer->event) : SW_OK;
    if (status == SW_PENDING)
        return;
    transfer->copying = request->lane != NULL;
    if (status != SW_OK && request->failure == SW_OK)
        sw_cuda_fail_group(request, status);
    if (request->lane ? !sw_nccl_may_complete(request)
                      : request->failure == SW_OK && !frames_have_left(request))
        return;
    sw_engine.cuda_moved_at = sw_now();
    sw_request_complete(request);
}

void sw_cuda_advance(sw_request_t *request)
{
    if (sw_cuda_awaits_sender(request))
        return; /* the driver could add nothing, and may be blocked behind that stream */
    int entered = sw_gpu_enter(request->cuda->gpu);
    sw_cuda_ship(request->cuda);
    if (request->cuda->queued)
        finish_if_copied(request);
    else if (request->kind == SW_SEND)
        sw_cuda_send_pieces(request);
    else
        sw_cuda_receive_pieces(request);
    sw_gpu_leave(entered);
}

typedef struct poll {
    bool copies_to_queue;
    struct {
        const sw_gpu_t *gpu;
        void *stream;
    } busy[BUSY_STREAMS_NOTED];
    int busy_count;
} poll_t;

/* A host that runs ahead leaves many copies on one stream, and only the oldest is worth asking
 * about. */
static void poll_request(sw_request_t *request, poll_t *poll)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    if (needs_the_host(transfer)) {
        poll->copies_to_queue = true;
        sw_cuda_advance(request);
        return;
    }
    for (int i = 0; i < poll->busy_count; i++) {
        if (poll->busy[i].gpu == transfer->gpu &&
            sw_stream_same(poll->busy[i].stream, transfer->stream))
            return;
    }
    atomic_fetch_add(&request->references, 1);
    sw_cuda_advance(request);
    if (request->cuda && request->cuda->copying && request->failure == SW_OK &&
        poll->busy_count < BUSY_STREAMS_NOTED) {
        poll->busy[poll->busy_count].gpu = transfer->gpu;
        poll->busy[poll->busy_count++].stream = transfer->stream;
    }
    sw_request_release(request);
}

/* Visits each once, although a visit may complete any of them. */
static void poll_requests(poll_t *poll)
{
    sw_list_t unvisited;
    sw_list_init(&unvisited);
    sw_list_append_all(&unvisited, &sw_engine.cuda_requests);
    for (sw_list_t *node; (node = sw_list_pop(&unvisited));) {
        sw_list_append(&sw_engine.cuda_requests, node);
        poll_request(SW_CONTAINER(node, sw_cuda_transfer_t, in_engine)->request, poll);
    }
}

void sw_cuda_poll(int64_t now)
{
    poll_t poll = {.copies_to_queue = sw_cuda_poll_outboxes()};
    poll_requests(&poll);
    poll.copies_to_queue |= sw_cuda_return_drained_pieces();
    poll.copies_to_queue |= sw_cuda_poll_salvage();
    bool again = sw_nccl_poll();
    again |= sw_stream_waits_poll();
    again |= sw_chore_poll();
    if (!poll.copies_to_queue && !again && sw_list_empty(&sw_engine.cuda_requests))
        return;
    int64_t backoff = SW_MIN((now - sw_engine.cuda_moved_at) / BACKOFF_DIVISOR, SLOWEST_POLL);
    int64_t delay = SW_MAX(backoff, poll.copies_to_queue ? EAGER_POLL : LAZY_POLL);
    int64_t end = sw_now();
    sw_engine_wake_by(SW_TIMER_CUDA, end + SW_MAX(delay, end - now));
}

bool sw_cuda_has_copy_from_before(int64_t time)
{
    SW_LIST_EACH (node, &sw_engine.cuda_requests) {
        const sw_cuda_transfer_t *transfer = SW_CONTAINER(node, sw_cuda_transfer_t, in_engine);
        if (sw_request_is_up_to_gpu(transfer->request) && transfer->recorded_at < time)
            return true;
    }
    return false;
}

/* ---- Waiting on a stream ---- */

static sw_status_t on_gpu_of(sw_request_t *request, sw_status_t (*call)(sw_request_t *, void *),
                             void *stream)
{
    if (!request->cuda)
        return SW_OK;
    int entered = sw_gpu_enter(request->cuda->gpu);
    sw_status_t status = call(request, stream);
    sw_gpu_leave(entered);
    return status;
}

static sw_status_t refuse_capture(sw_request_t *request, void *stream)
{
    if (request->whole && request->stream != stream) /* its copy may go there */
        SW_TRY(sw_stream_refuse_capture(request->stream));
    return sw_stream_refuse_capture(stream);
}

sw_status_t sw_cuda_refuse_capture(sw_request_t *request, void *stream)
{
    return on_gpu_of(request, refuse_capture, stream);
}

bool sw_cuda_queue_on(sw_request_t *request, void *stream, int64_t timeout_ms)
{
    if (request->lane || (request->kind == SW_SEND && request->done > 0))
        return false; /* it waits for its envelope, or is going in pieces on the side stream */
    if (request->claim.blocker || request->cuda->paused)
        return false;
    atomic_fetch_add(&request->references, 1);
    if (request->kind == SW_SEND)
        sw_cuda_send_on(request, stream);
    else
        sw_cuda_receive_on(request, stream, timeout_ms);
    bool queued = request->cuda && request->cuda->queued && request->failure == SW_OK;
    sw_request_release(request);
    return queued;
}

sw_status_t sw_cuda_order_after(sw_request_t *request, void *stream, int64_t timeout_ms)
{
    if (request->lane && request->gpu_wait && request->failure == SW_OK &&
        !request->cuda->nccl.followed) {
        request->cuda->nccl.followed = true;
        sw_gpu_wait_restart(request, timeout_ms);
    }
    SW_TRY(on_gpu_of(request, sw_cuda_follow, stream));
    sw_overlap_on_stream_ordered(request);
    return SW_OK;
}
