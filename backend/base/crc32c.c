#include "base/crc32c.h"

#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

/* A remainder is a polynomial with its bits reflected: the highest bit stands for 1. */
#define POLYNOMIAL 0x82f63b78u
#define ONE 0x80000000u

/* Returns the remainder after `size` more bytes. */
typedef uint32_t routine_t(uint32_t crc, const uint8_t *bytes, size_t size);

/* `value` times x to the power `bits`, which is what that many zero bits make of it. */
static uint32_t shift(uint32_t value, size_t bits)
{
    while (bits-- > 0)
        value = value >> 1 ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

/* ---- For any processor ---- */

static uint32_t byte_table[256];

static uint32_t sum_by_table(uint32_t crc, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        crc = crc >> 8 ^ byte_table[(crc ^ bytes[i]) & 0xff];
    return crc;
}

/* ---- With a CRC instruction ---- */

#if defined(__x86_64__)
#define WITH_CRC __attribute__((target("sse4.2")))

WITH_CRC static uint64_t add_word(uint64_t crc, uint64_t word)
{
    return _mm_crc32_u64(crc, word);
}

WITH_CRC static uint32_t add_byte(uint32_t crc, uint8_t byte)
{
    return _mm_crc32_u8(crc, byte);
}

#elif defined(__aarch64__)
#define WITH_CRC

/* In assembly, since GCC and Clang differ in how one function is given the extension. */
static uint64_t add_word(uint64_t crc, uint64_t word)
{
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    return crc;
}

static uint32_t add_byte(uint32_t crc, uint8_t byte)
{
    __asm__(".arch_extension crc\n\tcrc32cb %w0, %w0, %w1" : "+r"(crc) : "r"(byte));
    return crc;
}
#endif

#ifdef WITH_CRC
static const size_t STREAM = 512, PREFETCH_DISTANCE = 4096;

/* What STREAM zero bytes make of each byte of a remainder. */
static uint32_t skip_table[4][256];

static void fill_skip_table(void)
{
    uint32_t image = shift(ONE, 8 * STREAM);
    for (int bit = 31; bit >= 0; bit--, image = shift(image, 1)) {
        for (int byte = 0; byte < 256; byte++)
            skip_table[bit / 8][byte] ^= byte >> bit % 8 & 1 ? image : 0;
    }
}

static uint32_t skip_stream(uint64_t crc)
{
    return skip_table[0][crc & 0xff] ^ skip_table[1][crc >> 8 & 0xff] ^
           skip_table[2][crc >> 16 & 0xff] ^ skip_table[3][crc >> 24 & 0xff];
}

static uint64_t word_at(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* The instruction takes three cycles and can start in each, so three streams run side by side. */
WITH_CRC static uint32_t sum_by_instruction(uint32_t crc, const uint8_t *bytes, size_t size)
{
    uint64_t first = crc;
    for (; size >= 3 * STREAM; bytes += 3 * STREAM, size -= 3 * STREAM) {
        uint64_t second = 0, third = 0;
        for (size_t i = 0; i < STREAM; i += 8) {
            /* Processors do not foresee this order. A prefetch past the end cannot fault. */
            __builtin_prefetch((const void *)((uintptr_t)bytes + PREFETCH_DISTANCE + 3 * i));
            first = add_word(first, word_at(bytes + i));
            second = add_word(second, word_at(bytes + STREAM + i));
            third = add_word(third, word_at(bytes + 2 * STREAM + i));
        }
        first = skip_stream(skip_stream(first) ^ second) ^ third;
    }
    for (; size >= 8; bytes += 8, size -= 8)
        first = add_word(first, word_at(bytes));
    crc = (uint32_t)first;
    for (size_t i = 0; i < size; i++)
        crc = add_byte(crc, bytes[i]);
    return crc;
}
#endif

/* ---- With carry-less multiplication of 512-bit vectors ---- */

#if defined(__x86_64__)
#define WITH_FOLDING __attribute__((target("sse4.2,avx512f,vpclmulqdq")))

static const size_t VECTOR = 64, BLOCK = 256;

static __m128i past_vector, past_block;

/* The factors that move the two words of a 128-bit lane `distance` bytes on. A reflected product of
 * 64 by 32 bits comes out 33 bits further on by itself. */
static __m128i fold_factors(size_t distance)
{
    return _mm_set_epi64x(shift(ONE, 8 * distance - 33), shift(ONE, 8 * distance + 64 - 33));
}

/* Bytes that leave the same remainder as `earlier` and `later` do at the factors' distance. */
WITH_FOLDING static __m512i fold(__m512i earlier, __m512i factors, __m512i later)
{
    enum { XOR_OF_THREE = 0x96 };
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(earlier, factors, 0x00),
                                     _mm512_clmulepi64_epi128(earlier, factors, 0x11), later,
                                     XOR_OF_THREE);
}

/* Folds whole blocks into one vector, and leaves that and the rest to the CRC instruction. */
WITH_FOLDING static uint32_t sum_by_folding(uint32_t crc, const uint8_t *bytes, size_t size)
{
    if (size < BLOCK)
        return sum_by_instruction(crc, bytes, size);
    __m512i a = _mm512_xor_si512(_mm512_loadu_si512(bytes), _mm512_maskz_set1_epi32(1, (int)crc));
    __m512i b = _mm512_loadu_si512(bytes + VECTOR), c = _mm512_loadu_si512(bytes + 2 * VECTOR);
    __m512i d = _mm512_loadu_si512(bytes + 3 * VECTOR);
    __m512i factors = _mm512_broadcast_i32x4(past_block);
    for (bytes += BLOCK, size -= BLOCK; size >= BLOCK; bytes += BLOCK, size -= BLOCK) {
        a = fold(a, factors, _mm512_loadu_si512(bytes));
        b = fold(b, factors, _mm512_loadu_si512(bytes + VECTOR));
        c = fold(c, factors, _mm512_loadu_si512(bytes + 2 * VECTOR));
        d = fold(d, factors, _mm512_loadu_si512(bytes + 3 * VECTOR));
    }
    factors = _mm512_broadcast_i32x4(past_vector);
    uint8_t folded[sizeof a];
    _mm512_storeu_si512(folded, fold(fold(fold(a, factors, b), factors, c), factors, d));
    return sum_by_instruction(sum_by_instruction(0, folded, sizeof folded), bytes, size);
}
#endif

static routine_t *fastest = sum_by_table;

/* Runs as the library is loaded, so that no call has to ask whether it has. */
__attribute__((constructor)) static void prepare(void)
{
    for (uint32_t byte = 0; byte < 256; byte++)
        byte_table[byte] = shift(byte, 8);
#if defined(__x86_64__)
    fill_skip_table();
    past_vector = fold_factors(VECTOR);
    past_block = fold_factors(BLOCK);
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))
        fastest = sum_by_folding;
    else if (__builtin_cpu_supports("sse4.2"))
        fastest = sum_by_instruction;
#elif defined(__aarch64__)
    fill_skip_table();
    if (getauxval(AT_HWCAP) & HWCAP_CRC32)
        fastest = sum_by_instruction;
#endif
}

uint32_t sw_crc32c(uint32_t crc, const void *data, size_t size)
{
    return ~fastest(~crc, data, size);
}
