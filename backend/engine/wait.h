/* Testing and waiting for one request, and knowing what this process waits for. */
#pragma once

#include "engine/request.h"

/* As the stream of a wait on a compound: for each part, the stream that it was posted on. */
#define SW_OWN_STREAMS ((void *)&sw_engine)

/* Someone waits for the request, so its unmatched sends should be buffered soon. */
void sw_request_hurry(sw_request_t *request);
sw_status_t sw_request_poll(sw_request_t *request);
/* With `stream`, returns once that stream is ordered after the request's CUDA copies. */
sw_status_t sw_request_await(sw_request_t *request, void *const *stream, int64_t timeout_ms);
/* The same, and then sw_engine_leave(), most of which a small receive can skip. */
sw_status_t sw_request_await_and_leave(sw_request_t *request, void *const *stream,
                                       int64_t timeout_ms);

/* Gives the request that holds a post up, or NULL. It is not called again after that. */
typedef sw_request_t *(*sw_laggard_fn)(void *argument);
/* Blocks inside a post until there is none. Each counts as this thread's wait meanwhile, so that
 * reports and timeouts follow it. */
sw_status_t sw_wait_for_laggards(sw_laggard_fn find, void *argument, int64_t timeout_ms);

/* ---- What the process waits for: awaited.c ---- */

/* A caller looks at a request in flight. Its wait starts now, unless it is under way. */
void sw_wait_note(sw_request_t *request, int64_t now);
/* A caller is about to block on a request in flight. Release with sw_wait_end(). */
void sw_wait_begin(sw_request_t *request);
void sw_wait_end(sw_request_t *request);
/* For a request that can be waited for no longer. */
void sw_wait_forget(sw_request_t *request);
/* Sets the message of a timeout: who waits for whom. Drops the lock, and the request may complete
 * meanwhile. Gives SW_ERR_TIMEOUT, or SW_ERR_INTERRUPTED. */
sw_status_t sw_wait_explain_timeout(sw_request_t *request, int64_t timeout_ms);

/* Blocked on, or polled a moment ago. */
bool sw_wait_is_active_on_host(const sw_request_t *request, int64_t now);
/* The same, or waited for on a GPU. */
bool sw_wait_is_active(const sw_request_t *request, int64_t now);
/* The wait that best stands for this process, or NULL if nothing waits. */
sw_request_t *sw_wait_current(int64_t now);
/* The part that speaks for a compound, or the request itself. */
const sw_request_t *sw_wait_first_part(const sw_request_t *request);
