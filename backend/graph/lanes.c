#include "graph/lanes.h"

#include "graph/marks.h"
#include "path/gpu/transfer.h"
#include "path/nccl/lane.h"

static SW_STATE sw_list_t unlaunched = SW_LIST_INIT(unlaunched);

static sw_nccl_lane_t *find_lane(const sw_request_t *part)
{
    sw_nccl_lane_t *lane =
        part->rank == SW_ANY_SOURCE || part->channel == SW_CHANNEL_PART
            ? NULL
            : sw_nccl_find_lane(part->group, sw_request_route(part), part->kind == SW_SEND);
    return lane && lane->comm.connected ? lane : NULL;
}

bool sw_lane_carries(const sw_request_t *part)
{
    return find_lane(part);
}

sw_status_t sw_lane_admit(const sw_request_t *part)
{
    if (find_lane(part)->launching)
        return SW_FAIL(SW_ERR_INVALID, "another thread is launching on its NCCL lane");
    return sw_nccl_check_lane(find_lane(part), part);
}

/* ---- Launching ---- */

/* Both ends of a lane give it the same key. */
static uint64_t order_key(const sw_nccl_lane_t *lane)
{
    int own = lane->group->rank, sender = lane->sending ? own : lane->route.rank;
    int receiver = lane->sending ? lane->route.rank : own;
    return (uint64_t)sender << 36 | (uint64_t)receiver << 8 | lane->route.channel;
}

/* Each lane is a branch of the graph. A driver that runs branches one at a time must pick the same
 * lane first on both ranks, so all ranks capture a batch's lanes in one order. Edges would force
 * that order, but would deadlock a batch whose receive is the reply to its send. */
static void add_to_launch(sw_captured_t *captured)
{
    sw_list_t *next = &unlaunched;
    while (next->prev != &unlaunched &&
           order_key(SW_CONTAINER(next->prev, sw_captured_t, in_launch)->lane) >
               order_key(captured->lane))
        next = next->prev;
    sw_list_append(next, &captured->in_launch);
}

sw_status_t sw_lane_enlist(sw_captured_t *captured, sw_request_t *request)
{
    SW_TRY(sw_event_get(captured->graph->gpu, &captured->kernel_end));
    captured->lane = find_lane(request);
    captured->lane->captured_transfers++;
    captured->lane->for_graphs = true;
    if (captured->sending)
        *sw_mark_sequence_word(captured->mark) = captured->slot.sequence;
    captured->launching = request;
    sw_request_hold(request);
    captured->graph->holds++;
    add_to_launch(captured);
    return SW_OK;
}

void sw_lane_leave(sw_captured_t *captured)
{
    if (captured->kernel_end)
        sw_event_put(captured->graph->gpu, captured->kernel_end);
    if (captured->lane && --captured->lane->captured_transfers == 0)
        sw_gpu_poll_soon(); /* it may be due to be aborted */
    captured->kernel_end = NULL;
    captured->lane = NULL;
}

static sw_status_t call_nccl(const sw_captured_t *captured)
{
    const sw_request_t *request = captured->launching;
    const sw_comm_t *comm = &captured->lane->comm;
    if (captured->lane->failure != SW_OK)
        return captured->lane->failure;
    SW_ENTER_GPU(comm->gpu);
    SW_TRY(sw_event_record(comm->gpu, captured->kernel_end, request->stream));
    SW_TRY(sw_event_precede(comm->gpu, captured->kernel_end, comm->stream));
    SW_TRY(sw_graph_follow_latest(captured->graph, comm->stream)); /* that may read the tensor */
    SW_TRY(sw_mark_set(captured->mark, comm->gpu, comm->stream));
    captured->lane->launching = true;
    uintptr_t number = sw_mark_sequence_address(captured->mark, comm->gpu);
    SW_TRY(sw_comm_move(comm, captured->sending, (void *)number, sizeof(uint32_t)));
    return sw_comm_move(comm, captured->sending, request->data, request->layout.size);
}

static void call_nccl_for_all(sw_list_t *batch)
{
    SW_ENTER_GPU(SW_LIST_FIRST(batch, sw_captured_t, in_launch)->graph->gpu);
    sw_nccl.ncclGroupStart();
    SW_FOR_EACH (sw_captured_t, each, in_launch, batch) {
        sw_status_t status = call_nccl(each);
        if (status != SW_OK)
            sw_nccl_give_up(each->lane, status);
    }
    sw_status_t status = sw_nccl_check(sw_nccl.ncclGroupEnd(), "ncclGroupEnd");
    SW_FOR_EACH (sw_captured_t, each, in_launch, batch)
        sw_nccl_check_launch(each->lane, status);
}

