#include "engine/request.h"

#include "engine/barrier.h"
#include "engine/compound.h"
#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/gpu_wait.h"
#include "engine/group.h"
#include "engine/liveness.h"
#include "engine/loss.h"
#include "engine/nccl_lane.h"
#include "engine/outside_wait.h"
#include "engine/overlap.h"
#include "engine/peer.h"
#include "engine/queue.h"
#include "engine/receive.h"
#include "engine/roll_call.h"
#include "engine/send.h"
#include "engine/wait.h"

#include <stdlib.h>
#include <string.h>

sw_request_t *sw_request_allocate(const sw_layout_t *layout)
{
    return malloc(sizeof(sw_request_t) + (size_t)layout->ndim * sizeof(int64_t));
}

void sw_request_init(sw_request_t *request, sw_request_kind_t kind, sw_group_t *group,
                     const sw_tensor_t *tensor, const sw_layout_t *layout, sw_route_t route)
{
    /* With a size that it cannot see, the compiler calls memset() and does not use `rep stos`,
     * which takes several times as long to start. */
    static volatile const size_t size = sizeof *request;
    memset(request, 0, size);
    atomic_init(&request->references, 1);
    atomic_init(&request->status, SW_PENDING);
    atomic_init(&request->source, SW_ANY_SOURCE);
    request->generation = sw_engine.generation;
    request->kind = kind;
    request->group = group;
    request->group_key = group->by_id.key[0];
    request->rank = route.rank;
    request->channel = route.channel;
    request->tag = route.tag;
    request->layout = sw_layout_copy(layout, request->shape);
    sw_list_init(&request->in_line);
    if (tensor) {
        request->data = tensor->data;
        request->memory = tensor->memory;
        request->device = tensor->device;
        request->stream = tensor->stream;
    }
}

sw_status_t sw_request_new(sw_request_kind_t kind, sw_group_t *group, const sw_tensor_t *tensor,
                           sw_route_t route, sw_request_t **request_out)
{
    sw_layout_t layout = {0};
    if (tensor)
        SW_TRY(sw_layout_of(tensor, &layout));
    sw_request_t *request = sw_request_allocate(&layout);
    if (!request)
        return SW_FAIL_MEMORY();
    sw_request_init(request, kind, group, tensor, &layout, route);
    *request_out = request;
    return SW_OK;
}

void sw_request_release(sw_request_t *request)
{
    /* The last holder sees every other holder's writes before it frees. */
    if (atomic_load_explicit(&request->references, memory_order_acquire) == 1 ||
        atomic_fetch_sub_explicit(&request->references, 1, memory_order_acq_rel) == 1) {
        if (request->kind == SW_COMPOUND)
            sw_compound_forget_received(request);
        if (request->owns_data)
            free(request->data);
        if (request->error)
            free(request->error);
        free(request);
    }
}

/* A receive needs the link too, since that is what shows the sender's death. */
sw_status_t sw_request_reach_peer(const sw_request_t *request)
{
    const sw_member_t *member = &request->group->members[request->rank];
    SW_TRY(sw_peer_dial(member->peer));
    if (!member->in_touch)
        sw_roll_call_member(request->group, request->rank);
    return SW_OK;
}

sw_status_t sw_request_prepare(sw_request_t *request)
{
    if (request->kind == SW_COLLECTIVE)
        return sw_liveness_check_leavers(request->group, request->group->collectives_entered + 1);
    if (request->rank != SW_ANY_SOURCE)
        SW_TRY(sw_request_reach_peer(request));
    SW_TRY(sw_overlap_claim(request));
    return request->memory == SW_MEMORY_CUDA ? sw_cuda_attach(request) : SW_OK;
}

void sw_request_unprepare(sw_request_t *request)
{
    if (request->claim.order)
        sw_overlap_release(request);
    if (request->cuda)
        sw_cuda_detach(request);
}

/* It is run elsewhere, and ended by its caller. */
static void start_collective(sw_request_t *request)
{
    sw_group_t *group = request->group;
    sw_request_begin(request);
    request->number = ++group->collectives_entered;
    sw_engine.posted_at = sw_now();
    memcpy(group->collective_name, request->collective_name, sizeof group->collective_name);
}

sw_status_t sw_request_start(sw_request_t *request)
{
    sw_status_t status = sw_overlap_order(request);
    if (status != SW_OK) {
        sw_request_unprepare(request);
        return status;
    }
    if (request->lane)
        sw_nccl_enlist(request);
    if (request->kind == SW_COLLECTIVE) {
        start_collective(request);
        return SW_OK;
    }
    if (request->kind == SW_SEND)
        status = sw_send_start(request);
    else if (request->kind == SW_RECEIVE)
        sw_receive_start(request);
    else
        sw_barrier_start(request);
    sw_engine_note_post();
    return status;
}

