/* Writes the trace that STAGEWIRE_TRACE asks for. A killed process loses no record, but for the
 * last moment of a burst of small messages. */
#pragma once

#include "engine/engine.h"
#include "engine/trace_format.h"

static inline bool sw_tracing(void)
{
    return sw_engine.trace != NULL;
}

/* Does nothing if the setting is off or the trace is open. Release with sw_trace_close(). */
sw_status_t sw_trace_open(int job_rank);
void sw_trace_close(void);
/* Write no record for this request, which represents a wait and carries no message. */
void sw_trace_omit(sw_request_t *request);

/* The rest are called only while sw_tracing(). If the disk fills or the file is cut short, that
 * ends with a warning. */

void sw_trace_group(const sw_group_t *group, int64_t started_at);
void sw_trace_note_post(sw_request_t *request, int64_t posted_at);
/* Write the request's record. Later calls for the same request do nothing. */
void sw_trace_request(sw_request_t *request);
void sw_trace_wait(const sw_request_t *request, int64_t began_at);
/* For a wait whose times are not known yet. */
sw_trace_record_t sw_trace_describe_wait(const sw_request_t *request, sw_trace_kind_t kind);
void sw_trace_write(const sw_trace_record_t *record);
