#include "graph/graph.h"

#include "graph/marks.h"

#include <stdlib.h>

SW_STATE sw_list_t sw_graphs = SW_LIST_INIT(sw_graphs);
_Atomic uint32_t sw_graph_futex;

/* ---- Lifetime ---- */

static sw_status_t find_capture(void *stream, uint64_t *capture_out, void **handle_out)
{
    int state = SW_CU_CAPTURE_NONE;
    SW_TRY(SW_CU(cuStreamGetCaptureInfo_v2, stream, &state, capture_out, handle_out, NULL, NULL));
    if (state == SW_CU_CAPTURE_INVALIDATED)
        return SW_FAIL(SW_ERR_CUDA, "an earlier error has broken the stream's graph capture");
    if (state == SW_CU_CAPTURE_NONE)
        *capture_out = 0;
    return SW_OK;
}

sw_status_t sw_graph_capture_of(const sw_gpu_t *gpu, void *stream, uint64_t *capture_out)
{
    *capture_out = 0;
    if (sw_gpu_refuse_capture(gpu, stream) == SW_OK) /* the cheapest way to ask */
        return SW_OK;
    SW_USE_CONTEXT(gpu);
    return find_capture(stream, capture_out, NULL);
}

/* On a thread of the driver's, once the graph, its executables and their launches have all gone. */
static void on_destroyed(void *graph)
{
    ((sw_graph_t *)graph)->destroyed = true;
    sw_futex_ring(&sw_graph_futex);
}

/* From here on only on_destroyed() ends the graph's record, also after a failure. */
static sw_status_t bind_lifetime(sw_graph_t *graph, void *handle, void *object)
{
    sw_list_init(&graph->transfers);
    sw_list_init(&graph->blocks);
    sw_list_init(&graph->reserved);
    sw_list_init(&graph->released);
    sw_list_append(&sw_graphs, &graph->in_all);
    sw_status_t status = sw_event_get(graph->gpu, &graph->latest);
    if (status == SW_OK)
        status = SW_CU(cuGraphRetainUserObject, handle, object, 1, SW_CU_USER_OBJECT_MOVE);
    if (status != SW_OK) {
        graph->capture = 0;
        sw_driver.cuUserObjectRelease(object, 1);
    }
    return status;
}

sw_status_t sw_graph_of(sw_gpu_t *gpu, void *stream, sw_graph_t **graph_out)
{
    SW_ENTER_GPU(gpu);
    uint64_t capture;
    void *handle, *object;
    SW_TRY(find_capture(stream, &capture, &handle));
    if (!capture)
        return SW_FAIL(SW_ERR_INVALID, "its stream's graph capture has ended");
    for (sw_list_t *node = sw_graphs.prev; node != &sw_graphs; node = node->prev) {
        *graph_out = SW_CONTAINER(node, sw_graph_t, in_all);
        if ((*graph_out)->capture == capture && (*graph_out)->gpu == gpu)
            return SW_OK;
    }
    sw_graph_t *graph = *graph_out = malloc(sizeof *graph);
    if (!graph)
        return SW_FAIL_MEMORY();
    *graph = (sw_graph_t){.gpu = gpu, .capture = capture};
    sw_status_t status =
        SW_CU(cuUserObjectCreate, &object, graph, on_destroyed, 1, SW_CU_USER_OBJECT_NO_SYNC);
    if (status == SW_OK)
        return bind_lifetime(graph, handle, object);
    free(graph);
    return status;
}

sw_status_t sw_graph_add(sw_graph_t *graph, sw_captured_t *captured)
{
    SW_TRY(sw_mark_get(&captured->mark));
    captured->graph = graph;
    sw_list_append(&graph->transfers, &sw_captured_hold(captured)->in_graph);
    return SW_OK;
}

void sw_graph_free(sw_graph_t *graph)
{
    for (sw_captured_t *each; (each = SW_LIST_POP(&graph->transfers, sw_captured_t, in_graph));) {
        sw_mark_put(each->mark);
        each->graph = NULL;
        sw_captured_put(each);
    }
    if (graph->latest)
        sw_event_put(graph->gpu, graph->latest);
    sw_list_remove(&graph->in_all);
    free(graph);
}

/* ---- Capturing ---- */

sw_status_t sw_graph_follow_latest(sw_graph_t *graph, void *stream)
{
    if (!graph->latest_stream || sw_stream_same(graph->latest_stream, stream))
        return SW_OK;
    return SW_CU(cuStreamWaitEvent, stream, graph->latest->handle, 0);
}

sw_status_t sw_graph_set_latest(sw_graph_t *graph, void *stream)
{
    graph->latest_stream = stream;
    return SW_CU(cuEventRecord, graph->latest->handle, stream);
}

sw_status_t sw_graph_await(const sw_captured_t *captured, sw_device_pointer_t word, uint32_t value,
                           void *stream)
{
    const sw_gpu_t *gpu = captured->graph->gpu;
    SW_TRY(sw_mark_set(captured->mark, gpu, stream));
    SW_TRY(SW_CU(cuStreamWaitValue32_v2, stream, word, value, SW_CU_WAIT_VALUE_EQ));
    return sw_mark_clear(captured->mark, gpu, stream);
}
