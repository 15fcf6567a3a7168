/* Times how long a CUDA stream stood waiting for a transfer, for the trace.
 *
 * The stream passes one event before the wait and one after. A GPU gives only the time between
 * events, so a third, on our idle side stream, ties them to the host's clock. */
#include "engine/cuda.h"

#include <sched.h>
#include <stdlib.h>

enum { BEFORE, AFTER, ANCHOR, EVENTS };

struct sw_stream_wait {
    sw_list_t in_engine;
    sw_gpu_t *gpu;
    void *stream, *events[EVENTS];
    int64_t recorded_at[EVENTS];
    sw_trace_record_t record;
};

static void free_wait(sw_stream_wait_t *wait)
{
    int entered = sw_gpu_enter(wait->gpu);
    for (int i = 0; i < EVENTS && wait->events[i]; i++)
        sw_driver.cuEventDestroy_v2(wait->events[i]);
    sw_gpu_leave(entered);
    sw_list_remove(&wait->in_engine);
    free(wait);
}

/* On failure the wait is freed, and the trace goes without it. */
static bool record(sw_stream_wait_t *wait, int which, void *stream)
{
    int entered = sw_gpu_enter(wait->gpu);
    bool recorded = sw_driver.cuEventCreate(&wait->events[which], 0) == SW_CU_SUCCESS &&
                    sw_driver.cuEventRecord(wait->events[which], stream) == SW_CU_SUCCESS;
    sw_gpu_leave(entered);
    wait->recorded_at[which] = sw_now();
    if (!recorded)
        free_wait(wait);
    return recorded;
}

static const sw_request_t *first_on_gpu(const sw_request_t *request)
{
    if (request->kind != SW_COMPOUND)
        return request;
    SW_LIST_EACH (node, &request->compound.parts) {
        const sw_request_t *part = SW_CONTAINER(node, sw_request_t, in_whole);
        if (part->cuda)
            return part;
    }
    return NULL;
}

sw_stream_wait_t *sw_stream_wait_begin(const sw_request_t *request, void *stream, bool own_streams)
{
    const sw_request_t *transfer = first_on_gpu(request);
    sw_stream_wait_t *wait = transfer ? malloc(sizeof *wait) : NULL;
    if (!wait)
        return NULL;
    *wait = (sw_stream_wait_t){.gpu = transfer->cuda->gpu,
                               .stream = own_streams ? transfer->stream : stream};
    sw_list_init(&wait->in_engine);
    return record(wait, BEFORE, wait->stream) ? wait : NULL;
}

void sw_stream_wait_end(sw_stream_wait_t *wait, const sw_request_t *request)
{
    wait->record = sw_trace_describe_wait(request, SW_TRACE_STREAM_WAIT);
    if (!record(wait, AFTER, wait->stream))
        return;
    sw_list_append(&sw_engine.stream_waits, &wait->in_engine);
    sw_cuda_poll_soon();
}

static bool elapsed(const sw_stream_wait_t *wait, int from, int to, int64_t *time_out)
{
    float milliseconds = 0;
    int entered = sw_gpu_enter(wait->gpu);
    int result = sw_driver.cuEventElapsedTime(&milliseconds, wait->events[from], wait->events[to]);
    sw_gpu_leave(entered);
    *time_out = (int64_t)((double)milliseconds * (double)SW_MS);
    return result != SW_CU_NOT_READY;
}

/* The anchor gives `end`. A late anchor makes the wait look early, but no event passes before it is
 * recorded. */
static void write_and_free(sw_stream_wait_t *wait, int64_t length, int64_t end)
{
    int64_t earliest = SW_MAX(wait->recorded_at[AFTER], wait->recorded_at[BEFORE] + length);
    wait->record.end = SW_MAX(end, earliest);
    wait->record.start = wait->record.end - length;
    if (sw_tracing())
        sw_trace_write(&wait->record);
    free_wait(wait);
}

/* False if its stream has not got past it. */
static bool advance(sw_stream_wait_t *wait)
{
    int64_t length, since;
    if (!elapsed(wait, BEFORE, AFTER, &length))
        return false;
    if ((wait->events[ANCHOR] || record(wait, ANCHOR, wait->gpu->side_stream)) &&
        elapsed(wait, AFTER, ANCHOR, &since))
        write_and_free(wait, length, wait->recorded_at[ANCHOR] - since);
    return true;
}

bool sw_stream_waits_poll(void)
{
    SW_LIST_EACH (node, &sw_engine.stream_waits) {
        if (!advance(SW_CONTAINER(node, sw_stream_wait_t, in_engine)))
            break;
    }
    return !sw_list_empty(&sw_engine.stream_waits);
}

void sw_stream_waits_close(void)
{
    for (int64_t deadline = sw_now() + 20 * SW_MS; sw_stream_waits_poll() && sw_now() < deadline;)
        sched_yield();
    for (sw_list_t *node; (node = sw_list_pop(&sw_engine.stream_waits));) {
        sw_stream_wait_t *wait = SW_CONTAINER(node, sw_stream_wait_t, in_engine);
        int64_t length;
        if (elapsed(wait, BEFORE, AFTER, &length)) /* only its anchor is missing */
            write_and_free(wait, length, 0);
        else
            free_wait(wait);
    }
}