/* A connected lane's launch needs no peer. */
static bool has_launched(void *batch)
{
    SW_FOR_EACH (const sw_captured_t, each, in_launch, (sw_list_t *)batch) {
        if (each->lane->launching && sw_nccl_examine(each->lane)) {
            sw_gpu_poll_soon();
            return false;
        }
    }
    return true;
}

static sw_status_t mark_kernel_end(const sw_captured_t *captured)
{
    const sw_nccl_lane_t *lane = captured->lane;
    if (lane->failure != SW_OK)
        return sw_nccl_failure(lane);
    SW_USE_CONTEXT(lane->comm.gpu);
    SW_TRY(sw_mark_clear(captured->mark, lane->comm.gpu, lane->comm.stream));
    return sw_event_record(lane->comm.gpu, captured->kernel_end, lane->comm.stream);
}

static void end_launch(sw_captured_t *captured)
{
    sw_request_t *request = captured->launching;
    captured->launching = NULL;
    captured->lane->launching = false;
    sw_status_t status = mark_kernel_end(captured);
    if (status == SW_OK) {
        captured->lane->unflushed = true;
    } else {
        sw_lane_leave(captured);
        sw_captured_fail(captured, status);
        if (!sw_request_has_ended(request))
            sw_request_fail(request, status);
    }
    captured->graph->holds--;
    sw_request_release(request);
}

void sw_lanes_launch(int64_t timeout_ms)
{
    sw_list_t batch;
    sw_list_init(&batch);
    sw_list_append_all(&batch, &unlaunched);
    if (sw_list_empty(&batch))
        return;
    call_nccl_for_all(&batch);
    /* NCCL's thread is adding to the capture, so not even Ctrl-C may end this sooner. */
    for (int64_t deadline = sw_deadline(timeout_ms); !has_launched(&batch) && sw_now() < deadline;)
        sw_progress_until(has_launched, &batch, sw_now() + SW_MS);
    SW_FOR_EACH (sw_captured_t, each, in_launch, &batch) {
        if (each->lane->launching && sw_nccl_examine(each->lane))
            sw_nccl_give_up(each->lane,
                            SW_FAIL(SW_ERR_CUDA, "NCCL did not finish a launch in time"));
    }
    for (sw_captured_t *each; (each = SW_LIST_POP(&batch, sw_captured_t, in_launch));)
        end_launch(each);
    sw_wake_waiters(); /* another thread may be waiting for these lanes */
}

/* ---- Waiting ---- */

sw_status_t sw_lane_capture_wait(const sw_captured_t *captured, void *stream)
{
    const sw_gpu_t *gpu = captured->graph->gpu;
    SW_TRY(sw_event_precede(gpu, captured->kernel_end, stream));
    if (captured->sending)
        return SW_OK;
    sw_device_pointer_t number = sw_mark_sequence_address(captured->mark, gpu);
    SW_TRY(sw_graph_await(captured, number, captured->slot.sequence, stream));
    return SW_CU(cuStreamWriteValue32_v2, stream, number, 0, 0);
}

sw_status_t sw_lane_check(const sw_captured_t *captured)
{
    uint32_t number = *sw_mark_sequence_word(captured->mark);
    if (number != 0 && number != captured->slot.sequence)
        return SW_FAIL(SW_ERR_MISMATCH, "the sender has replayed another transfer in its place. Do "
                                        "the two replay the same graphs, in the same order?");
    if (captured->lane->failure != SW_OK)
        return sw_nccl_failure(captured->lane);
    sw_status_t status = sw_comm_test(&captured->lane->comm);
    return status == SW_PENDING ? SW_OK : status;
}

/* ---- Closing ---- */

static bool has_flushed(void *argument)
{
    const sw_group_t *group = argument;
    SW_FOR_EACH (const sw_nccl_lane_t, lane, in_all, &sw_nccl_lanes) {
        if (lane->group == group && lane->sending && lane->unflushed && lane->failure == SW_OK &&
            group->members[lane->route.rank].presence == SW_MEMBER_PRESENT)
            return false;
    }
    return true;
}

sw_status_t sw_lanes_flush(sw_group_t *group, int64_t deadline)
{
    SW_FOR_EACH (const sw_nccl_lane_t, lane, in_all, &sw_nccl_lanes) {
        if (lane->group == group && !lane->sending && lane->unflushed)
            sw_group_post_control(group, lane->route.rank,
                                  (sw_control_t){.type = SW_FRAME_REPLAYED});
    }
    return has_flushed(group) ? SW_OK : sw_progress_until(has_flushed, group, deadline);
}

bool sw_lanes_on_flushed(const sw_inbound_t *inbound)
{
    SW_FOR_EACH (sw_nccl_lane_t, lane, in_all, &sw_nccl_lanes) {
        if (lane->group == inbound->group && lane->sending &&
            lane->route.rank == inbound->frame->index)
            lane->unflushed = false;
    }
    sw_wake_waiters();
    return true;
}
