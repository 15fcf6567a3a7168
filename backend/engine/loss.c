#include "engine/loss.h"

#include "engine/peer.h"
#include "engine/wait.h"

#include <string.h>

/* A group may be aborted on purpose, so an abort explains only the failures that follow it soon. */
#define ABORT_RELEVANCE (60 * SW_SECOND)

static bool is_relevant_at(int64_t time)
{
    const sw_loss_t *loss = &sw_engine.first_loss;
    int64_t age = time - sw_engine.first_loss_learnt_at;
    return loss->process && age >= 0 && (loss->died || age < ABORT_RELEVANCE);
}

static void adopt(const sw_loss_t *loss, int64_t now)
{
    if (!is_relevant_at(now))
        sw_engine.first_loss_learnt_at = now;
    sw_engine.first_loss = *loss;
    sw_peer_tell_all((sw_control_t){.type = SW_FRAME_FIRST_LOSS}, loss, sizeof *loss);
}

void sw_loss_note(const sw_member_t *member, bool died, const char *cause)
{
    int64_t now = sw_now();
    sw_loss_t loss = {sw_peer_id(member->peer), sw_read_clock(CLOCK_REALTIME), died,
                      member->job_rank, ""};
    memccpy(loss.cause, cause, 0, sizeof loss.cause - 1);
    if (!is_relevant_at(now))
        adopt(&loss, now);
}

bool sw_loss_on_rumour(const void *body, size_t size)
{
    sw_loss_t loss;
    if (size != sizeof loss)
        return false;
    memcpy(&loss, body, size);
    loss.cause[sizeof loss.cause - 1] = 0;
    const sw_loss_t *known = &sw_engine.first_loss;
    int64_t now = sw_now();
    /* Each rumour that we pass on is earlier than the last, so they die out. */
    bool earlier = loss.process != known->process && loss.realtime < known->realtime;
    if (loss.process && (is_relevant_at(now) ? earlier : loss.realtime > known->realtime))
        adopt(&loss, now);
    return true;
}

/* ---- Naming the first ---- */

static _Thread_local int last_lost_rank = -1;

int sw_last_lost_rank(void)
{
    return last_lost_rank;
}

void sw_loss_blame(int job_rank)
{
    last_lost_rank = job_rank;
}

static bool went_after_the_first(const sw_member_t *member)
{
    int64_t time = member->presence == SW_MEMBER_PRESENT ? sw_now() : member->departed_at;
    return member->peer && is_relevant_at(time) &&
           sw_engine.first_loss.process != sw_peer_id(member->peer);
}

static int rank_behind(const sw_member_t *member)
{
    return went_after_the_first(member) ? sw_engine.first_loss.job_rank : member->job_rank;
}

void sw_loss_add_context(const sw_member_t *member)
{
    sw_loss_blame(rank_behind(member));
    if (went_after_the_first(member))
        sw_error_set("%s; after that, %s", sw_engine.first_loss.cause, sw_last_error());
}

int sw_loss_first_rank(const sw_group_t *group, int rank)
{
    if (group->failure != SW_OK)
        return group->lost_rank;
    if (rank != SW_ANY_SOURCE && group->members[rank].presence != SW_MEMBER_PRESENT)
        return rank_behind(&group->members[rank]);
    if (group->first_lost.how != SW_MEMBER_PRESENT)
        return rank_behind(&group->members[group->first_lost.rank]);
    if (rank != SW_ANY_SOURCE) /* it has refused a message, and is about to say that it leaves */
        return rank_behind(&group->members[rank]);
    if (group->first_leaver.how != SW_MEMBER_PRESENT)
        return rank_behind(&group->members[group->first_leaver.rank]);
    return is_relevant_at(sw_now()) ? sw_engine.first_loss.job_rank : -1;
}

/* ---- Stranded ranks ---- */

static sw_control_t stranded_frame(void)
{
    return (sw_control_t){.type = SW_FRAME_STRANDED, .count = sw_engine.stranded};
}

void sw_loss_brief(sw_peer_t *peer)
{
    if (is_relevant_at(sw_now()))
        sw_peer_tell_more(peer, (sw_control_t){.type = SW_FRAME_FIRST_LOSS}, &sw_engine.first_loss,
                          sizeof sw_engine.first_loss);
    if (sw_engine.stranded)
        sw_peer_tell(peer, stranded_frame());
}

void sw_loss_note_setback(sw_status_t status)
{
    if (sw_loss_is_of_a_peer(sw_engine.setback))
        return;
    sw_engine.setback = status;
    sw_engine.setback_at = sw_now();
    *(char *)mempcpy(sw_engine.setback_text, sw_last_error(),
                     strnlen(sw_last_error(), sizeof sw_engine.setback_text - 1)) = 0;
    sw_loss_review();
}

void sw_loss_carry_on(void)
{
    sw_engine.setback = SW_OK;
    if (!sw_engine.stranded)
        return;
    sw_engine.stranded = false;
    sw_peer_tell_all(stranded_frame(), NULL, 0);
}

void sw_loss_review(void)
{
    if (sw_loss_is_of_a_peer(sw_engine.setback) && sw_engine.settings.recovery_time > 0)
        sw_engine_wake_by(SW_TIMER_STRANDED,
                          sw_engine.setback_at + sw_engine.settings.recovery_time);
}

void sw_loss_on_timer(int64_t now)
{
    const sw_peer_t *first = sw_peer_find(sw_engine.first_loss.process);
    bool someone_died = sw_engine.first_loss.died || (first && first->gone);
    if (!sw_loss_is_of_a_peer(sw_engine.setback) || sw_engine.stranded || !someone_died)
        return;
    if (sw_wait_current(now))
        sw_engine.setback_at = now;
    if (now < sw_engine.setback_at + sw_engine.settings.recovery_time) {
        sw_loss_review();
        return;
    }
    /* Those that share only collectives with us may have no link yet. */
    SW_LIST_EACH (node, &sw_engine.groups) {
        const sw_group_t *group = SW_CONTAINER(node, sw_group_t, in_groups);
        for (int i = 0; group->state == SW_GROUP_OPEN && i < group->near_count; i++)
            sw_peer_dial(group->members[group->near[i]].peer);
    }
    sw_engine.stranded = true;
    sw_peer_tell_all(stranded_frame(), NULL, 0);
}

static const sw_member_t *stranded_blocker(const sw_request_t *wait)
{
    const sw_group_t *group = wait->group;
    bool needs_all = wait->kind == SW_BARRIER || wait->kind == SW_COLLECTIVE;
    for (int i = 0; needs_all && i < group->near_count; i++) {
        if (group->members[group->near[i]].peer->stranded)
            return &group->members[group->near[i]];
    }
    if (wait->rank == SW_ANY_SOURCE || sw_request_is_moving(wait))
        return NULL;
    return group->members[wait->rank].peer->stranded ? &group->members[wait->rank] : NULL;
}

bool sw_loss_give_up_on_stranded(const sw_request_t *wait)
{
    const sw_member_t *member = stranded_blocker(wait);
    if (!member)
        return false;
    /* Failing one transfer alone would pair that rank's next message with the wrong receive. */
    sw_loss_blame(sw_engine.first_loss.job_rank);
    sw_group_halt(wait->group,
                  SW_FAIL(SW_ERR_PEER_DIED, "%s; after that, rank %d failed and has not carried on",
                          sw_engine.first_loss.cause, member->job_rank));
    return true;
}
