/* Takes back receives and barriers that their callers have given up, so that a retry finds what
 * they would have had. */
#pragma once

#include "engine/request.h"

/* How long a withdrawal waits for a barrier's tree to answer, or for a copy that stands still. */
#define SW_WITHDRAWAL_TIMEOUT (750 * SW_MS)

/* As sw_request_cancel() and sw_request_abandon(). The caller holds a reference, and the lock may
 * be dropped. Unless the tensors are `intact`, a message that has reached them is spent. */
bool sw_withdraw_pending(sw_request_t *request);
void sw_withdraw_for_good(sw_request_t *request, bool intact);
