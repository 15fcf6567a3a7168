#include "engine/nccl_lane.h"

#include "device/sentry.h"
#include "engine/cuda.h"
#include "engine/gpu_wait.h"
#include "engine/liveness.h"
#include "engine/loss.h"
#include "engine/peer.h"
#include "engine/wait.h"

/* NCCL says only that the other end has gone. The link is about to say why. */
#define ERROR_GRACE (200 * SW_MS)

static sw_request_t *in_launch(sw_list_t *node)
{
    return SW_CONTAINER(node, sw_cuda_transfer_t, nccl.in_launch)->request;
}

static sw_request_t *in_lane(sw_list_t *node)
{
    return SW_CONTAINER(node, sw_cuda_transfer_t, nccl.in_lane)->request;
}

/* NCCL's kernel ends once its proxy has the bytes, so a send also waits to hear that they came. */
static bool is_taken(const sw_request_t *send)
{
    return send->kind == SW_SEND && send->send.stage != SW_SEND_UNANNOUNCED &&
           atomic_load(&send->send.guard) == 0;
}

/* ---- Failing ---- */

/* A request on a lane counts as copying until it completes, so this frees nothing. Only gpu_wait.c
 * may give up on one that is relied on. */
static void fail_with_lane(sw_request_t *request)
{
    if (request->failure == SW_OK && !is_taken(request) && !sw_request_is_relied_on(request))
        sw_request_fail(request, sw_nccl_failure(request->lane));
}

void sw_nccl_on_failure(sw_request_t *request)
{
    sw_nccl_lane_t *lane = request->lane;
    sw_nccl_break(lane, sw_request_failure(request));
    if (lane->failing)
        return;
    lane->failing = true;
    bool behind = false;
    SW_LIST_EACH (node, &lane->transfers) {
        behind |= in_lane(node)->cuda->nccl.batch == request->cuda->nccl.batch;
        if (behind)
            fail_with_lane(in_lane(node));
    }
    lane->failing = false;
}

void sw_nccl_refuse(const sw_heading_t *heading)
{
    sw_nccl_lane_t *lane = sw_nccl_lane_of(heading);
    if (!lane)
        return;
    sw_nccl_break(lane, SW_ERR_MISMATCH);
    SW_LIST_EACH (node, &lane->transfers) {
        if (!in_lane(node)->cuda->nccl.message_id)
            fail_with_lane(in_lane(node));
    }
}

/* ---- Launching ---- */

void sw_nccl_enlist(sw_request_t *request)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    transfer->copying = true;
    transfer->nccl.batch = sw_engine.nccl_batches;
    sw_list_append(&request->lane->transfers, &transfer->nccl.in_lane);
    sw_list_append(&sw_engine.unlaunched, &transfer->nccl.in_launch);
}

static sw_status_t call_nccl(sw_request_t *request)
{
    const sw_comm_t *comm = &request->lane->comm;
    SW_TRY(sw_cuda_follow(request, comm->stream));
    request->lane->launching = true;
    request->cuda->nccl.launch = SW_LAUNCHING;
    if (request->kind == SW_SEND)
        return SW_NCCL(ncclSend, request->data, request->layout.size, SW_NCCL_UINT8,
                       SW_COMM_RECEIVER, comm->handle, comm->stream);
    return SW_NCCL(ncclRecv, request->data, request->layout.size, SW_NCCL_UINT8, SW_COMM_SENDER,
                   comm->handle, comm->stream);
}

/* The outer group's end will launch the batch, so it can be neither followed nor aborted. */
static void refuse_nested_launch(sw_list_t *batch)
{
    static const char cause[] = "a transfer between hosts was posted inside another NCCL group, "
                                "such as a coalescing manager of another backend";
    bool called = false;
    SW_LIST_EACH (node, batch) {
        sw_nccl_lane_t *lane = in_launch(node)->lane;
        if (!lane->launching)
            continue;
        called = lane->held = sw_engine.holds_a_stream = true;
        sw_nccl_give_up(lane, SW_FAIL(SW_ERR_UNSUPPORTED, "%s", cause));
    }
    if (called)
        sw_fatal(cause);
}

static void call_nccl_for_all(sw_list_t *batch)
{
    int outer = sw_gpu_enter(in_launch(batch->next)->cuda->gpu);
    sw_nccl.ncclGroupStart();
    SW_LIST_EACH (node, batch) {
        sw_request_t *request = in_launch(node);
        if (request->lane->failure != SW_OK) {
            fail_with_lane(request);
            continue;
        }
        int entered = sw_gpu_enter(request->cuda->gpu);
        sw_status_t status = call_nccl(request);
        sw_gpu_leave(entered);
        if (status > SW_PENDING)
            sw_nccl_give_up(request->lane, status);
    }
    sw_status_t status = sw_nccl_check(sw_nccl.ncclGroupEnd(), "ncclGroupEnd");
    sw_gpu_leave(outer);
    if (status == SW_OK) /* a launch on communicators like ours is always still in progress */
        refuse_nested_launch(batch);
    SW_LIST_EACH (node, batch) {
        if (status > SW_PENDING)
            sw_nccl_give_up(in_launch(node)->lane, status);
    }
}

