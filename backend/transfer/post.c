#include "transfer/post.h"

#include "member/roll_call.h"
#include "transfer/overlap.h"
#include "transfer/receive.h"
#include "transfer/retry.h"
#include "transfer/send.h"

void sw_transfer_init(sw_request_t *request, sw_request_kind_t kind, sw_group_t *group,
                      const sw_tensor_t *tensor, const sw_layout_t *layout, sw_route_t route)
{
    sw_request_init(request, kind == SW_SEND ? &sw_send_ops : &sw_receive_ops, group, tensor,
                    layout, route);
    if (kind == SW_SEND)
        sw_list_init(&request->send.source.in_streams);
}

sw_status_t sw_transfer_new(sw_request_kind_t kind, sw_group_t *group, const sw_tensor_t *tensor,
                            sw_route_t route, sw_request_t **request_out)
{
    sw_layout_t layout = {0};
    if (tensor)
        SW_TRY(sw_layout_of(tensor, &layout));
    sw_request_t *request = sw_request_allocate(&layout);
    if (!request)
        return SW_FAIL_MEMORY();
    sw_transfer_init(request, kind, group, tensor, &layout, route);
    *request_out = request;
    return SW_OK;
}

static bool select_default(sw_request_t *request)
{
    const sw_path_ops_t *path = sw_default_path();
    request->path =
        sw_payload_memory(request->memory, request->layout.size) == path->memory ? path : NULL;
    return request->path;
}

/* SW_PENDING if a path has dropped the lock after another had chosen. */
static sw_status_t try_selecting(sw_group_t *group, sw_list_t *parts)
{
    bool all = true;
    SW_EACH_PART (part, parts)
        all &= select_default(part);
    for (int i = all ? 0 : sw_path_count() - 1; i > 0; i--)
        SW_TRY(sw_engine.paths[i]->select(sw_engine.paths[i], group, parts));
    return SW_OK;
}

static sw_status_t select_paths(sw_group_t *group, sw_list_t *parts)
{
    sw_status_t status;
    while ((status = try_selecting(group, parts)) == SW_PENDING)
        continue;
    return status;
}

/* ---- Preparing ---- */
/* A receive needs the link too, since that is what shows the sender's death. */
sw_status_t sw_request_reach_peer(const sw_request_t *request)
{
    const sw_member_t *member = &request->group->members[request->rank];
    SW_TRY(sw_peer_dial(member->peer));
    if (!member->owed_leave)
        sw_roll_call_member(request->group, request->rank);
    return SW_OK;
}

void sw_transfer_unprepare(sw_request_t *request)
{
    if (request->claim.order)
        sw_overlap_release(request);
    SW_CALL_PATH(request, release);
    request->path = NULL;
}

static sw_status_t prepare(sw_request_t *request)
{
    if (request->rank != SW_ANY_SOURCE)
        SW_TRY(sw_request_reach_peer(request));
    sw_status_t status = sw_overlap_claim(request);
    if (status == SW_OK && request->path->prepare)
        status = request->path->prepare(request);
    if (status != SW_OK)
        sw_transfer_unprepare(request);
    return status;
}

sw_status_t sw_transfer_prepare_all(sw_group_t *group, sw_list_t *parts)
{
    SW_TRY(sw_group_usable(group));
    bool sends = false;
    SW_EACH_PART (part, parts) {
        sends |= part->kind == SW_SEND;
        if (group->retry_guards[part->kind])
            SW_TRY(sw_retry_check(part, sends));
    }
    SW_TRY(select_paths(group, parts));
    SW_EACH_PART (part, parts)
        SW_TRY(prepare(part));
    return SW_OK;
}

sw_status_t sw_transfer_start(sw_request_t *request)
{
    sw_status_t status = sw_overlap_order(request);
    if (status == SW_OK && request->path->enlist)
        status = request->path->enlist(request);
    if (status == SW_OK) {
        if (request->kind == SW_SEND)
            status = sw_send_start(request);
        else
            sw_receive_start(request);
        sw_engine_note_post();
    }
    if (status != SW_OK)
        sw_transfer_unprepare(request);
    return status;
}

void sw_transfer_launch(int64_t timeout_ms)
{
    for (const sw_path_ops_t *const *path = sw_engine.paths; *path; path++) {
        if ((*path)->launch)
            (*path)->launch(timeout_ms);
    }
}

sw_status_t sw_transfer_post(sw_request_t *request)
{
    sw_group_t *group = request->group;
    SW_TRY(sw_group_usable(group));
    if (group->retry_guards[request->kind])
        SW_TRY(sw_retry_check(request, false));
    if (!select_default(request)) {
        sw_list_t alone;
        sw_list_init(&alone);
        sw_list_append(&alone, &request->in_whole);
        sw_status_t status = select_paths(group, &alone);
        sw_list_remove(&request->in_whole);
        SW_TRY(status);
    }
    SW_TRY(prepare(request));
    return sw_transfer_start(request);
}
