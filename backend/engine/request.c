#include "engine/request.h"

#include "engine/barrier.h"
#include "engine/cuda.h"
#include "engine/group.h"
#include "engine/progress.h"
#include "engine/queue.h"
#include "engine/receive.h"
#include "engine/send.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

sw_request_t *sw_request_new(sw_request_kind_t kind, sw_group_t *group, const sw_tensor_t *tensor,
                             const sw_layout_t *layout, int rank, int64_t tag)
{
    sw_request_t *request =
        malloc(sizeof *request + (tensor ? (size_t)layout->ndim * sizeof *request->shape : 0));
    if (!request)
        return NULL;
    memset(request, 0, sizeof *request);
    atomic_init(&request->references, 1);
    atomic_init(&request->status, SW_PENDING);
    atomic_init(&request->source, SW_ANY_SOURCE);
    request->generation = sw_engine.generation;
    request->kind = kind;
    request->group = group;
    request->rank = rank;
    request->tag = tag;
    sw_list_init(&request->in_line);
    if (tensor) {
        request->layout = sw_layout_copy(layout, request->shape);
        request->data = tensor->data;
        request->memory = tensor->memory;
    }
    return request;
}

void sw_request_release(sw_request_t *request)
{
    /* The last holder sees every other holder's writes before it frees. */
    if (atomic_fetch_sub_explicit(&request->references, 1, memory_order_acq_rel) == 1) {
        free(request->error);
        free(request);
    }
}

void sw_request_begin(sw_request_t *request)
{
    atomic_store_explicit(&request->references, 2, memory_order_relaxed); /* not shared yet */
    sw_group_track(request->group, request);
    sw_engine.open_receives += request->kind == SW_RECEIVE;
}

void sw_request_complete(sw_request_t *request)
{
    sw_list_remove(&request->in_line);
    if (request->cuda)
        sw_cuda_detach(request);
    sw_engine.open_receives -= request->kind == SW_RECEIVE;
    sw_engine.news |= request->waiters > 0 || request->group->state == SW_GROUP_CLOSING;
    sw_group_untrack(request->group, request);
    request->group = NULL;
    /* Pairs with sw_request_outcome(): the data and the error are written before this shows. */
    atomic_store_explicit(&request->status, request->failure, memory_order_release);
    if (request->queue)
        sw_queue_on_completion(request);
    if (request->callback)
        sw_list_append(&sw_engine.callbacks, &request->in_line); /* with the engine's reference */
    else
        sw_request_release(request);
}

void sw_request_withdraw(sw_request_t *request, sw_status_t status)
{
    sw_error_set("%s could not %s: %s", sw_group_self_text(request->group).chars,
                 sw_request_text(request).chars, sw_last_error());
    request->failure = status;
    request->error = strdup(sw_last_error());
    if (request->kind == SW_SEND)
        sw_send_withdraw(request);
    else if (request->kind == SW_RECEIVE)
        sw_receive_withdraw(request);
}

void sw_request_fail(sw_request_t *request, sw_status_t status)
{
    sw_request_withdraw(request, status);
    if (request->cuda && request->cuda->copying)
        sw_cuda_mark_queued(request);
    else
        sw_request_complete(request);
}

sw_status_t sw_request_failure(const sw_request_t *request)
{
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
    if (!request->group) {
        atomic_fetch_add(&request->references, 1);
        sw_list_append(&sw_engine.callbacks, &request->in_line);
    }
    return SW_OK;
}

/* ---- Describing ---- */

sw_text_t sw_request_text(const sw_request_t *request)
{
    sw_text_t text = {""};
    if (request->kind == SW_BARRIER) {
        sw_text_append(&text, "pass a barrier");
        return text;
    }
    bool sending = request->kind == SW_SEND;
    sw_text_append(&text, "%s %s%s %s ", sending ? "send" : "receive",
                   request->memory == SW_MEMORY_CUDA ? "CUDA " : "",
                   sw_layout_text(&request->layout).chars, sending ? "to" : "from");
    if (request->rank == SW_ANY_SOURCE)
        sw_text_append(&text, "any rank");
    else
        sw_text_append(&text, "rank %d", request->group->members[request->rank].job_rank);
    sw_text_append(&text, " with tag %" PRId64, request->tag);
    return text;
}

void sw_request_explain_timeout(sw_request_t *request, int64_t timeout_ms)
{
    sw_text_t text = sw_group_self_text(request->group);
    sw_text_append(&text, " timed out after %g s waiting to %s", (double)timeout_ms / 1000,
                   sw_request_text(request).chars);
    if (request->cuda && request->cuda->queued)
        sw_text_append(&text, ": the copy is queued on the GPU, behind unfinished work");
    else if (request->kind == SW_SEND)
        sw_send_explain(request, &text);
    else if (request->kind == SW_RECEIVE)
        sw_receive_explain(request, &text);
    else
        sw_barrier_explain(request, &text);
    sw_error_set("%s", text.chars);
}

/* ---- Waiting ---- */

static bool is_complete(void *argument)
{
    sw_request_t *request = argument;
    if (request->cuda && request->cuda->queued)
        sw_cuda_advance(request); /* sooner than the next poll would */
    return !request->group;
}

sw_status_t sw_request_poll(sw_request_t *request)
{
    if (request->group) {
        sw_send_hurry(request);
        sw_progress_step();
        is_complete(request);
    }
    return sw_request_outcome(request);
}

typedef struct stream_wait {
    sw_request_t *request;
    void *stream;
} stream_wait_t;

static bool is_queued(void *argument)
{
    stream_wait_t *wait = argument;
    sw_request_t *request = wait->request;
    if (request->cuda && !request->cuda->queued)
        sw_cuda_queue_on(request, wait->stream);
    return !request->cuda || request->cuda->queued;
}

sw_status_t sw_request_await(sw_request_t *request, void *const *stream, int64_t timeout_ms)
{
    bool on_stream = stream && request->cuda;
    if (on_stream)
        SW_TRY(sw_cuda_begin_wait(request, *stream));
    sw_send_hurry(request);
    int64_t deadline = sw_deadline(timeout_ms);
    request->waiters++;
    sw_status_t status =
        on_stream ? sw_progress_until(is_queued, &(stream_wait_t){request, *stream}, deadline)
                  : sw_progress_until(is_complete, request, deadline);
    if (status == SW_ERR_TIMEOUT) {
        sw_request_explain_timeout(request, timeout_ms);
        if (!request->group) /* a roll call takes a moment */
            status = SW_OK;
    }
    request->waiters--;
    SW_TRY(status);
    if (request->failure != SW_OK)
        return sw_request_failure(request);
    return on_stream && request->cuda ? sw_cuda_order_after(request, *stream) : SW_OK;
}
