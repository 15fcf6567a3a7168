/* A store may hold anything from earlier groups of the same name, finished or not, so nothing in it
 * is believed unless it repeats a random number made for this round:
 *
 *   1. Rank 0 publishes its card. Its group id names the round.
 *   2. Each other rank publishes its card, marked with the round that it last saw.
 *   3. Once all cards bear its round, rank 0 publishes the table of them.
 *   4. A rank accepts the table that holds its own group id. */
#include "engine/rendezvous.h"

#include "engine/frames.h"
#include "engine/liveness.h"
#include "engine/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SHORTEST_NAP (100 * SW_US)
#define LONGEST_NAP (100 * SW_MS)
#define WATCH_AFTER (250 * SW_MS)
enum { TABLE = -1, MAX_RANKS_LISTED = 16 };

typedef struct meeting {
    const sw_group_config_t *config;
    sw_card_t mine, *cards;
    int64_t started_at, deadline;
    bool doomed; /* a member was gone before the last look at the store */
} meeting_t;

static int job_rank(const meeting_t *meeting, int rank)
{
    return meeting->config->job_ranks ? meeting->config->job_ranks[rank] : rank;
}

/* `slot` is a rank, or TABLE. */
static sw_text_t key_for(const meeting_t *meeting, int slot)
{
    sw_text_t key = {""};
    sw_text_append(&key, "stagewire/%s/", meeting->config->name ? meeting->config->name : "");
    if (slot == TABLE)
        sw_text_append(&key, "table");
    else
        sw_text_append(&key, "%d", slot);
    return key;
}

static sw_status_t store_status(const char *error)
{
    return error ? SW_FAIL(SW_ERR_STORE, "the store failed while a group was made: %s", error)
                 : SW_OK;
}

static sw_status_t publish(const meeting_t *meeting, int slot, const sw_card_t *cards, int count)
{
    const sw_store_t *store = meeting->config->store;
    return store_status(store->set(store->context, key_for(meeting, slot).chars, cards,
                                   (size_t)count * sizeof *cards));
}

/* What the store does not have reads as zeros. */
static sw_status_t fetch(const meeting_t *meeting, int slot, sw_card_t *cards, int count)
{
    const sw_store_t *store = meeting->config->store;
    size_t capacity = (size_t)count * sizeof *cards, size;
    memset(cards, 0, capacity);
    return store_status(
        store->get(store->context, key_for(meeting, slot).chars, cards, capacity, &size));
}

static sw_status_t name_the_missing(const meeting_t *meeting)
{
    sw_text_t missing = {""};
    sw_card_t card;
    int count = 0;
    for (int rank = 1; rank < meeting->config->size && count < MAX_RANKS_LISTED; rank++) {
        SW_TRY(fetch(meeting, rank, &card, 1));
        if (card.round != meeting->mine.round)
            sw_text_append(&missing, "%srank %d", count++ ? ", " : "", job_rank(meeting, rank));
    }
    if (count == 0 || meeting->mine.round == 0) {
        missing.chars[0] = 0;
        sw_text_append(&missing, "rank %d", job_rank(meeting, 0));
    }
    return SW_FAIL(SW_ERR_TIMEOUT, "rank %d timed out after %g s waiting for %s to join a group",
                   job_rank(meeting, meeting->config->rank),
                   (double)meeting->config->timeout_ms / 1000, missing.chars);
}

/* A member may have gone after it had played its part, so the store gets one more look. */
static sw_status_t check_members(meeting_t *meeting)
{
    const sw_group_config_t *config = meeting->config;
    sw_engine_lock();
    sw_status_t status =
        sw_engine_leave(sw_liveness_probe_members(config->job, config->job_ranks, config->size));
    if (status != SW_OK && meeting->doomed)
        return SW_FAIL(status, "rank %d could not make a group: %s",
                       job_rank(meeting, config->rank), sw_last_error());
    meeting->doomed = status != SW_OK;
    return SW_OK;
}

