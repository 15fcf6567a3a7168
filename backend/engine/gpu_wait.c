#include "engine/gpu_wait.h"

#include "device/sentry.h"
#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/inbox.h"
#include "engine/inquiry.h"
#include "engine/liveness.h"
#include "engine/nccl_lane.h"
#include "engine/peer.h"
#include "engine/wait.h"
#include "engine/watchdog.h"

#include <stdlib.h>

#define TICK (50 * SW_MS)
/* The data may have come just before the failure, and its end not have been seen yet. */
#define GRACE SW_SECOND

typedef struct sw_gpu_wait {
    sw_list_t in_engine;
    sw_request_t *request;
    int64_t began_at, timeout_ms;
    int64_t failed_at;     /* when a failure or the deadline was noticed, or 0 */
    sw_inquiry_t *inquiry; /* from the deadline on */
    sw_watch_t watch;
} gpu_wait_t;

static gpu_wait_t *wait_of(sw_list_t *node)
{
    return SW_CONTAINER(node, gpu_wait_t, in_engine);
}

/* NULL unless a stream relies on a receive. */
static const sw_peer_t *sender_of(const sw_request_t *request)
{
    return request->kind == SW_RECEIVE && sw_request_is_relied_on(request)
               ? request->group->members[request->rank].peer
               : NULL;
}

static bool is_on_a_slot(const sw_request_t *request)
{
    return request->cuda && !request->lane;
}

static bool is_over(const sw_request_t *request)
{
    if (!sw_request_is_relied_on(request))
        return request->failure != SW_OK; /* its lane is about to be aborted */
    return is_on_a_slot(request) && !sw_cuda_awaits_sender(request);
}

/* ---- Beginning and ending ---- */

static sw_watch_t describe(const sw_request_t *request, int64_t deadline)
{
    const sw_group_t *group = request->group;
    const sw_peer_t *sender = sender_of(request);
    sw_watch_t watch = {.job_rank = group->members[group->rank].job_rank,
                        .peer_job_rank =
                            request->cuda ? group->members[request->rank].job_rank : -1,
                        .deadline = deadline,
                        .socket = -1,
                        .pidfd = -1};
    if (sender) {
        bool remote = sw_peer_is_remote(sender);
        watch.socket = remote ? sender->link.tcp.in_socket : sender->link.shm.in_socket;
        watch.pidfd = remote ? -1 : sender->link.shm.pidfd;
        watch.sender_gone = sender->gone;
    }
    if (is_on_a_slot(request)) {
        watch.arena = &request->cuda->inbox->arena;
        watch.slot = request->cuda->awaited;
    }
    return watch;
}

/* Release with stop_clock(). */
static sw_status_t start_clock(gpu_wait_t *wait, int64_t timeout_ms)
{
    int64_t group_timeout_ms = wait->request->group->timeout_ms;
    wait->timeout_ms =
        timeout_ms < 0 || group_timeout_ms < 0 ? SW_FOREVER : SW_MAX(timeout_ms, group_timeout_ms);
    wait->failed_at = 0;
    wait->watch = describe(wait->request, sw_deadline(wait->timeout_ms));
    return sw_sentry_watch(&wait->watch);
}

static void stop_clock(gpu_wait_t *wait)
{
    if (wait->inquiry)
        sw_inquiry_end(wait->inquiry, NULL);
    wait->inquiry = NULL;
    sw_sentry_unwatch(&wait->watch);
}

sw_status_t sw_gpu_wait_begin(sw_request_t *request, int64_t timeout_ms)
{
    gpu_wait_t *wait = request->gpu_wait = malloc(sizeof *wait);
    if (!wait)
        return SW_FAIL_MEMORY();
    *wait = (gpu_wait_t){.request = request, .began_at = sw_now()};
    sw_status_t status = start_clock(wait, timeout_ms);
    if (status != SW_OK) {
        request->gpu_wait = NULL;
        free(wait);
        return status;
    }
    if (sw_request_waits_on_gpu(request))
        sw_wait_note(request, wait->began_at);
    sw_list_append(&sw_engine.gpu_waits, &wait->in_engine);
    sw_engine_wake_by(SW_TIMER_GPU_WAIT, wait->began_at + TICK);
    return SW_OK;
}

static void restart_clock(gpu_wait_t *wait, int64_t timeout_ms)
{
    stop_clock(wait);
    start_clock(wait, timeout_ms); /* cannot fail, since the sentry is running */
}

void sw_gpu_wait_restart(sw_request_t *request, int64_t timeout_ms)
{
    gpu_wait_t *wait = request->gpu_wait;
    restart_clock(wait, timeout_ms);
    wait->began_at = sw_now();
    sw_wait_note(request, wait->began_at);
    sw_list_move_to_end(&sw_engine.gpu_waits, &wait->in_engine);
}

