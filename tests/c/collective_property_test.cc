// Random collectives, mixed with sends, against the answer that one process works out.
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>

#include "collective.h"

namespace {

// Every buffer repeats this many elements, so that a large one is quick to fill and to check.
constexpr size_t kPeriod = 61;

struct Type {
    sw_dtype_t dtype;
    size_t size;
    bool isFloat, isSigned;
};

const std::vector<Type> kTypes = {
    {SW_BOOL, 1, false, false},   {SW_UINT8, 1, false, false},  {SW_INT8, 1, false, true},
    {SW_UINT16, 2, false, false}, {SW_INT16, 2, false, true},   {SW_UINT32, 4, false, false},
    {SW_INT32, 4, false, true},   {SW_UINT64, 8, false, false}, {SW_INT64, 8, false, true},
    {SW_FLOAT16, 2, true, true},  {SW_BFLOAT16, 2, true, true}, {SW_FLOAT32, 4, true, true},
    {SW_FLOAT64, 8, true, true}};

uint64_t halfBits(double value, int fractionBits, int bias)
{
    uint64_t sign = std::signbit(value) ? 0x8000 : 0;
    if (value == 0)
        return sign;
    int exponent = std::ilogb(value);
    double fraction = std::nearbyint(std::ldexp(std::fabs(value), fractionBits - exponent));
    return sign | ((static_cast<uint64_t>(exponent + bias - 1) << fractionBits) +
                   static_cast<uint64_t>(fraction));
}

std::string encode(const Type &type, double value)
{
    uint64_t bits = static_cast<uint64_t>(static_cast<int64_t>(value));
    if (type.dtype == SW_BOOL)
        bits = value != 0;
    else if (type.dtype == SW_FLOAT16)
        bits = halfBits(value, 10, 15);
    else if (type.dtype == SW_BFLOAT16)
        bits = halfBits(value, 7, 127);
    else if (type.dtype == SW_FLOAT32)
        bits = std::bit_cast<uint32_t>(static_cast<float>(value));
    else if (type.dtype == SW_FLOAT64)
        bits = std::bit_cast<uint64_t>(value);
    return {reinterpret_cast<const char *>(&bits), type.size};
}

double combine(sw_reduction_t reduction, double a, double b)
{
    auto left = static_cast<int64_t>(a), right = static_cast<int64_t>(b);
    switch (reduction) {
    case SW_PRODUCT:
        return a * b;
    case SW_MINIMUM:
        return std::min(a, b);
    case SW_MAXIMUM:
        return std::max(a, b);
    case SW_BIT_AND:
        return static_cast<double>(left & right);
    case SW_BIT_OR:
        return static_cast<double>(left | right);
    case SW_BIT_XOR:
        return static_cast<double>(left ^ right);
    default:
        return a + b;
    }
}

// One collective, as every rank draws it from the same generator.
class Case {
public:
    Case(Rank &me, std::mt19937 &shared, bool mayBeLarge, size_t bytes = 0)
        : me_(me), salt_(shared()), kind_(static_cast<sw_collective_kind_t>(shared() % 8)),
          type_(kTypes[shared() % kTypes.size()]), root_(static_cast<int>(shared() % me.size)),
          listed_(shared() % 2), inPlace_(!listed_ && shared() % 2 && kind_ != SW_ALL_TO_ALL),
          uneven_(listed_ && shared() % 2 &&
                  (kind_ == SW_ALL_GATHER || kind_ == SW_REDUCE_SCATTER || kind_ == SW_ALL_TO_ALL))
    {
        do
            reduction_ = static_cast<sw_reduction_t>(shared() % 9);
        while (!isDefined());
        // On either side of each size at which the algorithm changes.
        size_t large = kind_ == SW_BROADCAST    ? 700 * kKiB * me.size
                       : kind_ <= SW_ALL_REDUCE ? 200 * kKiB * me.size
                                                : 200 * kKiB;
        const size_t limits[] = {1, 40, 3 * kKiB, 70 * kKiB, large};
        size_t limit = bytes ? bytes : limits[shared() % (mayBeLarge ? 5 : 4)];
        count_ = (limit - shared() % (limit / 4 + 1)) / type_.size;
        post();
    }