/* Notices what would keep the lane's kernels, or its launch, from ever ending. True while a launch
 * goes on. */
static bool examine(sw_nccl_lane_t *lane)
{
    if (lane->hopeless || !lane->comm.handle)
        return false;
    sw_status_t status = sw_liveness_check_member(lane->group, lane->route.rank);
    if (status == SW_OK && (status = sw_comm_test(&lane->comm)) > SW_PENDING) {
        if (!lane->error_seen_at)
            lane->error_seen_at = sw_now();
        if (sw_now() - lane->error_seen_at < ERROR_GRACE)
            return true;
    }
    if (status > SW_PENDING)
        sw_nccl_give_up(lane, status);
    return status == SW_PENDING;
}

/* NCCL launches a group as one job, so once a lane is lost, the others will not be launched either.
 */
static const sw_nccl_lane_t *find_lost_lane(sw_list_t *batch)
{
    SW_LIST_EACH (node, batch) {
        const sw_nccl_lane_t *lane = in_launch(node)->lane;
        if (lane->launching && lane->hopeless)
            return lane;
    }
    return NULL;
}

/* NCCL does not say which lane holds a launch up, but a missing envelope shows one that does. */
static sw_request_t *find_unlaunched(void *batch)
{
    sw_request_t *first = NULL, *unanswered = NULL;
    SW_LIST_EACH (node, (sw_list_t *)batch) {
        sw_request_t *request = in_launch(node);
        request->opening_lane = request->lane->launching && examine(request->lane) &&
                                !sw_loss_give_up_on_stranded(request);
        if (request->opening_lane && !first)
            first = request;
        if (request->opening_lane && request->kind == SW_RECEIVE && !request->cuda->nccl.message_id)
            unanswered = request;
    }
    sw_cuda_poll_soon();
    if (find_lost_lane(batch))
        return NULL;
    return unanswered ? unanswered : first;
}

/* Without a lost lane, this thread's error says why the wait was ended. */
static void give_up_launch(sw_list_t *batch)
{
    const sw_nccl_lane_t *lost = find_lost_lane(batch);
    sw_text_t cause = sw_error_save();
    SW_LIST_EACH (node, batch) {
        sw_request_t *request = in_launch(node);
        const sw_group_t *group = request->group;
        if (!request->opening_lane)
            continue;
        request->opening_lane = false;
        sw_status_t status =
            lost ? SW_FAIL(lost->failure, "%s; after that, rank %d gave up its NCCL batch",
                           lost->cause, group->members[group->rank].job_rank)
                 : SW_FAIL(SW_ERR_CUDA, "NCCL had not connected when %s", cause.chars);
        sw_nccl_give_up(request->lane, status);
        if (!lost && request->failure == SW_OK) /* its lane does not keep the report */
            sw_request_fail(request, status);
    }
}

static void end_launch(sw_request_t *request)
{
    sw_nccl_lane_t *lane = request->lane;
    sw_cuda_transfer_t *transfer = request->cuda;
    lane->launching = false;
    if (transfer->nccl.launch == SW_LAUNCHING && !lane->hopeless) {
        lane->comm.connected = true;
        int entered = sw_gpu_enter(transfer->gpu);
        sw_status_t status = sw_cuda_record_copy(request, lane->comm.stream, request->layout.size);
        sw_gpu_leave(entered);
        if (status == SW_OK) /* its kernel spins, whether or not anyone waits for it */
            status = sw_gpu_wait_begin(request, 0);
        if (status != SW_OK)
            sw_nccl_give_up(lane, status);
    }
    bool cut_short = transfer->nccl.launch == SW_LAUNCHING && lane->hopeless;
    transfer->nccl.launch = cut_short ? SW_LAUNCH_CUT_SHORT : SW_LAUNCHED;
    if (cut_short)
        fail_with_lane(request);
    else if (request->kind == SW_SEND || transfer->nccl.message_id)
        sw_cuda_mark_queued(request);
}