void sw_gpu_wait_end(sw_request_t *request)
{
    gpu_wait_t *wait = request->gpu_wait;
    request->gpu_wait = NULL;
    stop_clock(wait);
    sw_list_remove(&wait->in_engine);
    free(wait);
}

sw_request_t *sw_gpu_wait_current(void)
{
    SW_LIST_EACH (node, &sw_engine.gpu_waits) {
        const gpu_wait_t *wait = wait_of(node);
        if (sw_request_waits_on_gpu(wait->request) && !is_over(wait->request))
            return sw_cuda_has_copy_from_before(wait->began_at) ? NULL : wait->request;
    }
    return NULL;
}

void sw_gpu_wait_on_exit(const sw_peer_t *peer)
{
    SW_LIST_EACH (node, &sw_engine.gpu_waits) {
        if (sender_of(wait_of(node)->request) == peer) {
            sw_sentry_note_exit(&wait_of(node)->watch);
            sw_engine_wake_by(SW_TIMER_GPU_WAIT, sw_now());
        }
    }
}

/* ---- Giving up ---- */

void sw_gpu_wait_hold(sw_request_t *request, sw_status_t status)
{
    sw_engine.holds_a_stream = true;
    if (request->lane)
        request->lane->held = true;
    sw_request_withdraw(request, status);
    sw_group_halt(request->group, sw_request_failure(request));
    sw_fatal(sw_error_save().chars);
}

static void give_up(sw_request_t *request, sw_status_t status)
{
    if (sw_request_is_relied_on(request)) {
        sw_gpu_wait_hold(request, status);
        sw_request_complete(request);
        return;
    }
    sw_gpu_wait_end(request);
    sw_nccl_give_up(request->lane, status);
    sw_cuda_fail_group(request, status);
    sw_engine_log("%s", request->group->failure_text.chars);
}

/* A lane itself fails the transfers that nothing relies on. */
static sw_status_t check_peers(const sw_request_t *request)
{
    if (request->kind == SW_COLLECTIVE) {
        SW_TRY(sw_liveness_check_group(request->group));
        return sw_liveness_check_leavers(request->group, request->number);
    }
    if (request->lane)
        return sw_request_is_relied_on(request) && request->lane->hopeless
                   ? sw_nccl_failure(request->lane)
                   : SW_OK;
    return sw_cuda_check_sender(request);
}

static sw_status_t explain_timeout(gpu_wait_t *wait)
{
    sw_report_t report;
    bool found = wait->inquiry && sw_inquiry_end(wait->inquiry, &report);
    wait->inquiry = NULL;
    return SW_FAIL(SW_ERR_TIMEOUT, "its GPU timed out after %g s%s%s",
                   (double)wait->timeout_ms / 1000, found ? "\n" : "",
                   found ? report.text.chars : "");
}

/* SW_OK while there is hope. */
static sw_status_t judge(gpu_wait_t *wait, int64_t now)
{
    sw_request_t *request = wait->request;
    sw_status_t status = check_peers(request);
    if (status == SW_OK && now < wait->watch.deadline)
        return SW_OK;
    if (!wait->inquiry && status != SW_OK && is_on_a_slot(request) && sender_of(request)->gone)
        return status;
    if (!wait->failed_at) {
        wait->failed_at = now;
        if (!request->waited_since)
            sw_wait_note(request, wait->began_at);
        wait->inquiry = status == SW_OK ? sw_inquiry_begin(request) : NULL;
    }
    if (now - wait->failed_at < GRACE || (wait->inquiry && !sw_inquiry_is_over(wait->inquiry, now)))
        return SW_OK;
    /* Other ranks time out at about the same moment, so the deadline stands if it came first. */
    return wait->inquiry || status == SW_OK ? explain_timeout(wait) : status;
}

/* A caller that blocks or polls has a timeout of its own, and may try again after it. */
static bool is_left_to_the_host(const sw_request_t *request, int64_t now)
{
    return request->lane && !request->cuda->nccl.followed &&
           sw_wait_is_active_on_host(request->whole ? request->whole : request, now);
}

void sw_gpu_wait_on_timer(int64_t now)
{
    SW_LIST_EACH (node, &sw_engine.gpu_waits) {
        sw_request_t *request = wait_of(node)->request;
        sw_status_t status = SW_OK;
        if (is_over(request))
            sw_gpu_wait_end(request);
        else if (is_left_to_the_host(request, now))
            restart_clock(wait_of(node), 0);
        else if ((status = judge(wait_of(node), now)) != SW_OK)
            give_up(request, status);
    }
    if (sw_list_empty(&sw_engine.gpu_waits))
        return;
    sw_watchdog_look(now);
    sw_engine_wake_by(SW_TIMER_GPU_WAIT, now + TICK);
}
