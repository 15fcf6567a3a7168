#include "engine/wait.h"

#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/inquiry.h"
#include "engine/progress.h"
#include "engine/receive.h"
#include "engine/roll_call.h"
#include "engine/send.h"
#include "engine/watchdog.h"

/* A caller that polls or retries at least this often is waiting. */
#define POLLING_GAP SW_SECOND
/* Shorter timeouts are how programs poll, so they are not held up by an inquiry. */
enum { SHORTEST_EXPLAINED_MS = 100 };

/* ---- What the process waits for ---- */

bool sw_wait_is_active(const sw_request_t *request, int64_t now)
{
    /* A program that posts between its polls is only keeping an eye on the request. */
    return request->waiters > 0 ||
           (now - request->polled_at < POLLING_GAP && request->polled_at >= sw_engine.posted_at);
}

void sw_wait_forget(sw_request_t *request)
{
    if (request->waited_since)
        sw_list_remove(&request->in_waits);
    request->waited_since = 0;
}

static void note_wait(sw_request_t *request, int64_t now)
{
    if (request->waited_since && sw_wait_is_active(request, now))
        return;
    sw_wait_forget(request);
    sw_list_append(&sw_engine.waits, &request->in_waits);
    request->waited_since = now;
}

void sw_wait_begin(sw_request_t *request)
{
    if (SW_COUNTING && request->group)
        note_wait(request, sw_roughly_now());
    request->waiters++;
}

void sw_wait_end(sw_request_t *request)
{
    request->waiters--;
    request->polled_at = sw_engine.waited_at;
}

const sw_request_t *sw_wait_first_part(const sw_request_t *request)
{
    if (request->kind != SW_COMPOUND || sw_list_empty(&request->compound.parts))
        return request;
    SW_LIST_EACH (node, &request->compound.parts) {
        const sw_request_t *part = SW_CONTAINER(node, sw_request_t, in_whole);
        if (!sw_request_is_moving(part) && !(part->cuda && part->cuda->queued))
            return part;
    }
    return SW_CONTAINER(request->compound.parts.next, sw_request_t, in_whole);
}

/* Of several threads, one that listens for any rank is likely to be a helper, and so is the one
 * that has waited longest. */
sw_request_t *sw_wait_current(int64_t now)
{
    sw_request_t *current = NULL;
    int best = 0;
    SW_LIST_EACH (node, &sw_engine.waits) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_waits);
        bool listening = request->kind == SW_RECEIVE && request->rank == SW_ANY_SOURCE;
        int weight = 1 + (request->waiters > 0) + 2 * !listening;
        if (sw_wait_is_active(request, now) && weight >= best) {
            best = weight;
            current = request;
        }
    }
    return current;
}

/* ---- Timeouts ---- */

static void append_own_view(const sw_request_t *request, sw_text_t *text)
{
    if (request->opening_lane)
        sw_text_append(text,
                       ": the first NCCL transfer blocks until that rank has posted its side");
    else if (sw_request_is_up_to_gpu(request))
        sw_text_append(text, ": the copy is queued on the GPU, behind unfinished work");
    else if (request->kind == SW_SEND)
        sw_send_explain(request, text);
    else if (request->kind == SW_RECEIVE)
        sw_receive_explain(request, text);
    else if (request->kind != SW_COMPOUND && sw_roll_call_text(request).chars[0])
        sw_text_append(text, ". %s", sw_roll_call_text(request).chars);
}

sw_status_t sw_wait_explain_timeout(sw_request_t *request, int64_t timeout_ms)
{
    sw_text_t report = {""};
    if (timeout_ms >= SHORTEST_EXPLAINED_MS || request->kind == SW_BARRIER)
        SW_TRY(sw_inquiry_run(request, &report));
    else
        sw_watchdog_look(sw_now());
    if (!request->group)
        return SW_FAIL(SW_ERR_TIMEOUT, "the request completed just after its timeout");
    const sw_request_t *part = sw_wait_first_part(request);
    sw_text_t text = sw_group_self_text(request->group);
    sw_text_append(&text, " timed out after %g s waiting to %s", (double)timeout_ms / 1000,
                   sw_request_text(part).chars);
    if (part->kind != SW_COLLECTIVE || report.chars[0])
        append_own_view(part, &text);
    return SW_FAIL(SW_ERR_TIMEOUT, "%s%s%s", text.chars, report.chars[0] ? "\n" : "", report.chars);
}

/* ---- Polling ---- */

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
        int64_t now = sw_roughly_now();
        note_wait(request, now);
        request->polled_at = sw_engine.waited_at = SW_MAX(now, sw_engine.posted_at);
        sw_progress_step();
        if (!is_complete(request))
            sw_watchdog_look(now);
    }
    return sw_request_outcome(request);
}

/* ---- Waiting on a stream ---- */

typedef struct queueing {
    sw_request_t *request;
    void *stream;
} queueing_t;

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
    const queueing_t *wait = argument;
    sw_request_t *request = wait->request;
    bool held = request->kind == SW_COMPOUND && request->compound.holds > 0;
    return (each_transfer(request, queue_copy, wait->stream) == SW_OK && !held) || !request->group;
}

__attribute__((noinline)) static sw_status_t await(sw_request_t *request, void *const *stream,
                                                   int64_t timeout_ms)
{
    bool on_stream = stream && (request->cuda || request->kind == SW_COMPOUND);
    if (on_stream) {
        sw_cuda_notice_forced_waits();
        SW_TRY(each_transfer(request, sw_cuda_refuse_capture, *stream));
    }
    sw_request_hurry(request);
    int64_t deadline = sw_deadline(timeout_ms);
    sw_stream_wait_t *traced =
        on_stream && sw_tracing()
            ? sw_stream_wait_begin(request, *stream, *stream == SW_OWN_STREAMS)
            : NULL;
    sw_wait_begin(request);
    sw_status_t status =
        on_stream ? sw_progress_until(is_queued, &(queueing_t){request, *stream}, deadline)
                  : sw_progress_until(is_complete, request, deadline);
    if (status == SW_ERR_TIMEOUT) {
        status = sw_wait_explain_timeout(request, timeout_ms);
        if (status == SW_ERR_TIMEOUT && !request->group) /* an inquiry takes a moment */
            status = SW_OK;
    }
    sw_wait_end(request);
    bool ended = status == SW_OK;
    /* Also after a failure: the caller may reuse the memory on that stream. */
    if (ended && on_stream)
        status = each_transfer(request, sw_cuda_order_after, *stream);
    if (traced)
        sw_stream_wait_end(traced, request);
    return ended && request->failure != SW_OK ? sw_request_failure(request) : status;
}

sw_status_t sw_request_await(sw_request_t *request, void *const *stream, int64_t timeout_ms)
{
    int64_t began_at = sw_tracing() && request->group ? sw_now() : 0;
    sw_status_t status = sw_progress_glance(request) ? sw_request_outcome(request)
                                                     : await(request, stream, timeout_ms);
    if (began_at && sw_tracing())
        sw_trace_wait(request, began_at);
    return status;
}
