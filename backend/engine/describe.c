#include "engine/describe.h"

#include "engine/barrier.h"
#include "engine/receive.h"
#include "engine/send.h"

#include <inttypes.h>

/* The heading's source stands for the other end, whichever way the message goes. */
static void append_message(sw_text_t *text, const sw_heading_t *heading, const char *preposition)
{
    if (heading->channel & SW_CHANNEL_VALUE)
        sw_text_append(text, "a value");
    else
        sw_text_append(text, "%s%s", heading->memory == SW_MEMORY_CUDA ? "CUDA " : "",
                       sw_layout_text(&heading->layout).chars);
    if (heading->source == SW_ANY_SOURCE)
        sw_text_append(text, " %s any rank", preposition);
    else
        sw_text_append(text, " %s rank %d", preposition,
                       heading->group->members[heading->source].job_rank);
    static const char *const channels[] = {
        [SW_CHANNEL_TAGGED] = "with tag",
        [SW_CHANNEL_FORWARD] = "going forward from stage",
        [SW_CHANNEL_BACKWARD] = "going backward to stage",
    };
    if (heading->channel == SW_CHANNEL_PART)
        sw_text_append(text, " as part of a value");
    else
        sw_text_append(text, " %s %" PRId64, channels[heading->channel % SW_CHANNEL_VALUE],
                       heading->tag);
}

sw_text_t sw_heading_text(const sw_heading_t *heading)
{
    sw_text_t text = {""};
    append_message(&text, heading, "from");
    return text;
}

sw_text_t sw_request_text(const sw_request_t *request)
{
    if (request->kind == SW_BARRIER)
        return (sw_text_t){"pass a barrier"};
    if (request->kind == SW_COMPOUND)
        return (sw_text_t){"place a value"}; /* otherwise a part speaks for it */
    bool sending = request->kind == SW_SEND;
    sw_text_t text = {""};
    sw_heading_t heading = {.group = request->group,
                            .source = request->rank,
                            .channel = request->channel,
                            .tag = request->tag,
                            .memory = request->memory,
                            .layout = request->layout};
    sw_text_append(&text, sending ? "send " : "receive ");
    append_message(&text, &heading, sending ? "to" : "from");
    return text;
}

void sw_request_explain_timeout(sw_request_t *request, int64_t timeout_ms)
{
    if (request->kind == SW_COMPOUND && !sw_list_empty(&request->compound.parts))
        request = SW_CONTAINER(request->compound.parts.next, sw_request_t, in_whole);
    sw_text_t text = sw_group_self_text(request->group);
    sw_text_append(&text, " timed out after %g s waiting to %s", (double)timeout_ms / 1000,
                   sw_request_text(request).chars);
    if (request->cuda && request->cuda->queued)
        sw_text_append(&text, ": the copy is queued on the GPU, behind unfinished work");
    else if (request->kind == SW_SEND)
        sw_send_explain(request, &text);
    else if (request->kind == SW_RECEIVE)
        sw_receive_explain(request, &text);
    else if (request->kind == SW_BARRIER)
        sw_barrier_explain(request, &text);
    sw_error_set("%s", text.chars);
}
