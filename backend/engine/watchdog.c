#include "engine/watchdog.h"

#include "engine/inquiry.h"
#include "engine/loss.h"
#include "engine/outside_wait.h"
#include "engine/peer.h"
#include "engine/wait.h"

#define LOOK_PERIOD (90 * SW_MS)
#define ELECTION_TIME (500 * SW_MS)
#define TICK (10 * SW_MS)
/* A slow stage is reported again only after a pause, which grows by this factor each time. */
enum { QUIET_GROWTH = 4, FINDINGS_REMEMBERED = 8 };

typedef struct claim {
    sw_ending_t ending;
    uint64_t length, culprit, claimant;
} claim_t;

static struct watchdog {
    int64_t next_look_at;
    sw_inquiry_t *inquiry;
    int64_t waited_since; /* of the wait that it is about */
    uint64_t group_id;

    claim_t best;
    int64_t election_ends_at; /* 0 if there is none */
    sw_report_t report;       /* ours */

    struct {
        claim_t claim;
        int64_t at;
    } reported[FINDINGS_REMEMBERED];
    unsigned reports;
    int64_t quiet_time, quiet_until;
} dog;

void sw_watchdog_reset(bool forked)
{
    if (dog.inquiry && !forked)
        sw_inquiry_end(dog.inquiry, NULL);
    dog = (struct watchdog){0};
}

/* ---- The election ---- */

static bool may_be_healthy(sw_ending_t ending)
{
    return ending <= SW_ENDING_ANY_SOURCE;
}

static bool was_reported_since(const claim_t *claim, int64_t time)
{
    for (unsigned i = 0; i < SW_MIN(dog.reports, (unsigned)FINDINGS_REMEMBERED); i++) {
        const claim_t *known = &dog.reported[i].claim;
        if (dog.reported[i].at >= time && known->culprit == claim->culprit &&
            may_be_healthy(known->ending) == may_be_healthy(claim->ending))
            return true;
    }
    return false;
}

static bool beats(const claim_t *a, const claim_t *b)
{
    if (a->ending != b->ending)
        return a->ending > b->ending;
    return a->length != b->length ? a->length > b->length : a->claimant < b->claimant;
}

static sw_control_t frame_for(const claim_t *claim)
{
    return (sw_control_t){.type = SW_FRAME_CLAIM,
                          .flags = (uint8_t)claim->ending,
                          .subject = claim->culprit,
                          .count = claim->length,
                          .detail = claim->claimant};
}

static bool consider(const claim_t *claim, int64_t now)
{
    /* A straggler from the last election must not start another. */
    if (dog.election_ends_at ? !beats(claim, &dog.best)
                             : was_reported_since(claim, now - 2 * ELECTION_TIME))
        return false;
    dog.best = *claim;
    if (!dog.election_ends_at)
        dog.election_ends_at = now + ELECTION_TIME;
    sw_engine_wake_by(SW_TIMER_WATCHDOG, dog.election_ends_at);
    sw_peer_tell_all(frame_for(claim), NULL, 0);
    return true;
}

void sw_watchdog_on_claim(const sw_control_t *frame)
{
    claim_t claim = {(sw_ending_t)frame->flags, frame->count, frame->subject, frame->detail};
    if (claim.claimant != sw_engine.endpoint.address.id)
        consider(&claim, sw_now());
}

static void close_election(int64_t now)
{
    dog.election_ends_at = 0;
    dog.reported[dog.reports % FINDINGS_REMEMBERED].claim = dog.best;
    dog.reported[dog.reports++ % FINDINGS_REMEMBERED].at = now;
    if (may_be_healthy(dog.best.ending)) {
        int64_t last = SW_MAX(dog.quiet_time, SW_MAX(sw_engine.settings.hang_time, SW_SECOND));
        dog.quiet_time = SW_MIN(last, 86400 * SW_SECOND) * QUIET_GROWTH;
        dog.quiet_until = now + dog.quiet_time;
    }
    if (dog.best.claimant == sw_engine.endpoint.address.id)
        sw_engine_log("%s", dog.report.text.chars);
}

static void conclude_inquiry(int64_t now)
{
    sw_report_t report;
    bool found = sw_inquiry_end(dog.inquiry, &report);
    dog.inquiry = NULL;
    if (!found || (may_be_healthy(report.ending) && now < dog.quiet_until))
        return;
    claim_t claim = {report.ending, (uint64_t)report.length, report.culprit,
                     sw_engine.endpoint.address.id};
    if (was_reported_since(&claim, dog.waited_since) || !consider(&claim, now))
        return;
    dog.report = report;
    /* A stopped rank passes nothing on, and may be all that links the ranks on its two sides. */
    const sw_group_t *group = sw_group_find(dog.group_id);
    for (int i = 0; group && report.ending >= SW_ENDING_SILENT && i < group->near_count; i++)
        sw_peer_tell(group->members[group->near[i]].peer, frame_for(&claim));
}

void sw_watchdog_on_timer(int64_t now)
{
    sw_outside_wait_on_timer(now);
    if (dog.inquiry && sw_inquiry_is_over(dog.inquiry, now))
        conclude_inquiry(now);
    if (dog.election_ends_at && now >= dog.election_ends_at)
        close_election(now);
    if (dog.inquiry || dog.election_ends_at)
        sw_engine_wake_by(SW_TIMER_WATCHDOG, dog.inquiry ? now + TICK : dog.election_ends_at);
}

/* ---- Looking ---- */

/* It asks again whenever the wait has doubled, since a slow rank may have become a stuck one. */
static void inquire_if_due(sw_request_t *wait, int64_t now)
{
    int64_t waited = now - wait->waited_since, hang_time = sw_engine.settings.hang_time;
    bool asked_before = dog.waited_since == wait->waited_since;
    if (hang_time == 0 || dog.inquiry || waited < (asked_before ? wait->inquire_after : hang_time))
        return;
    wait->inquire_after = 2 * waited;
    dog.waited_since = wait->waited_since;
    dog.group_id = wait->group->by_id.key[0];
    dog.inquiry = sw_inquiry_begin(wait);
    sw_engine_wake_by(SW_TIMER_WATCHDOG, now + TICK);
}

void sw_watchdog_look(int64_t now)
{
    if (now < dog.next_look_at)
        return;
    dog.next_look_at = now + LOOK_PERIOD;
    sw_request_t *wait = sw_wait_current(now);
    if (wait && !sw_loss_give_up_on_stranded(sw_wait_first_part(wait)))
        inquire_if_due(wait, now);
}
