#include "engine/cuda.h"

#include "engine/group.h"
#include "engine/message.h"

#include <sched.h>

/* Long enough for an idle GPU to pass an event. */
#define MOMENT (2 * SW_MS)

/* Whether any message may have pieces to hold, so that the poll seldom has to look. */
static bool salvaging;

sw_status_t sw_cuda_finish_side_stream(sw_gpu_t *gpu)
{
    int result;
    while ((result = sw_driver.cuStreamQuery(gpu->side_stream)) == SW_CU_NOT_READY)
        sched_yield();
    return sw_driver_check(result, "cuStreamQuery");
}

sw_status_t sw_cuda_copy_now(sw_gpu_t *gpu, void *to, const void *from, size_t size)
{
    int entered = sw_gpu_enter(gpu);
    sw_status_t status =
        SW_CU(cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, size, gpu->side_stream);
    if (status == SW_OK)
        status = sw_cuda_finish_side_stream(gpu);
    sw_gpu_leave(entered);
    return status;
}

/* ---- Giving back ---- */

bool sw_cuda_is_at_rest(sw_request_t *request)
{
    sw_cuda_transfer_t *transfer = request->cuda;
    if (!transfer->copying || sw_cuda_awaits_sender(request))
        return !transfer->copying;
    int entered = sw_gpu_enter(transfer->gpu);
    bool passed = sw_event_test(transfer->event) == SW_OK;
    sw_gpu_leave(entered);
    return passed;
}

sw_status_t sw_cuda_salvage(sw_request_t *request)
{
    sw_message_t *message = request->receive.message;
    /* Until it is asked for in pieces, it is like any message that has no receive yet. */
    if (request->done == 0 && message->flow == SW_FLOW_NONE)
        return SW_OK;
    if (!sw_message_make_room(message))
        return SW_FAIL_MEMORY();
    if (request->done > message->held_end) {
        SW_TRY(sw_cuda_copy_now(request->cuda->gpu, message->held + message->held_end,
                                request->data + message->held_end,
                                request->done - message->held_end));
        message->held_end = request->done;
    }
    /* Left where they are, its pieces would hold up the sender's other tensors. */
    message->gpu = request->cuda->gpu;
    salvaging = true;
    sw_cuda_poll_soon();
    return SW_OK;
}

bool sw_cuda_poll_salvage(void)
{
    if (!salvaging)
        return false;
    salvaging = false;
    bool waiting = false;
    SW_LIST_EACH (in_groups, &sw_engine.groups) {
        SW_LIST_EACH (node, &SW_CONTAINER(in_groups, sw_group_t, in_groups)->messages) {
            sw_message_t *message = SW_CONTAINER(node, sw_message_t, in_group);
            if (!message->gpu || message->request || message->lost)
                continue;
            waiting |= !sw_cuda_hold_pieces(message);
            salvaging |= message->held_end < message->heading.layout.size;
        }
    }
    return waiting;
}

/* ---- Receiving again ---- */

bool sw_cuda_deliver_held(sw_request_t *request)
{
    sw_message_t *message = request->receive.message;
    if (request->done >= message->held_end)
        return true;
    if (!sw_cuda_is_ready(request))
        return false;
    sw_gpu_t *gpu = request->cuda->gpu;
    sw_status_t status = sw_cuda_copy_now(gpu, request->data, message->held, message->held_end);
    if (status != SW_OK) {
        sw_cuda_fail_group(request, status);
        return false;
    }
    request->done = message->held_end;
    if (request->done < request->layout.size)
        return true;
    sw_message_free(message, SW_FRAME_TAKEN);
    sw_request_complete(request);
    return false;
}

void sw_cuda_take_given_back(sw_request_t *request)
{
    if (request->receive.message->held_end == 0)
        return;
    int entered = sw_gpu_enter(request->cuda->gpu);
    for (int64_t end = sw_now() + MOMENT; !sw_cuda_is_ready(request) && sw_now() < end;)
        sched_yield();
    sw_cuda_deliver_held(request);
    sw_gpu_leave(entered);
}
