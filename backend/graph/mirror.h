/* Slots between hosts. The receiver has a mirror of the sender's slot, and the two proxies keep the
 * two words in step, so a replay needs neither engine.
 *
 * After its copy, each graph writes its transfer's number to a second word, which triggers a
 * standing job. The sender's ships the slot and writes that number to the mirror's word. The
 * receiver's has no bytes, and writes 0 to the sender's. */
#pragma once

#include "graph/graph.h"

/* These do nothing for a transfer on one host, or on a lane. */

/* After the transfer's copy, capture the trigger. This needs the GPU's context. */
sw_status_t sw_mirror_capture(sw_captured_t *captured, void *stream);
/* Post the standing job, once the transfer is in a graph and `window` is known. Release with
 * sw_proxy_withdraw(). */
void sw_mirror_start(sw_captured_t *captured);
/* Whether a replay would need nothing more of this engine. Waiters are woken when that changes. */
bool sw_mirror_is_ready(const sw_captured_t *captured);
