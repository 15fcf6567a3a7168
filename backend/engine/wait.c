#include "engine/wait.h"

#include "engine/cuda.h"
#include "engine/progress.h"
#include "engine/send.h"
#include "engine/watchdog.h"

/* A wait on a stream. */
typedef struct queueing {
    sw_request_t *request;
    void *stream;
    int64_t timeout_ms;
} queueing_t;

/* Calls `visit` for the request, or for each part of a compound, until one fails. */
static sw_status_t each_transfer(queueing_t wait, sw_status_t (*visit)(queueing_t transfer))
{
    if (wait.request->kind != SW_COMPOUND)
        return visit(wait);
    SW_LIST_EACH (node, &wait.request->compound.parts) {
        sw_request_t *part = SW_CONTAINER(node, sw_request_t, in_whole);
        void *stream = wait.stream == SW_OWN_STREAMS ? part->stream : wait.stream;
        SW_TRY(visit((queueing_t){part, stream, wait.timeout_ms}));
    }
    return SW_OK;
}

static sw_status_t hurry(queueing_t transfer)
{
    sw_send_hurry(transfer.request);
    return SW_OK;
}

void sw_request_hurry(sw_request_t *request)
{
    each_transfer((queueing_t){.request = request}, hurry);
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
        int64_t now = sw_roughly_now();
        sw_wait_note(request, now);
        request->polled_at = sw_engine.waited_at = SW_MAX(now, sw_engine.posted_at);
        sw_progress_step();
        if (!is_complete(request))
            sw_watchdog_look(now);
    }
    return sw_request_outcome(request);
}

/* ---- Waiting inside a post ---- */

typedef struct search {
    sw_laggard_fn find;
    void *argument;
    sw_request_t *laggard, *found;
} search_t;

static bool has_moved_on(void *argument)
{
    search_t *search = argument;
    /* Once none is left, the search must not be repeated: it may have left an error. */
    if (search->found)
        search->found = search->find(search->argument);
    return search->found != search->laggard;
}

sw_status_t sw_wait_for_laggards(sw_laggard_fn find, void *argument, int64_t timeout_ms)
{
    search_t search = {find, argument, .found = find(argument)};
    int64_t deadline = search.found ? sw_deadline(timeout_ms) : SW_NEVER;
    sw_status_t status = SW_OK;
    while (status == SW_OK && (search.laggard = search.found)) {
        sw_wait_begin(search.laggard);
        status = sw_progress_for(search.laggard, has_moved_on, &search, deadline);
        if (status == SW_ERR_TIMEOUT)
            status = sw_wait_explain_timeout(search.laggard, timeout_ms);
        sw_wait_end(search.laggard);
        sw_wait_forget(search.laggard);
    }
    return status;
}

/* ---- Waiting on a stream ---- */

static sw_status_t refuse_capture(queueing_t transfer)
{
    return sw_cuda_refuse_capture(transfer.request, transfer.stream);
}

/* SW_PENDING unless the transfer is a CUDA copy that is now queued. It may have been freed then. */
static sw_status_t queue_copy(queueing_t transfer)
{
    sw_request_t *request = transfer.request;
    if (!request->cuda)
        return SW_PENDING;
    /* A compound's parts may be on several GPUs, and a copy needs a stream of its own GPU. */
    void *stream = request->whole ? request->stream : transfer.stream;
    return request->cuda->queued || sw_cuda_queue_on(request, stream, transfer.timeout_ms)
               ? SW_OK
               : SW_PENDING;
}

static sw_status_t order_after(queueing_t transfer)
{
    return sw_cuda_order_after(transfer.request, transfer.stream, transfer.timeout_ms);
}

static bool is_queued(void *argument)
{
    const queueing_t *wait = argument;
    sw_request_t *request = wait->request;
    bool held = request->kind == SW_COMPOUND && request->compound.holds > 0;
    return (each_transfer(*wait, queue_copy) == SW_OK && !held) || !request->group;
}

__attribute__((noinline)) static sw_status_t await(sw_request_t *request, void *const *stream,
                                                   int64_t timeout_ms)
{
    bool on_stream = stream && (request->cuda || request->kind == SW_COMPOUND);
    queueing_t queueing = {request, stream ? *stream : NULL, timeout_ms};
    if (on_stream)
        SW_TRY(each_transfer(queueing, refuse_capture));
    sw_request_hurry(request);
    int64_t deadline = sw_deadline(timeout_ms);
    sw_stream_wait_t *traced =
        on_stream && sw_tracing()
            ? sw_stream_wait_begin(request, *stream, *stream == SW_OWN_STREAMS)
            : NULL;
    sw_wait_begin(request);
    sw_status_t status = on_stream ? sw_progress_for(request, is_queued, &queueing, deadline)
                                   : sw_progress_for(request, is_complete, request, deadline);
    if (status == SW_ERR_TIMEOUT) {
        status = sw_wait_explain_timeout(request, timeout_ms);
        if (status == SW_ERR_TIMEOUT && !request->group) /* an inquiry takes a moment */
            status = SW_OK;
    }
    sw_wait_end(request);
    bool ended = status == SW_OK;
    /* Also after a failure: the caller may reuse the memory on that stream. */
    if (ended && on_stream)
        status = each_transfer(queueing, order_after);
    if (traced)
        sw_stream_wait_end(traced, request);
    return ended && request->failure != SW_OK ? sw_request_failure(request) : status;
}

static sw_status_t glance_or_await(sw_request_t *request, void *const *stream, int64_t timeout_ms,
                                   sw_glance_t *glance_out)
{
    int64_t began_at = sw_tracing() && request->group ? sw_now() : 0;
    *glance_out = sw_progress_glance(request);
    sw_status_t status = *glance_out == SW_GLANCE_PENDING ? await(request, stream, timeout_ms)
                                                          : sw_request_outcome(request);
    if (began_at && sw_tracing())
        sw_trace_wait(request, began_at);
    return status;
}

sw_status_t sw_request_await(sw_request_t *request, void *const *stream, int64_t timeout_ms)
{
    sw_glance_t glance;
    return glance_or_await(request, stream, timeout_ms, &glance);
}

sw_status_t sw_request_await_and_leave(sw_request_t *request, void *const *stream,
                                       int64_t timeout_ms)
{
    sw_glance_t glance;
    sw_status_t status = glance_or_await(request, stream, timeout_ms, &glance);
    if (glance != SW_GLANCE_SETTLED)
        return sw_engine_leave(status);
    sw_engine_unlock();
    return status;
}
