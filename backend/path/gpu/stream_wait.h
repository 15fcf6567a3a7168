/* Waiting on a stream: the caller is blocked only until the copies are queued. */
#pragma once

#include "engine/request.h"

/* As the stream of a wait on a compound: for each part, the stream that it was posted on. */
#define SW_OWN_STREAMS ((void *)&sw_engine)

/* As sw_request_wait_stream(), for any request. The second form also drops the lock. */
sw_status_t sw_request_await_stream(sw_request_t *request, void *stream, int64_t timeout_ms);
sw_status_t sw_request_await_stream_and_leave(sw_request_t *request, void *stream,
                                              int64_t timeout_ms);
