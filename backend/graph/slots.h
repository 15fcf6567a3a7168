/* The staging memory of captured transfers. It belongs to the sender's graph.
 *
 * A captured operation has fixed values, so no counter can order replays. Instead a slot has one
 * word. The sender waits for it to be 0, fills the slot, and writes its transfer's own number
 * there. The receiver waits for that number, empties the slot, and writes 0. So no receive ever
 * takes another send's bytes, whichever graphs are replayed.
 *
 * A later send of the same graph shares a slot only if the receiver had captured the earlier
 * receive by then. Its wait therefore keeps to the order in which the hosts ran, and closes no
 * cycle. */
#pragma once

#include "graph/graph.h"

/* Set a slot aside for a drafted send. SW_PENDING if that has dropped the lock. */
sw_status_t sw_slot_reserve(sw_graph_t *graph, const sw_request_t *send);
/* Give that slot to the send's transfer, and say in its OFFERED frame which arena that is in. */
sw_status_t sw_slot_take(sw_captured_t *captured, const sw_request_t *send, sw_control_t *offer);
/* The receiver has captured that transfer, so a later send may have its slot. */
void sw_slot_release(sw_captured_t *captured);
/* For a graph that has been destroyed. */
void sw_slots_free(sw_graph_t *graph);

/* For the receiver: find the slot that was offered. False if there can be no such slot. */
bool sw_slot_find(sw_captured_t *captured, int32_t arena);
/* SW_PENDING until `gpu` can read it. Waiters are woken then. */
sw_status_t sw_slot_reach(sw_captured_t *captured, sw_gpu_t *gpu);

/* Capture the wait for the slot, the copy and the word's change. It needs the GPU's context. */
sw_status_t sw_slot_capture_copy(const sw_captured_t *captured, void *tensor, void *stream);