    void check()
    {
        SCOPED_TRACE(testing::Message() << "kind " << kind_ << ", dtype " << type_.dtype
                                        << ", reduction " << reduction_ << ", count " << count_);
        ASSERT_OK(sw_request_wait(request_.get(), kPatience));
        for (size_t i = 0; i < outputs_.size(); i++) {
            std::string expected = answer(outputsAreBlocks() ? static_cast<int>(i) : root_);
            EXPECT_TRUE(expected == std::string_view(static_cast<char *>(outputs_[i].data),
                                                     outputs_[i].count * type_.size))
                << "block " << i;
        }
    }

private:
    bool isDefined() const
    {
        bool bitwise = reduction_ >= SW_BIT_AND && reduction_ <= SW_BIT_XOR;
        if (type_.isFloat)
            return !bitwise;
        return reduction_ != SW_SCALED_SUM && (reduction_ != SW_AVERAGE || type_.dtype != SW_BOOL);
    }

    bool reduces() const
    {
        return kind_ == SW_REDUCE || kind_ == SW_ALL_REDUCE || kind_ == SW_REDUCE_SCATTER;
    }
    bool inputsAreBlocks() const { return kind_ >= SW_SCATTER; }
    bool outputsAreBlocks() const
    {
        return kind_ == SW_GATHER || kind_ == SW_ALL_GATHER || kind_ == SW_ALL_TO_ALL;
    }

    uint32_t mix(int from, int to, size_t index) const
    {
        uint64_t key = salt_ + 1'000'003ULL * from + 7919ULL * (inputsAreBlocks() ? to : 0) + index;
        key *= 0x9e3779b97f4a7c15;
        return static_cast<uint32_t>((key ^ key >> 29) * 0xbf58476d1ce4e5b9 >> 32);
    }

    size_t countOf(int from, int to) const
    {
        return uneven_ ? count_ * (mix(kind_ == SW_REDUCE_SCATTER ? 0 : from, to, 99) % 4) / 3
                       : count_;
    }

    static double factorOf(int rank) { return rank % 2 ? 0.5 : 2; }

    // So small that every dtype holds every partial result exactly.
    double valueOf(int from, int to, size_t index) const
    {
        uint32_t drawn = mix(from, to, index);
        if (type_.dtype == SW_BOOL)
            return static_cast<double>(drawn % 8 != 0 ? index % 2 : 1 - index % 2);
        if (!reduces())
            return drawn % 100;
        double value = reduction_ == SW_PRODUCT && from > 5 ? 1 : 1 + drawn % 2;
        return type_.isSigned && drawn % 3 == 0 ? -value : value;
    }

    std::string repeat(size_t count, const std::function<double(size_t)> &value) const
    {
        std::string bytes;
        for (size_t index = 0; index < std::min(count, kPeriod); index++)
            bytes += encode(type_, value(index));
        while (bytes.size() < count * type_.size)
            bytes += bytes;
        bytes.resize(count * type_.size);
        return bytes;
    }

    std::string given(int from, int to) const
    {
        return repeat(countOf(from, to), [&](size_t index) { return valueOf(from, to, index); });
    }

    std::string answer(int from) const
    {
        if (!reduces())
            return given(from, me_.rank);
        return repeat(countOf(0, me_.rank), [&](size_t index) {
            double result = 0;
            for (int rank = 0; rank < me_.size; rank++) {
                double value = valueOf(rank, me_.rank, index) *
                               (reduction_ == SW_SCALED_SUM ? factorOf(rank) : 1);
                result = rank == 0 ? value : combine(reduction_, result, value);
            }
            return reduction_ == SW_AVERAGE ? result / me_.size : result;
        });
    }

    // In one piece of memory, or each in its own.
    std::vector<sw_block_t> allocate(const std::vector<std::string> &contents)
    {
        std::vector<sw_block_t> blocks;
        std::string &whole = memory_.emplace_back();
        for (const std::string &content : contents)
            whole += listed_ ? "" : content;
        for (const std::string &content : contents) {
            char *data = listed_ ? memory_.emplace_back(content).data()
                                 : whole.data() + blocks.size() * content.size();
            blocks.push_back({data, content.size() / type_.size});
        }
        return blocks;
    }