void sw_nccl_launch(int64_t timeout_ms)
{
    sw_list_t batch;
    sw_list_init(&batch);
    sw_list_append_all(&batch, &sw_engine.unlaunched);
    if (sw_list_empty(&batch))
        return;
    sw_engine.nccl_batches++;
    call_nccl_for_all(&batch);
    /* The first launch on a lane connects it, which waits for the other end's. */
    if (sw_wait_for_laggards(find_unlaunched, &batch, timeout_ms) != SW_OK ||
        find_lost_lane(&batch))
        give_up_launch(&batch);
    for (sw_list_t *node; (node = sw_list_pop(&batch));)
        end_launch(in_launch(node));
    sw_engine.news = true; /* another thread may be waiting for these lanes */
    sw_cuda_poll_soon();
}

/* ---- Ending ---- */

void sw_nccl_on_envelope(sw_request_t *request, uint64_t message_id)
{
    request->cuda->nccl.message_id = message_id;
    if (request->cuda->nccl.launch == SW_LAUNCHED)
        sw_cuda_mark_queued(request);
}

bool sw_nccl_may_complete(sw_request_t *request)
{
    sw_nccl_lane_t *lane = request->lane;
    if (request->cuda->nccl.launch != SW_LAUNCHED)
        return request->cuda->nccl.launch == SW_LAUNCH_CUT_SHORT && sw_comm_is_idle(&lane->comm);
    if (request->kind == SW_SEND && request->gpu_wait)
        sw_gpu_wait_end(request); /* its kernel has ended, so no stream waits any more */
    if (request->failure != SW_OK || request->kind == SW_SEND)
        return request->failure != SW_OK || is_taken(request);
    /* NCCL's kernels outlast its errors, but it does not promise that. */
    sw_status_t status = lane->comm.handle ? sw_comm_test(&lane->comm) : SW_OK;
    if (status > SW_PENDING) {
        /* A better cause is worth waiting for only while no stream is using the tensor. */
        if (examine(lane) && !sw_request_is_relied_on(request))
            return false;
        sw_nccl_give_up(lane, status);
        if (sw_request_is_relied_on(request))
            sw_gpu_wait_hold(request, sw_nccl_failure(lane));
        fail_with_lane(request);
        return true;
    }
    sw_member_t *member = &request->group->members[request->rank];
    member->bytes_received[SW_PATH_NCCL] += request->layout.size;
    sw_peer_tell(member->peer,
                 (sw_control_t){.type = SW_FRAME_TAKEN, .subject = request->cuda->nccl.message_id});
    return true;
}

static bool has_arrived(sw_request_t *request)
{
    if (request->kind == SW_SEND || request->failure != SW_OK || !request->cuda->queued)
        return false;
    int entered = sw_gpu_enter(request->cuda->gpu);
    bool passed = sw_event_test(request->cuda->event) == SW_OK;
    sw_gpu_leave(entered);
    return passed && sw_comm_test(&request->lane->comm) <= SW_PENDING;
}

/* Transfers ahead of a failed one are left to finish, since streams may be counting on them. */
static bool may_abort(sw_nccl_lane_t *lane)
{
    bool relied_on = lane->held;
    SW_LIST_EACH (node, &lane->transfers) {
        sw_request_t *request = in_lane(node);
        if (!lane->hopeless && request->failure == SW_OK && !is_taken(request))
            return false;
        relied_on |= sw_request_is_relied_on(request);
        if (lane->hopeless && !has_arrived(request))
            fail_with_lane(request);
    }
    return !relied_on;
}

/* True if it needs another look. */
static bool poll_lane(sw_nccl_lane_t *lane, sw_comm_t **doomed)
{
    bool opening = lane->comm.handle && lane->here == SW_VERDICT_NONE;
    if (lane->launching || (opening && !lane->hopeless)) {
        sw_engine.news = true; /* its caller looks for itself */
        return false;
    }
    examine(lane);
    bool unwanted = lane->failure != SW_OK || lane->there == SW_VERDICT_DECLINED ||
                    lane->here == SW_VERDICT_DECLINED;
    if (lane->comm.handle && unwanted && may_abort(lane))
        sw_nccl_doom(lane, doomed);
    bool idle = sw_comm_is_idle(&lane->comm), empty = sw_list_empty(&lane->transfers);
    if (idle && empty && !lane->group) {
        sw_nccl_free_lane(lane);
        return false;
    }
    return !empty || (!idle && !lane->held &&
                      (lane->failure != SW_OK || lane->error_seen_at || !lane->comm.handle));
}

bool sw_nccl_poll(void)
{
    bool again = false;
    sw_comm_t *doomed = NULL;
    SW_LIST_EACH (node, &sw_engine.nccl_lanes)
        again |= poll_lane(SW_CONTAINER(node, sw_nccl_lane_t, in_engine), &doomed);
    sw_comm_abort(doomed);
    return again;
}
