/* Which rank holds which stage. Pure arithmetic, described in stagewire.h. */
#include "base/error.h"

#include <limits.h>
#include <stdbool.h>

static sw_status_t check_range(const char *name, int value, int least, int most)
{
    if (value >= least && value <= most)
        return SW_OK;
    return SW_FAIL(SW_ERR_INVALID, "%s is %d, but must be %d to %d", name, value, least, most);
}

static sw_status_t check(const sw_placement_t *placement, const int *output)
{
    SW_REQUIRE(placement);
    SW_REQUIRE(output);
    SW_TRY(check_range("ranks", placement->ranks, 1, SW_MAX_RANKS));
    SW_TRY(check_range("stages_per_rank", placement->stages_per_rank, 1, SW_MAX_STAGES_PER_RANK));
    SW_TRY(check_range("the placement's style", (int)placement->style, SW_STYLE_LOOP, SW_STYLE_V));
    if (placement->style == SW_STYLE_V && placement->stages_per_rank != 2)
        return SW_FAIL(SW_ERR_INVALID, "stages_per_rank is %d, but the v placement needs 2",
                       placement->stages_per_rank);
    return SW_OK;
}

static int last_stage(const sw_placement_t *placement)
{
    return placement->ranks * placement->stages_per_rank - 1;
}

static int rank_of(const sw_placement_t *placement, int stage)
{
    bool coming_back = placement->style == SW_STYLE_V && stage >= placement->ranks;
    return coming_back ? last_stage(placement) - stage : stage % placement->ranks;
}

sw_status_t sw_placement_rank(const sw_placement_t *placement, int stage, int *rank_out)
{
    SW_TRY(check(placement, rank_out));
    SW_TRY(check_range("the stage", stage, 0, last_stage(placement)));
    *rank_out = rank_of(placement, stage);
    return SW_OK;
}

sw_status_t sw_placement_stages(const sw_placement_t *placement, int rank, int *stages_out)
{
    SW_TRY(check(placement, stages_out));
    SW_TRY(check_range("the rank", rank, 0, placement->ranks - 1));
    for (int lap = 0; lap < placement->stages_per_rank; lap++) {
        bool coming_back = placement->style == SW_STYLE_V && lap == 1;
        stages_out[lap] =
            coming_back ? last_stage(placement) - rank : lap * placement->ranks + rank;
    }
    return SW_OK;
}

sw_status_t sw_placement_final_rank(const sw_placement_t *placement, int *rank_out)
{
    SW_TRY(check(placement, rank_out));
    *rank_out = rank_of(placement, last_stage(placement));
    return SW_OK;
}

sw_status_t sw_placement_finish_order(const sw_placement_t *placement, int *ranks_out)
{
    SW_TRY(check(placement, ranks_out));
    for (int turn = 0; turn < placement->ranks; turn++)
        ranks_out[turn] = rank_of(placement, last_stage(placement) - turn);
    return SW_OK;
}

sw_status_t sw_placement_link(const sw_placement_t *placement, int stage, int other_stage,
                              int *owner_out)
{
    SW_TRY(check(placement, owner_out));
    int last = last_stage(placement);
    int low = stage < other_stage ? stage : other_stage,
        high = stage < other_stage ? other_stage : stage;
    bool wraps = low == 0 && high == last;
    bool adjacent = low >= 0 && high <= last && high - low == 1;
    if (!wraps && !adjacent)
        return SW_FAIL(SW_ERR_INVALID,
                       "stage %d and stage %d are not neighbours among stages 0 to %d", stage,
                       other_stage, last);
    *owner_out = wraps && (!adjacent || (placement->ring && stage == last)) ? last : low;
    return SW_OK;
}

sw_status_t sw_placement_grid_rank(const sw_placement_t *placement, int stage, int replica,
                                   int replicas, int *rank_out)
{
    int rank;
    SW_REQUIRE(rank_out);
    SW_TRY(sw_placement_rank(placement, stage, &rank));
    SW_TRY(check_range("replicas", replicas, 1, INT_MAX / placement->ranks));
    SW_TRY(check_range("the replica", replica, 0, replicas - 1));
    *rank_out = rank * replicas + replica;
    return SW_OK;
}
