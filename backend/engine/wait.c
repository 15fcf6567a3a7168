#include "engine/wait.h"

#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/progress.h"
#include "engine/send.h"

/* Calls `visit` for the request, or for each part of a compound, until one fails. */
static sw_status_t each_transfer(sw_request_t *request,
                                 sw_status_t (*visit)(sw_request_t *transfer, void *stream),
                                 void *stream)
{
    if (request->kind != SW_COMPOUND)
        return visit(request, stream);
    SW_LIST_EACH (node, &request->compound.parts) {
        sw_request_t *part = SW_CONTAINER(node, sw_request_t, in_whole);
        SW_TRY(visit(part, stream == SW_OWN_STREAMS ? part->stream : stream));
    }
    return SW_OK;
}

static sw_status_t hurry(sw_request_t *transfer, void *unused)
{
    (void)unused;
    sw_send_hurry(transfer);
    return SW_OK;
}

void sw_request_hurry(sw_request_t *request)
{
    each_transfer(request, hurry, NULL);
}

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
        /* Hurrying a compound takes time for each part, so it is done once. */
        if (!request->polled)
            sw_request_hurry(request);
        request->polled = true;
        sw_progress_step();
        is_complete(request);
    }
    return sw_request_outcome(request);
}

/* ---- Waiting on a stream ---- */

typedef struct stream_wait {
    sw_request_t *request;
    void *stream;
} stream_wait_t;

/* SW_PENDING unless the transfer is a CUDA copy that is now queued. It may have been freed then. */
static sw_status_t queue_copy(sw_request_t *transfer, void *stream)
{
    if (!transfer->cuda)
        return SW_PENDING;
    /* A compound's parts may be on several GPUs, and a copy needs a stream of its own GPU. */
    return transfer->cuda->queued ||
                   sw_cuda_queue_on(transfer, transfer->whole ? transfer->stream : stream)
               ? SW_OK
               : SW_PENDING;
}

static bool is_queued(void *argument)
{
    const stream_wait_t *wait = argument;
    sw_request_t *request = wait->request;
    bool held = request->kind == SW_COMPOUND && request->compound.holds > 0;
    return (each_transfer(request, queue_copy, wait->stream) == SW_OK && !held) || !request->group;
}

sw_status_t sw_request_await(sw_request_t *request, void *const *stream, int64_t timeout_ms)
{
    bool on_stream = stream && (request->cuda || request->kind == SW_COMPOUND);
    if (on_stream) {
        sw_cuda_notice_forced_waits();
        SW_TRY(each_transfer(request, sw_cuda_refuse_capture, *stream));
    }
    sw_request_hurry(request);
    int64_t deadline = sw_deadline(timeout_ms);
    request->waiters++;
    int64_t began_at = sw_tracing() && request->group ? sw_now() : 0;
    sw_status_t status =
        on_stream ? sw_progress_until(is_queued, &(stream_wait_t){request, *stream}, deadline)
                  : sw_progress_until(is_complete, request, deadline);
    if (status == SW_ERR_TIMEOUT) {
        sw_request_explain_timeout(request, timeout_ms);
        if (!request->group) /* a roll call takes a moment */
            status = SW_OK;
    }
    request->waiters--;
    if (began_at && sw_tracing())
        sw_trace_wait(request, began_at);
    SW_TRY(status);
    /* Also after a failure: the caller may reuse the memory on that stream. */
    if (on_stream)
        status = each_transfer(request, sw_cuda_order_after, *stream);
    return request->failure == SW_OK ? status : sw_request_failure(request);
}
