// Placement, against stages dealt out one by one.
#include <algorithm>
#include <random>

#include "job.h"

namespace {

// For each stage, its rank.
std::vector<int> deal(const sw_placement_t &placement)
{
    std::vector<int> ranks;
    for (int lap = 0; lap < placement.stages_per_rank; lap++) {
        for (int rank = 0; rank < placement.ranks; rank++)
            ranks.push_back(rank);
    }
    if (placement.style == SW_STYLE_V)
        std::reverse(ranks.begin() + placement.ranks, ranks.end());
    return ranks;
}

void checkRanks(const sw_placement_t &placement, const std::vector<int> &dealt)
{
    std::map<int, std::vector<int>> stagesOf;
    for (int stage = 0, rank = -1; int expected : dealt) {
        ASSERT_OK(sw_placement_rank(&placement, stage, &rank));
        ASSERT_EQ(rank, expected);
        stagesOf[rank].push_back(stage++);
    }
    for (const auto &[rank, expected] : stagesOf) {
        std::vector<int> stages(static_cast<size_t>(placement.stages_per_rank));
        ASSERT_OK(sw_placement_stages(&placement, rank, stages.data()));
        ASSERT_EQ(stages, expected);
    }
    std::vector<int> order(static_cast<size_t>(placement.ranks)), firstSeen;
    for (auto rank = dealt.rbegin(); rank != dealt.rend(); ++rank) {
        if (std::ranges::count(firstSeen, *rank) == 0)
            firstSeen.push_back(*rank);
    }
    int final = -1;
    ASSERT_OK(sw_placement_finish_order(&placement, order.data()));
    ASSERT_OK(sw_placement_final_rank(&placement, &final));
    EXPECT_EQ(order, firstSeen);
    EXPECT_EQ(final, dealt.back());
}

void checkLinks(const sw_placement_t &placement, int count)
{
    std::map<std::pair<int, int>, int> owners{{{0, count - 1}, count - 1},
                                              {{count - 1, 0}, count - 1}};
    for (int stage = 0; stage + 1 < count; stage++)
        owners[{stage, stage + 1}] = owners[{stage + 1, stage}] = stage;
    if (placement.ring)
        owners[{count - 1, 0}] = count - 1;
    for (int a = -1; a <= count; a++) {
        for (int b = -1; b <= count; b++) {
            int owner = -1;
            sw_status_t status = sw_placement_link(&placement, a, b, &owner);
            if (owners.contains({a, b}))
                ASSERT_EQ(owner, owners.at({a, b}));
            else
                ASSERT_TRUE(
                    failedWith(status, SW_ERR_INVALID,
                               "stage " + std::to_string(a) + " and stage " + std::to_string(b)));
        }
    }
}

void checkGrid(const sw_placement_t &placement, const std::vector<int> &dealt, int replicas)
{
    std::map<int, std::pair<int, int>> holders; // global rank to (pipeline rank, replica)
    for (int stage = 0; int rank : dealt) {
        for (int replica = 0, global = -1; replica < replicas; replica++) {
            ASSERT_OK(sw_placement_grid_rank(&placement, stage, replica, replicas, &global));
            ASSERT_EQ(holders.emplace(global, std::pair(rank, replica)).first->second,
                      std::pair(rank, replica));
        }
        stage++;
    }
    EXPECT_EQ(holders.rbegin()->first + 1, placement.ranks * replicas);
    EXPECT_EQ(holders.size(), static_cast<size_t>(placement.ranks * replicas));
    EXPECT_TRUE(
        std::ranges::is_sorted(holders, {}, [](const auto &entry) { return entry.second; }));
}

TEST(Placement, AgreesWithDealingForRandomPipelines)
{
    for (unsigned seed = 0; seed < 300 && !HasFailure(); seed++) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        std::mt19937 random(seed);
        auto upTo = [&](unsigned most) { return static_cast<int>(1 + random() % most); };
        bool v = upTo(3) == 1;
        sw_placement_t placement{upTo(seed % 2 ? 2 : 9), v ? 2 : upTo(4),
                                 v ? SW_STYLE_V : SW_STYLE_LOOP, upTo(2) == 1};
        std::vector<int> dealt = deal(placement);
        checkRanks(placement, dealt);
        checkLinks(placement, static_cast<int>(dealt.size()));
        checkGrid(placement, dealt, upTo(4));
    }
}

TEST(Placement, NamesWhatIsOutOfRange)
{
    int answer = -1;
    const sw_placement_t good{2, 2, SW_STYLE_V, 0}, longV{2, 3, SW_STYLE_V, 0},
        empty{0, 1, SW_STYLE_LOOP, 0};
    EXPECT_ERROR(sw_placement_rank(&good, 4, &answer), SW_ERR_INVALID, "the stage is 4");
    EXPECT_ERROR(sw_placement_stages(&good, 2, &answer), SW_ERR_INVALID, "the rank is 2");
    EXPECT_ERROR(sw_placement_grid_rank(&good, 0, 2, 2, &answer), SW_ERR_INVALID,
                 "the replica is 2");
    EXPECT_ERROR(sw_placement_final_rank(&longV, &answer), SW_ERR_INVALID, "v placement needs 2");
    EXPECT_ERROR(sw_placement_final_rank(&empty, &answer), SW_ERR_INVALID, "ranks is 0");
    EXPECT_ERROR(sw_placement_final_rank(nullptr, &answer), SW_ERR_INVALID, "placement is NULL");
    EXPECT_EQ(answer, -1);
}

} // namespace