    void post()
    {
        int rank = me_.rank;
        std::vector<std::string> inputs, outputs;
        for (int to = 0; to < (inputsAreBlocks() ? me_.size : 1); to++)
            inputs.push_back(given(rank, to));
        for (int from = 0; from < (outputsAreBlocks() ? me_.size : 1); from++)
            outputs.emplace_back(countOf(from, rank) * type_.size, '?');
        std::vector<sw_block_t> in = allocate(inputs);
        outputs_ = allocate(outputs);
        if (inPlace_ && outputsAreBlocks())
            in[0].data = std::memcpy(outputs_[rank].data, in[0].data, inputs[0].size());
        else if (inPlace_ || (kind_ == SW_BROADCAST && rank == root_))
            outputs_[0] = in[inputsAreBlocks() ? rank : 0];

        sw_collective_t call =
            callOf(kind_, type_.dtype, countOf(rank, rank), in[0].data, outputs_[0].data, root_);
        call.input_blocks = listed_ && inputsAreBlocks() ? in.data() : nullptr;
        call.output_blocks = listed_ && outputsAreBlocks() ? outputs_.data() : nullptr;
        call.reduction = reduction_;
        call.factor = factorOf(rank);
        call.is_awaited = salt_ % 2 == rank % 2U;
        call.follows_stream = me_.link.cuda;
        call.device = me_.device;
        call.stream = me_.stream;
        request_ = start(me_, call);
        if ((kind_ == SW_REDUCE || kind_ == SW_GATHER) && rank != root_)
            outputs_.clear();
    }

    Rank &me_;
    const uint32_t salt_;
    const sw_collective_kind_t kind_;
    const Type type_;
    const int root_;
    const bool listed_, inPlace_, uneven_;
    sw_reduction_t reduction_ = SW_SUM;
    size_t count_ = 0;
    std::deque<std::string> memory_;
    std::vector<sw_block_t> outputs_;
    Request request_;
};

// Ranks post the same collectives, but each waits for them when it likes.
void runProgram(Rank &me, unsigned seed, unsigned length)
{
    std::mt19937 shared(seed), own(seed * 100 + me.rank);
    std::deque<Case> pending;
    for (int step = 0, last = static_cast<int>(length) - 1; step <= last; step++) {
        int distance = static_cast<int>(shared() % (size_t{3} * me.size));
        size_t size = shared() % 4 ? kSmall : 200 * kKiB;
        Request send, receive;
        Buffer *landing = nullptr;
        int from = (me.rank + 3 * me.size - distance) % me.size;
        if (distance < me.size) {
            receive = me.irecv(*(landing = &me.buffer(size)), from);
            send = me.isend(me.buffer(size, step + me.rank), (me.rank + distance) % me.size);
        }
        pending.emplace_back(me, shared, me.size <= 9);
        if (landing) {
            EXPECT_OK(me.wait(receive));
            EXPECT_OK(me.wait(send));
            EXPECT_TRUE(landing->holds(step + from));
        }
        for (; !pending.empty() && (own() % 2 || step == last); pending.pop_front())
            pending.front().check();
    }
}

// As in the other property tests, a normal run is one of 12 seeds.
unsigned scaled(unsigned normal)
{
    const char *asked = getenv("STAGEWIRE_TEST_SEEDS");
    return asked ? std::max(1UL, normal * std::stoul(asked) / 12) : normal;
}

class CollectiveProperty : public testing::TestWithParam<Link> {};

INSTANTIATE_TEST_SUITE_P(, CollectiveProperty, testing::ValuesIn(allLinks()), linkName);

TEST_P(CollectiveProperty, RandomCollectivesAmongSendsGiveTheModelsAnswer)
{
    auto first = static_cast<unsigned>(std::hash<std::string>()(GetParam().name) % 1000);
    unsigned seeds = scaled(GetParam().name == "Default" ? 9 : GetParam().cuda ? 1 : 3);
    for (unsigned seed = first; seed < first + seeds && !HasFailure(); seed++) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        Environment environment = GetParam().budget(8);
        if (seed % 4 == 0)
            environment["STAGEWIRE_SEND_BUDGET"] = seed % 8 ? "0" : "100KiB";
        if (seed % 5 == 0)
            environment["STAGEWIRE_SPIN"] = "0";
        Job{static_cast<int>(1 + seed % 9), GetParam(), environment}.run(
            [&](Rank &me) { runProgram(me, seed, 24); });
    }
}

// Between hosts, large blocks are cut into larger messages, and each is folded in several rounds.
TEST(WideCollectives, GiveTheModelsAnswer)
{
    for (auto [size, mebibytes, cases] : {std::tuple{2U, 7U, 48U}, {3U, 9U, 36U}, {9U, 3U, 30U}}) {
        Job{static_cast<int>(size), linkNamed("Tcp")}.run([=](Rank &me) {
            std::mt19937 shared(size);
            for (unsigned left = scaled(cases); left > 0; left--)
                Case(me, shared, true, mebibytes * kMiB).check();
        });
    }
}

// Past eight members the algorithms are others.
TEST(LargeGroups, RandomCollectivesGiveTheModelsAnswer)
{
    Job{9}.run([](Rank &me) { runProgram(me, 1, scaled(90)); });
    Job{19}.run([](Rank &me) { runProgram(me, 2, scaled(24)); });
}

} // namespace
