#include "transfer/compound.h"

#include "engine/loss.h"
#include "transfer/post.h"

#include <stdlib.h>

/* The time that a compound's other parts get after one has lost its peer. */
#define ABORT_GRACE (250 * SW_MS)

/* ---- Drafts ---- */

void sw_draft_init(sw_draft_t *draft, sw_group_t *group)
{
    draft->group = group;
    draft->microbatch = 0;
    draft->check = NULL;
    sw_list_init(&draft->parts);
}

static void discard_part(sw_request_t *part)
{
    sw_transfer_unprepare(part);
    free(part->callback_context);
    sw_request_discard(part);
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
    SW_TRY(sw_transfer_new(kind, draft->group, tensor, route, &part));
    part->microbatch = draft->microbatch;
    sw_list_append(&draft->parts, &part->in_whole);
    if (part_out)
        *part_out = part;
    return SW_OK;
}

/* ---- Ending ---- */

static void complete_if_done(sw_request_t *compound)
{
    if (compound->compound.holds == 0 && sw_list_empty(&compound->compound.parts))
        sw_request_complete(compound);
}

void sw_compound_hold(sw_request_t *compound)
{
    compound->compound.holds++;
}

void sw_compound_resume(sw_request_t *compound)
{
    if (compound->waiters > 0)
        sw_wake_waiters_of(compound);
    compound->compound.holds--;
    complete_if_done(compound);
}

bool sw_compound_is_being_placed(const sw_request_t *compound)
{
    int holds = compound->compound.holds;
    if (holds == 0)
        return false;
    SW_EACH_PART (part, &compound->compound.parts)
        holds -= part->callback != NULL;
    return holds > 0;
}

static void on_part_completed(sw_request_t *part)
{
    sw_request_t *compound = part->whole;
    sw_list_remove(&part->in_whole);
    if (part->kind == SW_RECEIVE) {
        sw_request_hold(part);
        sw_list_append(&compound->compound.received, &part->in_whole);
        if (atomic_load(&compound->source) == SW_ANY_SOURCE)
            atomic_store(&compound->source, atomic_load(&part->source));
    }
    complete_if_done(compound);
}

static void forget_received(sw_request_t *compound)
{
    for (sw_list_t *node; (node = sw_list_pop(&compound->compound.received));)
        sw_request_release(sw_request_part(node));
}

static bool waits_for_a_peer(sw_request_t *compound)
{
    SW_EACH_PART (part, &compound->compound.parts) {
        if (!sw_request_has(part, SW_GPU_ENQUEUED))
            return true;
    }
    return false;
}

static void abort_overdue(int64_t now);
static SW_STATE sw_timer_t abort_timer = SW_TIMER(abort_overdue);

/* A compound cannot end while its parts borrow memory, and a wait for a dead peer must end. So the
 * group of one that still waits for its other peers after the grace is aborted. */
static void abort_overdue(int64_t now)
{
    SW_EACH_GROUP (group) {
        SW_EACH_REQUEST (compound, &group->compounds) {
            int64_t abort_at = compound->compound.abort_at;
            if (abort_at == 0 || !waits_for_a_peer(compound))
                continue;
            if (abort_at <= now)
                sw_group_halt(compound->group, sw_request_failure(compound));
            else
                sw_timer_set(&abort_timer, abort_at);
        }
    }
}

static void on_part_failed(const sw_request_t *part)
{
    sw_request_t *compound = part->whole;
    bool first = compound->failure == SW_OK;
    sw_request_record_failure(compound, part->failure);
    if (first)
        compound->lost_rank = part->lost_rank;
    if (sw_loss_is_of_a_peer(part->failure) && !compound->compound.abort_at) {
        compound->compound.abort_at = sw_now() + ABORT_GRACE;
        sw_timer_set(&abort_timer, compound->compound.abort_at);
    }
}

static const sw_request_ops_t compound_ops = {.kind = SW_COMPOUND,
                                              .destroy = forget_received,
                                              .part_failed = on_part_failed,
                                              .part_completed = on_part_completed};

/* ---- Posting ---- */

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
    sw_status_t status = sw_transfer_start(part);
    if (status == SW_OK) {
        sw_request_release(part); /* the engine's reference lasts while it is in the list */
        return SW_OK;
    }
    sw_list_remove(&part->in_whole);
    compound->compound.holds -= holds;
    discard_part(part);
    return status;
}

/* The caller has a hold on the compound, so it cannot complete halfway. */
static void start_all(sw_request_t *compound, sw_draft_t *draft)
{
    sw_status_t status = SW_OK;
    for (sw_list_t *node; status == SW_OK && (node = sw_list_pop(&draft->parts));)
        status = start_part(compound, sw_request_part(node));
    if (status == SW_OK)
        return;
    /* Earlier parts have left, and the peer would wait for the rest, so the group fails. */
    sw_request_record_failure(compound, status);
    sw_group_halt(compound->group, status);
}

sw_status_t sw_compound_extend(sw_request_t *compound, sw_draft_t *draft)
{
    sw_status_t status = sw_transfer_prepare_all(draft->group, &draft->parts);
    if (status == SW_OK)
        start_all(compound, draft);
    sw_draft_clear(draft);
    return status;
}

static sw_status_t post_locked(sw_request_t *compound, sw_draft_t *draft)
{
    sw_status_t status = sw_transfer_prepare_all(draft->group, &draft->parts);
    if (status == SW_OK && draft->check)
        status = draft->check(draft->group, &draft->parts);
    if (status == SW_OK) {
        compound->compound.holds = 1;
        sw_request_begin(compound);
        start_all(compound, draft);
        sw_transfer_launch(draft->group->timeout_ms);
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
        status = sw_request_new(&compound_ops, draft->group, (sw_route_t){.rank = SW_ANY_SOURCE},
                                &compound);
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
