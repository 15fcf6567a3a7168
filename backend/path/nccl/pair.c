#include "path/nccl/pair.h"

#include "member/departure.h"
#include "path/nccl/nccl.h"

#include <stdlib.h>

/* A communicator costs threads, GPU memory and up to seconds, and a pipeline needs two. */
enum { MOST_PAIRS = 16 };
#define LONGEST_OPENING (30 * SW_SECOND)

SW_STATE sw_list_t sw_pairs = SW_LIST_INIT(sw_pairs);
static SW_STATE int count;

sw_pair_t *sw_pair_find(const sw_group_t *group, int rank)
{
    SW_FOR_EACH (sw_pair_t, pair, in_all, &sw_pairs) {
        if (pair->group == group && pair->rank == rank)
            return pair;
    }
    return NULL;
}

sw_pair_t *sw_pair_get(sw_group_t *group, int rank)
{
    sw_pair_t *pair = sw_pair_find(group, rank);
    const sw_peer_t *peer = group->members[rank].peer;
    if (pair || count == MOST_PAIRS || rank == group->rank || sw_link_shares_memory(&peer->link) ||
        !sw_nccl_is_loaded_at(&sw_nccl_path, peer))
        return pair;
    /* One order for all groups, so that proposals never wait for each other in a circle. */
    bool leads = sw_peer_id(group->members[group->rank].peer) < sw_peer_id(peer);
    sw_nccl_lane_t *lane = sw_nccl_get_lane(group, (sw_route_t){rank, SW_CHANNEL_PART, 0}, leads);
    if (!lane || !(pair = malloc(sizeof *pair)))
        return NULL;
    *pair = (sw_pair_t){.group = group, .rank = rank, .leads = leads, .lane = lane};
    lane->paired = true;
    sw_list_init(&pair->parcels);
    sw_list_append(&sw_pairs, &pair->in_all);
    count++;
    return pair;
}

void sw_pair_free(sw_pair_t *pair)
{
    if (pair->event)
        sw_event_put(pair->lane->comm.gpu, pair->event);
    pair->lane->paired = pair->lane->open_and_idle = false;
    sw_list_remove(&pair->in_all);
    count--;
    free(pair);
}

sw_status_t sw_pair_check(const sw_pair_t *pair)
{
    if (pair->lane->failure != SW_OK)
        return sw_nccl_failure(pair->lane);
    if (sw_nccl_is_declined(pair->lane))
        return SW_FAIL(SW_ERR_CUDA, "%s", pair->lane->cause);
    return sw_departure_check_member(pair->group, pair->rank);
}

bool sw_pair_is_whole(const sw_pair_t *pair)
{
    return pair->group && !pair->has_failed_there &&
           sw_departure_check_member(pair->group, pair->rank) == SW_OK;
}

bool sw_pair_takes(sw_pair_t *pair, sw_gpu_t *gpu)
{
    if (!pair->lane->comm.gpu)
        pair->lane->comm.gpu = gpu;
    return pair->lane->comm.gpu == gpu;
}

bool sw_pair_open(sw_pair_t *pair, bool reason, int64_t now)
{
    sw_nccl_lane_t *lane = pair->lane;
    if (lane->open_and_idle)
        return true;
    if (!lane->comm.gpu || !(pair->leads ? reason || lane->asked_here : lane->asked_there))
        return false;
    if (!pair->opening_since)
        pair->opening_since = now;
    sw_nccl_advance_opening(lane);
    lane->open_and_idle = lane->here == SW_VERDICT_READY && lane->there == SW_VERDICT_READY;
    if (lane->open_and_idle)
        pair->opening_since = 0;
    else if (now - pair->opening_since > LONGEST_OPENING)
        sw_pair_give_up(pair, SW_FAIL(SW_ERR_CUDA, "it did not start in time"));
    return lane->open_and_idle;
}

void sw_pair_stop_opening(sw_pair_t *pair)
{
    if (!pair->opening_since)
        return;
    pair->opening_since = 0;
    if (pair->group && sw_nccl_is_declined(pair->lane))
        sw_nccl_advance_opening(pair->lane);
    else
        sw_nccl_give_up(pair->lane, SW_ERR_CLOSED);
}

void sw_pair_give_up(sw_pair_t *pair, sw_status_t status)
{
    sw_nccl_give_up(pair->lane, status);
    if (!pair->given_up && status == SW_ERR_CUDA)
        sw_nccl_log_fallback(pair->lane);
    pair->given_up = true;
}

void sw_pair_post(const sw_pair_t *pair, sw_ride_step_t step, uint64_t detail, const void *body,
                  size_t size)
{
    sw_control_t frame = {.type = SW_FRAME_RIDE, .flags = (uint8_t)step, .detail = detail};
    if (pair->group)
        sw_group_post_with_body(pair->group, pair->rank, frame, body, size);
}

void sw_ride_post_about(sw_group_t *group, int rank, sw_ride_step_t step, uint64_t id)
{
    if (group)
        sw_group_post_control(
            group, rank,
            (sw_control_t){.type = SW_FRAME_RIDE, .flags = (uint8_t)step, .count = id});
}
