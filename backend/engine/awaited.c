/* What this process is waiting for, as reports and timeouts tell it. */
#include "engine/wait.h"

#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/gpu_wait.h"
#include "engine/inquiry.h"
#include "engine/receive.h"
#include "engine/roll_call.h"
#include "engine/send.h"
#include "engine/shortage.h"
#include "engine/watchdog.h"

/* A caller that polls or retries at least this often is waiting. */
#define POLLING_GAP SW_SECOND
/* Shorter timeouts are how programs poll, so they are not held up by an inquiry. */
enum { SHORTEST_EXPLAINED_MS = 100 };

bool sw_wait_is_active_on_host(const sw_request_t *request, int64_t now)
{
    /* A program that posts between its polls is only keeping an eye on the request. */
    return request->waiters > 0 ||
           (now - request->polled_at < POLLING_GAP && request->polled_at >= sw_engine.posted_at);
}

bool sw_wait_is_active(const sw_request_t *request, int64_t now)
{
    return sw_request_waits_on_gpu(request) || sw_wait_is_active_on_host(request, now);
}

void sw_wait_forget(sw_request_t *request)
{
    if (request->waited_since)
        sw_list_remove(&request->in_waits);
    request->waited_since = 0;
}

void sw_wait_note(sw_request_t *request, int64_t now)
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
        sw_wait_note(request, sw_roughly_now());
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
        const sw_request_t *part = sw_request_part(node);
        if (!sw_request_is_moving(part) && !sw_request_is_queued(part))
            return part;
    }
    return sw_request_part(request->compound.parts.next);
}

/* Of several threads, one that listens for any rank is likely to be a helper, and so is the one
 * that has waited longest. A stream's wait counts unless a thread waits for some other rank. */
sw_request_t *sw_wait_current(int64_t now)
{
    sw_request_t *current = NULL;
    int best = 0;
    SW_LIST_EACH (node, &sw_engine.waits) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_waits);
        bool listening = request->kind == SW_RECEIVE && request->rank == SW_ANY_SOURCE;
        int weight = 1 + (request->waiters > 0) + 2 * !listening;
        if (sw_wait_is_active_on_host(request, now) && weight >= best) {
            best = weight;
            current = request;
        }
    }
    bool for_a_rank = best > 2 && !sw_request_is_up_to_gpu(sw_wait_first_part(current));
    sw_request_t *on_gpu = for_a_rank ? NULL : sw_gpu_wait_current();
    return on_gpu ? on_gpu : current;
}

/* ---- Timeouts ---- */

static void append_own_view(const sw_request_t *request, sw_text_t *text)
{
    if (request->claim.blocker)
        sw_text_append(text, ": it shares memory with an earlier transfer, and waits for that (%s)",
                       sw_request_summary(request->claim.blocker).chars);
    else if (request->opening_lane)
        sw_text_append(text,
                       ": the first NCCL transfer blocks until that rank has posted its side");
    else if (sw_request_is_up_to_gpu(request))
        sw_text_append(text, ": the copy is queued on the GPU, behind unfinished work");
    else if (sw_cuda_awaits_sender(request))
        sw_text_append(text, ": the copy is queued on the GPU, and the sender's has not run");
    else if (request->kind == SW_SEND)
        sw_send_explain(request, text);
    else if (request->kind == SW_RECEIVE)
        sw_receive_explain(request, text);
    else if (request->kind != SW_COMPOUND && sw_roll_call_text(request).chars[0])
        sw_text_append(text, ". %s", sw_roll_call_text(request).chars);
}

sw_status_t sw_wait_explain_timeout(sw_request_t *request, int64_t timeout_ms)
{
    SW_TRY(sw_shortage_check(request));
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
