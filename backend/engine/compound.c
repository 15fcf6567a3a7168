#include "engine/compound.h"

#include "engine/accord.h"
#include "engine/cuda.h"
#include "engine/group.h"
#include "engine/loss.h"
#include "engine/nccl_lane.h"
#include "engine/overlap.h"
#include "engine/progress.h"
#include "engine/resend.h"
#include "engine/wait.h"

#include <stdlib.h>

/* The time that a compound's other parts get after one has lost its peer. */
#define STRANDED_GRACE (250 * SW_MS)

/* ---- Drafts ---- */

void sw_draft_init(sw_draft_t *draft, sw_group_t *group)
{
    draft->group = group;
    sw_list_init(&draft->parts);
}

static void discard_part(sw_request_t *part)
{
    sw_request_unprepare(part);
    free(part->callback_context);
    part->group = NULL; /* an inquiry may still hold it */
    sw_request_release(part);
}

void sw_draft_clear(sw_draft_t *draft)
{
    for (sw_list_t *node; (node = sw_list_pop(&draft->parts));)
        discard_part(sw_request_part(node));
}

sw_status_t sw_draft_add(sw_draft_t *draft, sw_request_kind_t kind, const sw_tensor_t *tensor,
                         sw_route_t route, sw_request_t **part_out)
{
    sw_request_t *part;
    SW_TRY(sw_request_new(kind, draft->group, tensor, route, &part));
    sw_list_append(&draft->parts, &part->in_whole);
    if (part_out)
        *part_out = part;
    return SW_OK;
}

/* ---- Posting ---- */

/* SW_PENDING if the lock was dropped after the lanes had been chosen. */
static sw_status_t open_ways(sw_draft_t *draft)
{
    if (draft->group->leaves_host)
        SW_TRY(sw_nccl_open(draft->group, &draft->parts));
    SW_LIST_EACH (node, &draft->parts)
        SW_TRY(sw_cuda_open_outbox(sw_request_part(node)));
    return SW_OK;
}

static sw_status_t prepare_all(sw_draft_t *draft)
{
    SW_TRY(sw_group_usable(draft->group));
    bool sends = false; /* a verb's sends come first */
    SW_LIST_EACH (node, &draft->parts) {
        sends |= sw_request_part(node)->kind == SW_SEND;
        SW_TRY(sw_resend_check(sw_request_part(node), sends));
        SW_TRY(sw_cuda_open_gpu(sw_request_part(node)));
    }
    sw_status_t status;
    while ((status = open_ways(draft)) == SW_PENDING)
        continue;
    SW_TRY(status);
    SW_LIST_EACH (node, &draft->parts)
        SW_TRY(sw_request_prepare(sw_request_part(node)));
    return SW_OK;
}

static sw_status_t start_part(sw_request_t *compound, sw_request_t *part)
{
    bool holds = part->callback != NULL;
    compound->compound.holds += holds;
    if (part->kind == SW_SEND && !compound->compound.sends) {
        compound->compound.sends = true;
        compound->compound.sent = sw_request_route(part);
    }
    part->whole = compound;
    sw_list_append(&compound->compound.parts, &part->in_whole);
    sw_status_t status = sw_request_start(part);
    if (status == SW_OK) {
        sw_request_release(part); /* the engine's reference lasts while it is in the list */
        return SW_OK;
    }
    sw_list_remove(&part->in_whole);
    compound->compound.holds -= holds;
    discard_part(part);
    return status;
}

/* The caller holds the compound open. */
static void start_all(sw_request_t *compound, sw_draft_t *draft)
{
    sw_status_t status = SW_OK;
    for (sw_list_t *node; status == SW_OK && (node = sw_list_pop(&draft->parts));)
        status = start_part(compound, sw_request_part(node));
    if (status == SW_OK)
        return;
    /* The peer has been promised the rest, and would wait for it. */
    sw_request_record_failure(compound, status);
    sw_group_halt(compound->group, status);
}

sw_status_t sw_compound_extend(sw_request_t *compound, sw_draft_t *draft)
{
    sw_status_t status = prepare_all(draft);
    if (status == SW_OK)
        start_all(compound, draft);
    sw_draft_clear(draft);
    return status;
}

static sw_status_t post_locked(sw_request_t *compound, sw_draft_t *draft)
{
    sw_status_t status = prepare_all(draft);
    if (status == SW_OK)
        status = sw_accord_check(draft->group, &draft->parts);
    if (status == SW_OK) {
        compound->compound.holds = 1;
        sw_request_begin(compound);
        start_all(compound, draft);
        sw_nccl_launch(draft->group->timeout_ms);
        sw_compound_resume(compound);
    }
    sw_draft_clear(draft);
    return status;
}