void sw_request_begin(sw_request_t *request)
{
    /* The caller does not have it yet, so the lock covers the count. */
    int references = atomic_load_explicit(&request->references, memory_order_relaxed);
    atomic_store_explicit(&request->references, references + 1, memory_order_relaxed);
    sw_group_track(request->group, request);
    sw_engine.open_requests++;
    sw_engine.open_receives += request->kind == SW_RECEIVE;
    if (sw_tracing())
        request->trace.posted_at = sw_now();
    if (sw_engine.setback != SW_OK)
        sw_loss_carry_on();
}

void sw_request_complete(sw_request_t *request)
{
    if (sw_tracing() && !(request->gpu_wait && request->kind == SW_COLLECTIVE))
        sw_trace_request(request);
    if (request->gpu_wait)
        sw_gpu_wait_end(request);
    if (request->outside_waiters)
        sw_outside_wait_on_completion(request);
    sw_wait_forget(request);
    sw_list_remove(&request->in_line);
    sw_request_unprepare(request);
    if (--sw_engine.open_requests == 0 && sw_engine.users == 0)
        sw_engine_stop_soon_if_unused();
    if (request->kind == SW_RECEIVE) {
        sw_engine.open_receives--;
        sw_engine.eager_receives -= request->receive.eager;
    }
    sw_engine.news |= sw_request_is_awaited(request) || request->group->state == SW_GROUP_CLOSING;
    sw_group_untrack(request->group, request);
    request->group = NULL;
    /* Pairs with sw_request_outcome(): the data and the error are written before this shows. */
    atomic_store_explicit(&request->status, request->failure, memory_order_release);
    if (request->whole)
        sw_compound_on_part_complete(request);
    if (request->queue)
        sw_queue_on_completion(request);
    if (request->callback)
        sw_list_append(&sw_engine.callbacks, &request->in_line); /* with the engine's reference */
    else
        sw_request_release(request);
}

void sw_request_record_failure(sw_request_t *request, sw_status_t status)
{
    if (request->failure == SW_OK) {
        request->failure = status;
        request->error = strdup(sw_last_error());
        request->lost_rank = sw_loss_first_rank(request->group, request->rank);
    }
}

void sw_request_withdraw(sw_request_t *request, sw_status_t status)
{
    sw_error_set("%s could not %s: %s", sw_group_self_text(request->group).chars,
                 sw_request_text(request).chars, sw_last_error());
    sw_request_record_failure(request, status);
    if (status != SW_ERR_CLOSED)
        sw_loss_note_setback(status);
    if (request->whole)
        sw_compound_on_part_failure(request);
    if (request->kind == SW_SEND)
        sw_send_withdraw(request);
    else if (request->kind == SW_RECEIVE)
        sw_receive_withdraw(request);
    if (request->lane)
        sw_nccl_on_failure(request);
}

void sw_request_fail(sw_request_t *request, sw_status_t status)
{
    sw_request_withdraw(request, status);
    if (request->cuda && request->cuda->copying)
        sw_cuda_mark_queued(request);
    else
        sw_request_complete(request);
}

void sw_request_make_eager(sw_request_t *request)
{
    if (request->kind == SW_RECEIVE && request->group && !request->receive.eager) {
        request->receive.eager = true;
        sw_engine.eager_receives++;
    }
}

bool sw_request_is_moving(const sw_request_t *request)
{
    if (request->claim.blocker)
        return false;
    if (request->kind == SW_RECEIVE)
        return request->receive.message || sw_request_is_queued(request);
    return request->kind == SW_SEND && !request->lane && !request->opening_lane &&
           !sw_send_lacks_budget(request);
}

bool sw_request_is_up_to_gpu(const sw_request_t *request)
{
    return request->cuda && request->cuda->queued && request->cuda->copying && !request->lane &&
           !sw_cuda_awaits_sender(request);
}

sw_status_t sw_request_failure(const sw_request_t *request)
{
    sw_loss_blame(request->lost_rank);
    return SW_FAIL(request->failure, "%s",
                   request->error ? request->error : sw_status_text(request->failure));
}

sw_status_t sw_request_outcome(const sw_request_t *request)
{
    /* Pairs with sw_request_complete(). */
    sw_status_t status = atomic_load_explicit(&request->status, memory_order_acquire);
    return status > SW_PENDING ? sw_request_failure(request) : status;
}

void sw_request_run_callback(sw_request_t *request)
{
    request->callback(request, sw_request_outcome(request), request->callback_context);
    sw_request_release(request);
}

sw_status_t sw_request_set_callback(sw_request_t *request, sw_callback_t callback, void *context)
{
    if (request->callback)
        return SW_FAIL(SW_ERR_INVALID, "the request already has a callback");
    request->callback = callback;
    request->callback_context = context;
    sw_request_make_eager(request);
    if (!request->group) {
        atomic_fetch_add(&request->references, 1);
        sw_list_append(&sw_engine.callbacks, &request->in_line);
    }
    return SW_OK;
}
