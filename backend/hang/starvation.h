/* Fails the waits that are blocked because this process has run out of file descriptors; see
 * "Shortages" in engine/peer.h. */
#pragma once

#include "engine/request.h"

/* An sw_condition_fn: whether a shortage keeps the request from moving, even after another try. */
bool sw_starvation_holds_up(void *request);
/* SW_ERR_TIMEOUT with the cause, if a shortage blocks the request. The request stays posted. */
sw_status_t sw_starvation_check(const sw_request_t *request);
