#include "engine/join.h"

#include "base/system.h"
#include "engine/liveness.h"
#include "engine/peer.h"
#include "engine/progress.h"
#include "engine/rendezvous.h"
#include "engine/shortage.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WATCH_PERIOD (500 * SW_MS)

static void add_near(sw_group_t *group, int rank)
{
    if (rank < 0 || rank >= group->size || group->members[rank].will_tell)
        return;
    group->members[rank].will_tell = group->members[rank].in_touch = true;
    if (rank == group->rank)
        return;
    int place = group->near_count++;
    for (; place > 0 && group->near[place - 1] > rank; place--)
        group->near[place] = group->near[place - 1];
    group->near[place] = rank;
}

/* The relation is symmetric. */
static void find_near_members(sw_group_t *group)
{
    for (int step = -SW_NEAR_DISTANCE; step <= SW_NEAR_DISTANCE; step++)
        add_near(group, ((group->rank + step) % group->size + group->size) % group->size);
    add_near(group, sw_group_parent(group));
    add_near(group, sw_group_first_child(group));
    add_near(group, sw_group_first_child(group) + 1);
}

static sw_group_t *new_group(const sw_group_config_t *config)
{
    sw_group_t *group = calloc(1, sizeof *group + (size_t)config->size * sizeof *group->members);
    if (!group)
        return NULL;
    group->generation = sw_engine.generation;
    group->rank = config->rank;
    group->watched = (config->rank + 1) % config->size;
    group->size = config->size;
    group->timeout_ms = config->timeout_ms;
    group->first_leaver.barriers_passed = UINT64_MAX;
    snprintf(group->name, sizeof group->name, "%s", config->name ? config->name : "");
    sw_list_init(&group->transfers);
    sw_list_init(&group->barriers);
    sw_list_init(&group->collectives);
    sw_list_init(&group->compounds);
    sw_list_init(&group->messages);
    for (int rank = 0; rank < config->size; rank++)
        group->members[rank].job_rank = config->job_ranks ? config->job_ranks[rank] : rank;
    find_near_members(group);
    return group;
}

/* ---- The table of a large group goes down a tree ---- */

static size_t table_size(const sw_group_t *group)
{
    return (size_t)group->size * sizeof(sw_card_t);
}

bool sw_group_on_table(sw_group_t *group, const void *bytes, size_t size)
{
    if (!group->table || size > table_size(group) - group->table_received)
        return false;
    memcpy((char *)group->table + group->table_received, bytes, size);
    group->table_received += size;
    sw_engine.news = true;
    return true;
}

static bool has_table(void *argument)
{
    const sw_group_t *group = argument;
    return group->table_received == table_size(group);
}

static sw_status_t await_table(sw_group_t *group, const sw_group_config_t *config, int64_t deadline)
{
    int readers = sw_rendezvous_readers(group->size);
    sw_status_t status = group->rank < readers ? SW_OK : SW_ERR_TIMEOUT;
    /* A member may have gone after it had passed the table on, so that gets one more look. */
    for (bool doomed = false; status == SW_ERR_TIMEOUT && sw_now() < deadline;) {
        status = sw_progress_until(has_table, group, SW_MIN(deadline, sw_now() + WATCH_PERIOD));
        if (status == SW_ERR_TIMEOUT && sw_shortage_check_accepting() != SW_OK)
            return SW_FAIL(SW_ERR_SYSTEM, "%s could not make a group: %s",
                           sw_group_self_text(group).chars, sw_last_error());
        if (status != SW_ERR_TIMEOUT || !config->job)
            continue;
        sw_status_t members =
            sw_liveness_probe_members(config->job, config->job_ranks, config->size);
        if (members != SW_OK && doomed)
            return SW_FAIL(members, "%s could not make a group: %s",
                           sw_group_self_text(group).chars, sw_last_error());
        doomed = members != SW_OK;
    }
    if (status != SW_ERR_TIMEOUT)
        return status;
    return SW_FAIL(status, "%s timed out waiting for rank %d to pass on the table of members",
                   sw_group_self_text(group).chars,
                   group->members[(group->rank - readers) / 2].job_rank);
}

static void pass_table_on(sw_group_t *group)
{
    int first = sw_rendezvous_readers(group->size) + 2 * group->rank;
    for (int rank = first; rank < SW_MIN(first + 2, group->size); rank++) {
        for (size_t done = 0; done < table_size(group); done += SW_DATA_MAX)
            sw_group_tell_more(group, rank, (sw_control_t){.type = SW_FRAME_TABLE},
                               (char *)group->table + done,
                               SW_MIN(SW_DATA_MAX, table_size(group) - done));
    }
}

/* ---- Joining ---- */

static sw_status_t seat_members(sw_group_t *group, uint64_t id)
{
    const sw_card_t *cards = group->table, *mine = &cards[group->rank];
    if (group->state != SW_GROUP_JOINING)
        return sw_group_usable(group);
    if (mine->group_id != id)
        return SW_FAIL(SW_ERR_STORE, "two groups named \"%s\" are being made in one store at once",
                       group->name);
    for (int rank = 0; rank < group->size; rank++) {
        sw_member_t *member = &group->members[rank];
        if (!(member->peer = sw_peer_meet(&cards[rank], mine)))
            return SW_FAIL_MEMORY();
        member->group_id = cards[rank].group_id;
        group->leaves_host |= sw_peer_is_remote(member->peer);
        group->uses_nccl |= mine->has_nccl && member->peer->has_nccl && member->peer->why_tcp;
        if (!sw_host_shares_loopback(&mine->host, &cards[rank].host))
            group->inet = mine->inet;
    }
    group->id = cards[0].group_id;
    group->state = SW_GROUP_OPEN;
    pass_table_on(group);
    sw_liveness_start(group);
    return SW_OK;
}

static sw_status_t meet_members(sw_group_t *group, const sw_group_config_t *config, uint64_t id)
{
    int64_t started_at = sw_now(), deadline = sw_deadline(config->timeout_ms);
    sw_engine_lock();
    group->holds_engine = true;
    sw_table_insert(&sw_engine.groups_by_id, &group->by_id, id, 0);
    sw_list_append(&sw_engine.groups, &group->in_groups);
    SW_TRY(sw_engine_leave(sw_trace_open(group->members[group->rank].job_rank)));

    SW_TRY(sw_rendezvous(config, id, deadline, group->table));
    sw_engine_lock();
    sw_status_t status = await_table(group, config, deadline);
    if (status == SW_OK)
        status = seat_members(group, id);
    if (status == SW_OK) {
        free(group->table);
        group->table = NULL;
        sw_engine.posted_at = sw_now();
        if (sw_tracing())
            sw_trace_group(group, started_at);
    }
    return sw_engine_leave(status);
}

sw_status_t sw_group_join(const sw_group_config_t *config, sw_group_t **group_out)
{
    uint64_t id;
    SW_TRY(sw_random(&id, sizeof id));
    sw_group_t *group = new_group(config);
    if (!group)
        return SW_FAIL_MEMORY();
    group->table = malloc(table_size(group));
    sw_status_t status = group->table ? sw_engine_acquire() : SW_FAIL_MEMORY();
    if (status == SW_OK)
        status = meet_members(group, config, id);
    if (status == SW_OK) {
        *group_out = group;
        return SW_OK;
    }
    sw_text_t error = sw_error_save();
    if (group->holds_engine)
        sw_group_leave(group, false);
    free(group->table);
    free(group);
    return SW_FAIL(status, "%s", error.chars);
}
