/* Requests and messages in words, for errors. */
#pragma once

#include "engine/message.h"

/* For a request in flight, such as "receive float32[4] from rank 1 with tag 0". */
sw_text_t sw_request_text(const sw_request_t *request);
/* Such as "float32[4] from rank 1 with tag 0". */
sw_text_t sw_heading_text(const sw_heading_t *heading);

/* Sets the message of a timeout: who waits for whom. For a barrier this drops the lock a moment. */
void sw_request_explain_timeout(sw_request_t *request, int64_t timeout_ms);
