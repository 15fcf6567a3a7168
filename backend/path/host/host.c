#include "path/host/host.h"

#include "base/copy.h"
#include "path/host/proxied.h"
#include "transfer/budget.h"
#include "transfer/message.h"
#include "transfer/send.h"

#include <inttypes.h>

static unsigned flags(const sw_request_t *request)
{
    bool unanswered = request->kind == SW_SEND && request->send.announced &&
                      request->send.host.state != SW_SEND_STREAMING;
    return unanswered && !request->claim.blocker && !sw_budget_allows(sw_request_peer(request), 0)
               ? SW_NEEDS_RECEIVE
               : 0;
}

static void explain(const sw_request_t *request, sw_wording_t wording, sw_text_t *text)
{
    if (wording == SW_IN_REPORT)
        sw_send_report_no_room(request, "STAGEWIRE_SEND_BUDGET", text);
    else
        sw_text_append(text,
                       ": that rank has posted no receive for it, and buffers at most %" PRIu64
                       " bytes (STAGEWIRE_SEND_BUDGET)",
                       sw_request_peer(request)->send_budget);
}

static bool describe(sw_group_t *group, int rank, sw_text_t *text)
{
    sw_link_t *link = &group->members[rank].peer->link;
    link->transport->describe(link, text);
    return true;
}

static sw_status_t copy_out(const sw_request_t *receive, void *to)
{
    sw_copy(to, receive->data, receive->layout.size);
    return SW_OK;
}

const sw_path_ops_t sw_host_path = {
    .name = "host memory",
    .memory = SW_MEMORY_CPU,
    .inline_max = SW_INLINE_MAX,
    .flags = flags,
    .explain = explain,
    .describe = describe,
    .send = sw_host_send,
    .matched = sw_host_matched,
    .answered = sw_host_answered,
    .fetch = sw_host_fetch,
    .hurry = sw_host_hurry,
    .unblock = sw_host_unblock,
    .send_from_copy = sw_host_send_from_copy,
    .withdraw = sw_host_withdraw,
    .drop_payload = sw_proxied_end_fetch,
    .rewind = sw_host_rewind,
    .unmatch = sw_host_unmatch,
    .copy_out = copy_out,
    .redeliver = sw_host_redeliver,
};
