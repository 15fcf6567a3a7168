/* What happens while a link cannot be opened or read, usually for lack of descriptors.
 *
 * The step is tried again until it works, and nothing is dropped meanwhile. If that takes more than
 * a moment, the cause is logged, and whoever waits for that link is told. */
#pragma once

#include "engine/request.h"

/* Record how a step went, with this thread's error, and have it tried again if it failed. `*since`
 * is when it began to fail, or 0. */
void sw_shortage_note(int64_t *since, sw_status_t status);
/* After the steps have been tried again: fails the receives that someone waits for in vain. */
void sw_shortage_review(void);
/* Whether a shortage keeps the request from moving, even after another try. */
bool sw_shortage_stalls(const sw_request_t *request);
/* If it does, SW_ERR_TIMEOUT with the cause: as after any timeout, the request is still posted. */
sw_status_t sw_shortage_check(const sw_request_t *request);
/* An error if connections cannot be accepted. */
sw_status_t sw_shortage_check_accepting(void);
