/* Slots between hosts, for what NCCL does not carry. The receiver has a mirror of the sender's
 * slot, and the hosts keep the two words in step: the bytes go one way as an ordinary CPU message,
 * and word that they have been read comes back. A graph wakes its host with a host function. */
#pragma once

#include "graph/graph.h"

/* After a relayed transfer's copy, capture the host function. This needs the GPU's context. */
sw_status_t sw_relay_capture(sw_captured_t *captured, void *stream);
/* Whether a host function has run since sw_relay_serve(). Needs no lock. */
bool sw_relay_is_wanted(void);
void sw_relay_serve(void);

/* The FILLED and FREED frames. False if they cannot be for that transfer. */
bool sw_relay_on_filled(sw_captured_t *captured, int64_t tag);
bool sw_relay_on_freed(sw_captured_t *captured);