sw_status_t sw_draft_post(sw_draft_t *draft, sw_status_t drafting, sw_request_t **compound_out)
{
    sw_request_t *compound;
    sw_status_t status = drafting;
    if (status == SW_OK)
        status = sw_request_new(SW_COMPOUND, draft->group, NULL,
                                (sw_route_t){.rank = SW_ANY_SOURCE}, &compound);
    if (status != SW_OK) {
        sw_draft_clear(draft);
        return status;
    }
    sw_list_init(&compound->compound.parts);
    sw_list_init(&compound->compound.received);
    sw_engine_lock();
    status = sw_engine_leave(post_locked(compound, draft));
    if (status == SW_OK)
        *compound_out = compound;
    else
        sw_request_release(compound);
    return status;
}

/* NCCL runs a batch's transfers all at once, so one that shares memory with an earlier transfer
 * goes in a launch of its own, after that has ended. */
static sw_status_t await_earlier(sw_request_t *request, int64_t timeout_ms)
{
    sw_status_t status = SW_OK;
    for (sw_request_t *earlier; status == SW_OK && (earlier = sw_overlap_find_earlier(request));) {
        atomic_fetch_add(&earlier->references, 1);
        sw_nccl_launch(timeout_ms);
        status = sw_request_await(earlier, NULL, timeout_ms);
        if (earlier->kind == SW_RECEIVE && earlier->failure != SW_OK)
            status = sw_overlap_fail_relay(request, earlier);
        sw_request_release(earlier);
    }
    return status;
}

static sw_status_t post_each_locked(sw_draft_t *draft, sw_request_t **requests_out)
{
    SW_TRY(prepare_all(draft));
    int64_t timeout_ms = draft->group->timeout_ms;
    for (sw_list_t *node; (node = sw_list_pop(&draft->parts));) {
        sw_request_t *request = *requests_out++ = sw_request_part(node);
        sw_status_t status = request->lane ? await_earlier(request, timeout_ms) : SW_OK;
        if (status == SW_OK)
            status = sw_group_usable(draft->group); /* a part can fail the group */
        if (status == SW_OK)
            status = sw_request_start(request);
        if (status != SW_OK) { /* others are in flight, so this becomes its outcome */
            sw_request_unprepare(request);
            sw_request_begin(request);
            sw_request_fail(request, status);
        }
    }
    sw_nccl_launch(timeout_ms);
    return SW_OK;
}

sw_status_t sw_draft_post_each(sw_draft_t *draft, sw_status_t drafting, sw_request_t **requests_out)
{
    sw_engine_lock();
    sw_status_t status = drafting == SW_OK ? post_each_locked(draft, requests_out) : drafting;
    sw_draft_clear(draft);
    return sw_engine_leave(status);
}

/* ---- Ending ---- */

static void complete_if_done(sw_request_t *compound)
{
    if (compound->compound.holds == 0 && sw_list_empty(&compound->compound.parts))
        sw_request_complete(compound);
}

void sw_compound_resume(sw_request_t *compound)
{
    sw_engine.news |= compound->waiters > 0;
    compound->compound.holds--;
    complete_if_done(compound);
}

void sw_compound_on_part_complete(sw_request_t *part)
{
    sw_request_t *compound = part->whole;
    sw_list_remove(&part->in_whole);
    if (part->kind == SW_RECEIVE) {
        atomic_fetch_add(&part->references, 1);
        sw_list_append(&compound->compound.received, &part->in_whole);
        if (atomic_load(&compound->source) == SW_ANY_SOURCE)
            atomic_store(&compound->source, atomic_load(&part->source));
    }
    complete_if_done(compound);
}

void sw_compound_forget_received(sw_request_t *compound)
{
    for (sw_list_t *node; (node = sw_list_pop(&compound->compound.received));)
        sw_request_release(sw_request_part(node));
}

void sw_compound_on_part_failure(const sw_request_t *part)
{
    sw_request_t *compound = part->whole;
    bool first = compound->failure == SW_OK;
    sw_request_record_failure(compound, part->failure);
    if (first)
        compound->lost_rank = part->lost_rank;
    if (sw_loss_is_of_a_peer(part->failure) && !compound->compound.stranded_at) {
        compound->compound.stranded_at = sw_now() + STRANDED_GRACE;
        sw_engine_wake_by(SW_TIMER_PATROL, compound->compound.stranded_at);
    }
}

static bool waits_for_a_peer(sw_request_t *compound)
{
    SW_LIST_EACH (node, &compound->compound.parts) {
        if (!sw_request_is_queued(sw_request_part(node)))
            return true;
    }
    return false;
}

void sw_compound_end_stranded(sw_group_t *group)
{
    SW_LIST_EACH (node, &group->compounds) {
        sw_request_t *compound = SW_CONTAINER(node, sw_request_t, in_group);
        int64_t stranded_at = compound->compound.stranded_at;
        if (stranded_at == 0 || !waits_for_a_peer(compound))
            continue;
        if (stranded_at <= sw_now()) {
            sw_group_halt(group, sw_request_failure(compound));
            return;
        }
        sw_engine_wake_by(SW_TIMER_PATROL, stranded_at);
    }
}
