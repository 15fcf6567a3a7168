/* Testing and waiting for one request. */
#pragma once

#include "engine/request.h"

/* As the stream of a wait on a compound: for each part, the stream that it was posted on. */
#define SW_OWN_STREAMS ((void *)&sw_engine)

/* Someone waits for the request, so its unmatched sends should be buffered soon. */
void sw_request_hurry(sw_request_t *request);
sw_status_t sw_request_poll(sw_request_t *request);
/* With `stream`, returns once that stream is ordered after the request's CUDA copies. */
sw_status_t sw_request_await(sw_request_t *request, void *const *stream, int64_t timeout_ms);
