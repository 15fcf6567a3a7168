/* Watches over replays, which the program launches without a call of ours.
 *
 * While any graph holds a transfer, a thread looks at the marks. A wait that lasts gets a request
 * of its own, and so a deadline and a place in hang reports. The same thread frees
 * what a destroyed graph held. */
#pragma once

#include "graph/graph.h"

/* As sw_graph_of(), for a graph that will be watched with that group's timeout at least. */
sw_status_t sw_replay_watch(const sw_request_t *request, void *stream, sw_graph_t **graph_out);