/* The longer the wait has been, the less often the store is asked. */
static sw_status_t nap(meeting_t *meeting)
{
    int64_t now = sw_now();
    if (now >= meeting->deadline)
        return name_the_missing(meeting);
    if (meeting->config->job && now - meeting->started_at > WATCH_AFTER)
        SW_TRY(check_members(meeting));
    int64_t length = SW_MAX(SHORTEST_NAP, SW_MIN((now - meeting->started_at) / 8, LONGEST_NAP));
    struct timespec time = sw_timespec(length);
    nanosleep(&time, NULL);
    return sw_check_interrupt();
}

static sw_status_t lead(meeting_t *meeting)
{
    meeting->mine.round = meeting->mine.group_id;
    meeting->cards[0] = meeting->mine;
    SW_TRY(publish(meeting, 0, &meeting->mine, 1));
    for (int rank = 1; rank < meeting->config->size;) {
        SW_TRY(fetch(meeting, rank, &meeting->cards[rank], 1));
        if (meeting->cards[rank].round == meeting->mine.round)
            rank++;
        else
            SW_TRY(nap(meeting));
    }
    return publish(meeting, TABLE, meeting->cards, meeting->config->size);
}

static sw_status_t follow(meeting_t *meeting)
{
    const sw_group_config_t *config = meeting->config;
    for (;;) {
        /* In this order: rank 0 may publish our table and go straight on to its next round. */
        sw_card_t leader;
        SW_TRY(fetch(meeting, 0, &leader, 1));
        if (meeting->mine.round != 0) {
            SW_TRY(fetch(meeting, TABLE, meeting->cards, config->size));
            if (meeting->cards[config->rank].group_id == meeting->mine.group_id)
                return SW_OK;
        }
        if (leader.round != meeting->mine.round) {
            meeting->mine.round = leader.round;
            SW_TRY(publish(meeting, config->rank, &meeting->mine, 1));
        }
        SW_TRY(nap(meeting));
    }
}

static sw_status_t check_card(const meeting_t *meeting, int rank)
{
    const sw_card_t *mine = &meeting->mine, *card = &meeting->cards[rank];
    int me = job_rank(meeting, meeting->config->rank), other = job_rank(meeting, rank);
    if (card->protocol != mine->protocol)
        return SW_FAIL(SW_ERR_UNSUPPORTED,
                       "rank %d runs Stagewire %s, which cannot talk to the "
                       "%.20s of rank %d",
                       me, mine->version, card->version, other);
    if (card->group_size != mine->group_size)
        return SW_FAIL(SW_ERR_INVALID, "rank %d gives the group's size as %d, but rank %d as %d",
                       me, (int)mine->group_size, other, (int)card->group_size);
    if (memcmp(&card->host, &mine->host, sizeof mine->host) != 0)
        return SW_FAIL(
            SW_ERR_UNSUPPORTED,
            "rank %d (on %s) and rank %d (on %.64s) are on different hosts, or in different "
            "network namespaces; all members of a Stagewire group must share one",
            me, mine->host_name, other, card->host_name);
    return SW_OK;
}

static sw_status_t exchange(meeting_t *meeting)
{
    SW_TRY(meeting->config->rank == 0 ? lead(meeting) : follow(meeting));
    for (int rank = 0; rank < meeting->config->size; rank++)
        SW_TRY(check_card(meeting, rank));
    return SW_OK;
}

sw_status_t sw_rendezvous(const sw_group_config_t *config, sw_card_t mine, sw_card_t **cards_out)
{
    mine.protocol = SW_PROTOCOL;
    snprintf(mine.version, sizeof mine.version, "%s", SW_VERSION);
    mine.group_size = config->size;
    mine.host = sw_host_identify();
    gethostname(mine.host_name, sizeof mine.host_name - 1);
    meeting_t meeting = {config,
                         mine,
                         calloc((size_t)config->size, sizeof mine),
                         sw_now(),
                         sw_deadline(config->timeout_ms),
                         false};
    if (!meeting.cards)
        return SW_FAIL_MEMORY();
    sw_status_t status = exchange(&meeting);
    if (status == SW_OK)
        *cards_out = meeting.cards;
    else
        free(meeting.cards);
    return status;
}
