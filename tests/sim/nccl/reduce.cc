// The arithmetic of reductions.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "communicator.h"

namespace sim {
namespace {

// A 16-bit float with that many bits of fraction. Arithmetic on it is a float's.
template <int kFraction>
struct Short {
    static constexpr int kBias = (1 << (14 - kFraction)) - 1;
    static constexpr int kSign = 0x8000, kOne = 1 << kFraction, kInfinity = kSign - kOne;

    uint16_t bits = 0;

    Short() = default;
    explicit Short(float value)
    {
        int magnitude = kInfinity + std::isnan(value);
        if (std::isfinite(value)) {
            int exponent = std::max(std::ilogb(value), 1 - kBias);
            auto digits = std::lrint(std::ldexp(std::fabs(value), kFraction - exponent));
            magnitude = std::min((exponent + kBias - 1) * kOne + int(digits), kInfinity);
        }
        bits = magnitude | (std::signbit(value) ? kSign : 0);
    }

    operator float() const
    {
        int magnitude = bits & ~kSign, field = std::max(magnitude / kOne, 1);
        float value = magnitude > kInfinity    ? NAN
                      : magnitude == kInfinity ? INFINITY
                                               : std::ldexp(float(magnitude - (field - 1) * kOne),
                                                            field - kBias - kFraction);
        return bits & kSign ? -value : value;
    }
};

template <class T>
T element(const std::string &bytes, size_t index)
{
    T value;
    std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
    return value;
}

template <class T>
T apply(ncclRedOp_t op, T a, T b)
{
    if (op == ncclMax || op == ncclMin)
        return (a < b) == (op == ncclMax) ? b : a;
    return op == ncclProd ? T(a * b) : T(a + b);
}

// Every rank is taken to have this one's factor.
template <class T>
std::string reduceAs(const std::vector<std::string> &inputs, ncclRedOp_t op, Factor factor)
{
    if (factor.onDevice)
        copy(factor.bytes.data(), factor.onDevice, sizeof(T));
    std::string output = inputs[0];
    for (size_t i = 0; i < output.size() / sizeof(T); i++) {
        auto term = [&](size_t rank) {
            T value = element<T>(inputs[rank], i);
            return factor.bytes.empty() ? value : T(value * element<T>(factor.bytes, 0));
        };
        T total = term(0);
        for (size_t rank = 1; rank < inputs.size(); rank++)
            total = apply(op, total, term(rank));
        if (op == ncclAvg)
            total = T(total / static_cast<T>(static_cast<float>(inputs.size())));
        std::memcpy(output.data() + i * sizeof(T), &total, sizeof(T));
    }
    return output;
}

struct Type {
    size_t size;
    decltype(&reduceAs<float>) reduce;
};

template <class T>
constexpr Type kType = {sizeof(T), reduceAs<T>};

// In the order of ncclDataType_t. The 8-bit floats can be moved but not reduced.
constexpr Type kTypes[] = {kType<int8_t>,  kType<uint8_t>,  kType<int32_t>,   kType<uint32_t>,
                           kType<int64_t>, kType<uint64_t>, kType<Short<10>>, kType<float>,
                           kType<double>,  kType<Short<7>>, {1, nullptr},     {1, nullptr}};
static_assert(std::size(kTypes) == ncclNumTypes);

} // namespace

size_t sizeOf(ncclDataType_t type)
{
    return kTypes[type].size;
}

Reduction reduction(ncclComm_t comm, ncclDataType_t type, ncclRedOp_t op)
{
    if (!kTypes[type].reduce)
        return nullptr;
    Factor factor = op >= ncclNumOps ? comm->factors.at(op - ncclNumOps) : Factor{};
    return [=](const auto &inputs) { return kTypes[type].reduce(inputs, op, factor); };
}

} // namespace sim

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    SIM_TRY(sim::requireReady(comm));
    *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->factors.size());
    sim::Factor &factor = comm->factors.emplace_back(nullptr, std::string(sim::sizeOf(type), '\0'));
    if (residence == ncclScalarDevice)
        factor.onDevice = scalar;
    else
        std::memcpy(factor.bytes.data(), scalar, factor.bytes.size());
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    return op >= ncclNumOps && op - ncclNumOps < std::ssize(comm->factors) ? ncclSuccess
                                                                           : ncclInvalidArgument;
}
