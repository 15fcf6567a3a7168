#include "collective/arithmetic.h"

#include "base/clock.h"
#include "base/layout.h"

#include <string.h>

/* Everything is inlined into one function for each instruction set, and vectorised there. */
#define KERNEL static inline __attribute__((always_inline))
/* An output may be its own input, which would otherwise make the compiler choose a scalar loop. */
#define EACH_ELEMENT(statement) _Pragma("omp simd") for (size_t i = 0; i < count; i++) statement

enum { BLOCK = 1024 }; /* elements, so that partial results stay in the first-level cache */

/* The checker cannot see into such loops. NOLINTBEGIN(bugprone-branch-clone,clang-analyzer-core.*)
 */

/* ---- Half precision ---- */

KERNEL bool is_half(sw_dtype_t dtype)
{
    return dtype == SW_FLOAT16 || dtype == SW_BFLOAT16;
}

KERNEL uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KERNEL float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* With ?: the compiler would move arithmetic that can trap into a branch, and not vectorise it. */
KERNEL uint32_t choose(bool condition, uint32_t if_true, uint32_t if_false)
{
    uint32_t mask = -(uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

#define EXPONENT(biased) ((uint32_t)(biased) << 23)
#define HALF_REBIAS EXPONENT(127 - 15)
#define HALF_LEAST_NORMAL EXPONENT(127 - 14)

KERNEL float from_float16(uint32_t half)
{
    uint32_t magnitude = half & 0x7fff, normal = (magnitude << 13) + HALF_REBIAS;
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24F);
    uint32_t bits = choose(magnitude >= 0x7c00, normal + HALF_REBIAS, normal);
    return float_of(choose(magnitude < 0x400, subnormal, bits) | (half & 0x8000) << 16);
}

/* Both round to nearest, and ties to even. */
KERNEL uint16_t to_float16(float value)
{
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    uint32_t normal = (magnitude - HALF_REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* The last bit of 0.5 is worth 2^-24, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    uint32_t half = choose(magnitude < HALF_LEAST_NORMAL, subnormal, normal);
    half = choose(magnitude >= EXPONENT(127 + 16), 0x7c00, half);
    half = choose(magnitude > EXPONENT(255), 0x7e00, half);
    return (uint16_t)(half | (bits_of(value) >> 16 & 0x8000));
}

KERNEL uint16_t to_bfloat16(float value)
{
    uint32_t bits = bits_of(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)choose((bits & 0x7fffffff) > EXPONENT(255), 0x7fc0, rounded);
}

KERNEL void widen(sw_dtype_t dtype, float *out, const uint16_t *in, size_t count)
{
    if (dtype == SW_FLOAT16)
        EACH_ELEMENT(out[i] = from_float16(in[i]));
    else
        EACH_ELEMENT(out[i] = float_of((uint32_t)in[i] << 16));
}

KERNEL void narrow(sw_dtype_t dtype, uint16_t *out, const float *in, size_t count)
{
    if (dtype == SW_FLOAT16)
        EACH_ELEMENT(out[i] = to_float16(in[i]));
    else
        EACH_ELEMENT(out[i] = to_bfloat16(in[i]));
}

/* ---- The operations ---- */

/* X(dtype, type, the unsigned type in which it wraps around, a type that holds any sum of it) */
#define INTEGERS(X)                                                                                \
    X(SW_UINT8, uint8_t, uint32_t, uint64_t)                                                       \
    X(SW_UINT16, uint16_t, uint32_t, uint64_t)                                                     \
    X(SW_UINT32, uint32_t, uint32_t, uint64_t)                                                     \
    X(SW_UINT64, uint64_t, uint64_t, __uint128_t)                                                  \
    X(SW_INT8, int8_t, uint32_t, int64_t)                                                          \
    X(SW_INT16, int16_t, uint32_t, int64_t)                                                        \
    X(SW_INT32, int32_t, uint32_t, int64_t)                                                        \
    X(SW_INT64, int64_t, uint64_t, __int128_t)
#define FLOATS(X) X(SW_FLOAT32, float, float, float) X(SW_FLOAT64, double, double, double)

/* As in torch.minimum() and torch.maximum(), a NaN wins. */
#define COMBINE(dtype, type, wrapping, wide)                                                       \
    case dtype: {                                                                                  \
        type *out = output;                                                                        \
        const type *a = left, *b = right;                                                          \
        if (reduction == SW_MINIMUM)                                                               \
            EACH_ELEMENT(out[i] = ((b[i] < a[i]) | (b[i] != b[i])) ? b[i] : a[i]);                 \
        else if (reduction == SW_MAXIMUM)                                                          \
            EACH_ELEMENT(out[i] = ((b[i] > a[i]) | (b[i] != b[i])) ? b[i] : a[i]);                 \
        else if (reduction == SW_PRODUCT)                                                          \
            EACH_ELEMENT(out[i] = (type)((wrapping)a[i] * (wrapping)b[i]));                        \
        else                                                                                       \
            EACH_ELEMENT(out[i] = (type)((wrapping)a[i] + (wrapping)b[i]));                        \
        break;                                                                                     \
    }

KERNEL void combine_numbers(sw_reduction_t reduction, sw_dtype_t dtype, void *output,
                            const void *left, const void *right, size_t count)
{
    /* NOLINTBEGIN(misc-redundant-expression,bugprone-signed-char-misuse,cert-str34-c) */
    switch (dtype) {
        INTEGERS(COMBINE)
        FLOATS(COMBINE)
    default:
        break;
    }
    /* NOLINTEND(misc-redundant-expression,bugprone-signed-char-misuse,cert-str34-c) */
}

KERNEL void combine_bits(sw_reduction_t reduction, uint8_t *out, const uint8_t *a, const uint8_t *b,
                         size_t count)
{
    if (reduction == SW_BIT_XOR)
        EACH_ELEMENT(out[i] = a[i] ^ b[i]);
    else if (reduction == SW_BIT_AND || reduction == SW_PRODUCT || reduction == SW_MINIMUM)
        EACH_ELEMENT(out[i] = a[i] & b[i]);
    else
        EACH_ELEMENT(out[i] = a[i] | b[i]);
}

KERNEL bool is_bitwise(sw_reduction_t reduction)
{
    return reduction == SW_BIT_AND || reduction == SW_BIT_OR || reduction == SW_BIT_XOR;
}

/* The weights are powers of two. */
#define ADD_WEIGHTED(dtype, type, wrapping, wide)                                                  \
    if (as == (dtype))                                                                             \
        EACH_ELEMENT(((type *)out)[i] = ((const type *)a)[i] * (type)a_weight +                    \
                                        ((const type *)b)[i] * (type)b_weight);

KERNEL void add_weighted(sw_dtype_t as, void *out, const void *a, double a_weight, const void *b,
                         double b_weight, size_t count){FLOATS(ADD_WEIGHTED)}

#define SCALE(dtype, type, wrapping, wide)                                                         \
    if (as == (dtype) && divisor == 1)                                                             \
        EACH_ELEMENT(((type *)out)[i] = ((const type *)in)[i] * (type)factor);                     \
    else if (as == (dtype))                                                                        \
        EACH_ELEMENT(((type *)out)[i] = ((const type *)in)[i] * (type)factor / (type)divisor);

KERNEL void scale(sw_dtype_t as, void *out, const void *in, size_t count, double factor,
                  double divisor){FLOATS(SCALE)}

/* ---- Folding ---- */

KERNEL bool is_partial(const sw_fold_t *fold, int operand)
{
    return fold->partials >> operand & 1;
}

#define AVERAGE(dtype, type, wrapping, wide)                                                       \
    case dtype: {                                                                                  \
        wide *sum = memset(buffer, 0, count * sizeof *sum);                                        \
        for (int operand = 0; operand < fold->operand_count; operand++) {                          \
            if (is_partial(fold, operand))                                                         \
                EACH_ELEMENT(sum[i] += ((const wide *)fold->operands[operand])[start + i]);        \
            else                                                                                   \
                EACH_ELEMENT(sum[i] += ((const type *)fold->operands[operand])[start + i]);        \
        }                                                                                          \
        if (fold->is_final)                                                                        \
            EACH_ELEMENT(((type *)fold->output)[start + i] = (type)(sum[i] / members));            \
        else                                                                                       \
            memcpy((wide *)fold->output + start, sum, count * sizeof *sum);                        \
        break;                                                                                     \
    }

/* Its partial results are always wide. */
KERNEL void average_integers(const sw_fold_t *fold, size_t start, size_t count)
{
    _Alignas(64) char buffer[BLOCK * sizeof(__int128_t)];
    unsigned members = (unsigned)fold->members;
    switch (fold->dtype) {
        INTEGERS(AVERAGE) /* NOLINT(bugprone-signed-char-misuse,cert-str34-c) */
    default:
        break;
    }
}

/* NOLINTEND(bugprone-branch-clone,clang-analyzer-core.*) */

/* The dtype in which an operand or the output is stored. */
KERNEL sw_dtype_t stored_as(const sw_fold_t *fold, bool partial)
{
    return partial && fold->is_wide ? SW_FLOAT32 : fold->dtype;
}

KERNEL const void *load(const sw_fold_t *fold, int operand, size_t start, size_t count,
                        void *buffer)
{
    sw_dtype_t from = stored_as(fold, is_partial(fold, operand));
    const void *in = (const char *)fold->operands[operand] + start * sw_dtype_size(from);
    if (!is_half(from))
        return in;
    widen(from, buffer, in, count);
    return buffer;
}

KERNEL void fold_block(const sw_fold_t *fold, size_t start, size_t count)
{
    _Alignas(64) char partial[BLOCK * sizeof(double)], widened[BLOCK * sizeof(float)];
    sw_dtype_t dtype = is_half(fold->dtype) ? SW_FLOAT32 : fold->dtype;
    sw_dtype_t to = stored_as(fold, !fold->is_final);
    bool averages = fold->reduction == SW_AVERAGE;
    double input_weight = averages ? 1.0 / (1 << sw_log2_up(fold->members)) : 1;
    size_t size = count * sw_dtype_size(dtype);
    void *output = (char *)fold->output + start * sw_dtype_size(to);
    /* The output is written only once every operand has been read, since it may be one of them. */
    void *last = is_half(to) ? partial : output;
    const void *result = load(fold, 0, start, count, partial);
    double weight = is_partial(fold, 0) ? 1 : input_weight; /* yet to be applied to `result` */
    for (int operand = 1; operand < fold->operand_count; operand++, weight = 1) {
        const void *next = load(fold, operand, start, count, widened);
        void *target = operand == fold->operand_count - 1 ? last : partial;
        if (averages)
            add_weighted(dtype, target, result, weight, next,
                         is_partial(fold, operand) ? 1 : input_weight, count);
        else if (dtype == SW_BOOL || is_bitwise(fold->reduction))
            combine_bits(fold->reduction, target, result, next, size);
        else
            combine_numbers(fold->reduction, dtype, target, result, next, count);
        result = target;
    }
    double divisor = averages && fold->is_final ? fold->members * input_weight : 1;
    if (fold->factor * weight != 1 || divisor != 1) {
        scale(dtype, last, result, count, fold->factor * weight, divisor);
        result = last;
    }
    if (is_half(to))
        narrow(to, output, result, count);
    else if (result != output)
        memcpy(output, result, size);
}

KERNEL bool averages_integers(sw_reduction_t reduction, sw_dtype_t dtype)
{
    return reduction == SW_AVERAGE && dtype <= SW_INT64;
}

size_t sw_fold_widening(sw_reduction_t reduction, sw_dtype_t dtype)
{
    if (averages_integers(reduction, dtype))
        return SW_MAX(sizeof(int64_t) / sw_dtype_size(dtype), (size_t)2);
    return is_half(dtype) ? 2 : 1;
}

KERNEL void fold_blocks(const sw_fold_t *fold)
{
    for (size_t start = 0; start < fold->count; start += BLOCK) {
        size_t count = SW_MIN((size_t)BLOCK, fold->count - start);
        if (averages_integers(fold->reduction, fold->dtype))
            average_integers(fold, start, count);
        else
            fold_block(fold, start, count);
    }
}

__attribute__((noinline)) static void fold_portably(const sw_fold_t *fold)
{
    fold_blocks(fold);
}

/* Any thread may do the folding, and torch.set_flush_denormal() changes only its caller's mode. So
 * sw_fold() switches to the default floating-point mode while it runs. */
#if defined(__x86_64__)
__attribute__((noinline, target("avx2"))) static void fold_with_avx2(const sw_fold_t *fold)
{
    fold_blocks(fold);
}

void sw_fold(const sw_fold_t *fold)
{
    enum { FLUSHING_AND_ROUNDING = 0xe040 };
    unsigned mode = __builtin_ia32_stmxcsr();
    if (mode & FLUSHING_AND_ROUNDING)
        __builtin_ia32_ldmxcsr(mode & ~(unsigned)FLUSHING_AND_ROUNDING);
    if (__builtin_cpu_supports("avx2"))
        fold_with_avx2(fold);
    else
        fold_portably(fold);
    if (mode & FLUSHING_AND_ROUNDING)
        __builtin_ia32_ldmxcsr(mode);
}
#elif defined(__aarch64__)
void sw_fold(const sw_fold_t *fold)
{
    /* FPCR's bits: flush inputs, alternative handling, rounding mode, flush, and default NaN. */
    const uint64_t flushing_and_rounding = 0x3c00003;
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode & flushing_and_rounding)
        __asm__ volatile("msr fpcr, %0" : : "r"(mode & ~flushing_and_rounding) : "memory");
    fold_portably(fold);
    if (mode & flushing_and_rounding)
        __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
void sw_fold(const sw_fold_t *fold)
{
    fold_portably(fold);
}
#endif

/* ---- What is defined ---- */

const char *sw_reduction_name(sw_reduction_t reduction)
{
    static const char *const names[] = {
        [SW_SUM] = "sum",           [SW_AVERAGE] = "average",     [SW_PRODUCT] = "product",
        [SW_MINIMUM] = "min",       [SW_MAXIMUM] = "max",         [SW_BIT_AND] = "bitwise and",
        [SW_BIT_OR] = "bitwise or", [SW_BIT_XOR] = "bitwise xor", [SW_SCALED_SUM] = "scaled sum"};
    return (unsigned)reduction < sizeof names / sizeof *names ? names[reduction] : NULL;
}

static sw_dtype_t real_part(sw_dtype_t dtype)
{
    return dtype == SW_COMPLEX32    ? SW_FLOAT16
           : dtype == SW_BCOMPLEX32 ? SW_BFLOAT16
           : dtype == SW_COMPLEX64  ? SW_FLOAT32
           : dtype == SW_COMPLEX128 ? SW_FLOAT64
                                    : dtype;
}

static bool is_defined(sw_reduction_t reduction, sw_dtype_t dtype)
{
    if (real_part(dtype) != dtype)
        return reduction == SW_SUM || reduction == SW_AVERAGE || reduction == SW_SCALED_SUM;
    if (dtype == SW_BOOL)
        return reduction != SW_AVERAGE && reduction != SW_SCALED_SUM;
    if (dtype <= SW_INT64)
        return reduction != SW_SCALED_SUM;
    return dtype <= SW_FLOAT64 && !is_bitwise(reduction);
}

sw_status_t sw_reduction_check(sw_reduction_t reduction, sw_dtype_t dtype, sw_dtype_t *real_out)
{
    if (!sw_reduction_name(reduction))
        return SW_FAIL(SW_ERR_INVALID, "the reduction is %d, which is no sw_reduction_t",
                       (int)reduction);
    if (!is_defined(reduction, dtype))
        return SW_FAIL(SW_ERR_UNSUPPORTED, "a collective cannot take the %s of %s tensors",
                       sw_reduction_name(reduction), sw_dtype_name(dtype));
    *real_out = real_part(dtype);
    return SW_OK;
}
