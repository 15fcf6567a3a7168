/* A CUDA graph that has captured transfers of ours on one GPU, until the program destroys it.
 *
 * A graph's branches may be run one after another, in any order that its edges allow, and the
 * driver cannot see what a wait on a word depends on. So each of our waits follows the one before
 * it, in the order of their capture. The ranks' hosts got through that order, and so their GPUs
 * will.
 *
 * NCCL's kernels follow the earlier waits, but have no edge to the later ones: that would forbid a
 * receive that is posted early. So they need the driver to run branches side by side. */
#pragma once

#include "graph/captured.h"

typedef struct sw_graph {
    sw_list_t in_all;
    sw_gpu_t *gpu;
    uint64_t capture; /* the driver's id for it */
    sw_event_t *latest;
    void *latest_stream; /* NULL until `latest` has been recorded */
    sw_list_t transfers; /* each holds a reference */
    int holds;           /* while nonzero, a call without the lock uses its memory */
    _Atomic bool destroyed;
    sw_list_t blocks, reserved, released; /* slots.c: arenas, and leases that no transfer has */
} sw_graph_t;

extern sw_list_t sw_graphs;
/* The watcher in replay.c sleeps on it. Waking it never blocks, so CUDA's callbacks may do that. */
extern _Atomic uint32_t sw_graph_futex;

/* The id of the capture that `stream` is in, or 0. */
sw_status_t sw_graph_capture_of(const sw_gpu_t *gpu, void *stream, uint64_t *capture_out);
/* The graph that `stream` is being captured into. It lasts while the lock is held or it has
 * `holds`. Release with sw_graph_free(), once it is `destroyed`. */
sw_status_t sw_graph_of(sw_gpu_t *gpu, void *stream, sw_graph_t **graph_out);
void sw_graph_free(sw_graph_t *graph);

/* Give the transfer a mark, and keep it for as long as the graph. */
sw_status_t sw_graph_add(sw_graph_t *graph, sw_captured_t *captured);

/* To keep waits on words in one chain, capture each after sw_graph_follow_latest() and before
 * sw_graph_set_latest(). These three need the GPU's context. */
sw_status_t sw_graph_follow_latest(sw_graph_t *graph, void *stream);
sw_status_t sw_graph_set_latest(sw_graph_t *graph, void *stream);
/* Capture a wait, which shows in the transfer's mark, for a word to have that value. */
sw_status_t sw_graph_await(const sw_captured_t *captured, sw_device_pointer_t word, uint32_t value,
                           void *stream);
