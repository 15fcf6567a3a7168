#include "base/copy.h"

#include "base/clock.h"

#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>

enum { LINE = 64, VECTOR_COPY_MIN = 256, STRIDE = 4 * sizeof(__m256i) };

/* Copies one cache line's worth of bytes. Returns the first offset at which `to` is aligned. */
static size_t copy_to_line(void *to, const void *from)
{
    memcpy(to, from, LINE);
    return -(uintptr_t)to % LINE;
}

/* From about 2 KiB glibc uses `rep movsb`, which on some AMD cores is several times slower than
 * vector moves when the lines sit in another core's cache. Aligned stores win below that too. */
__attribute__((target("avx2"))) static void copy_vectors(char *to, const char *from, size_t size)
{
    size_t done = copy_to_line(to, from);
    for (; done + STRIDE <= size; done += STRIDE) {
        const __m256i *source = (const __m256i *)(from + done);
        __m256i *target = (__m256i *)(to + done);
        __m256i a = _mm256_loadu_si256(source), b = _mm256_loadu_si256(source + 1);
        __m256i c = _mm256_loadu_si256(source + 2), d = _mm256_loadu_si256(source + 3);
        __asm__("" : "+x"(a)); /* keeps the compiler from turning the loop back into memcpy() */
        _mm256_store_si256(target, a);
        _mm256_store_si256(target + 1, b);
        _mm256_store_si256(target + 2, c);
        _mm256_store_si256(target + 3, d);
    }
    memcpy(to + done, from + done, size - done);
}

void sw_copy(void *to, const void *from, size_t size)
{
    if (size >= VECTOR_COPY_MIN && __builtin_cpu_supports("avx2"))
        copy_vectors(to, from, size);
    else if (size)
        memcpy(to, from, size);
}

static void copy_string(void *to, const void *from, size_t size)
{
    size_t done = copy_to_line(to, from);
    to = (char *)to + done;
    from = (const char *)from + done;
    size -= done;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
}

void sw_copy_past_cache(void *to, const void *from, size_t size)
{
    size_t done = 0;
    if (size >= VECTOR_COPY_MIN) {
        done = -(uintptr_t)to % LINE;
        memcpy(to, from, done);
        for (; done + LINE <= size; done += LINE) {
            const __m128i *source = (const __m128i *)((const char *)from + done);
            for (size_t i = 0; i < LINE / sizeof *source; i++)
                _mm_stream_si128((__m128i *)((char *)to + done) + i, _mm_loadu_si128(source + i));
        }
        _mm_sfence(); /* nothing else orders these stores before the one that publishes them */
    }
    memcpy((char *)to + done, (const char *)from + done, size - done);
}

/* Streaming stores get a penalty for a cost that the writer cannot time: the reader must then
 * fetch the bytes from memory. */
static const struct {
    void (*copy)(void *to, const void *from, size_t size);
    int64_t penalty;
} routines[] = {{sw_copy, 1}, {copy_string, 1}, {sw_copy_past_cache, 3}};

enum { ROUTINE_COUNT = sizeof routines / sizeof *routines, BYTES_BETWEEN_TRIALS = 8 << 20 };

/* Each routine copies a share. Returns the current one, unless another is clearly faster. */
static uint8_t time_routines(uint8_t current, char *to, const char *from, size_t size)
{
    size_t share = size / ROUTINE_COUNT / LINE * LINE, rest = size - ROUTINE_COUNT * share;
    memcpy(to + size - rest, from + size - rest, rest);
    uint8_t winner = current;
    int64_t least = SW_NEVER, started_at = sw_now();
    for (size_t each = 0; each < ROUTINE_COUNT; each++) {
        routines[each].copy(to + each * share, from + each * share, share);
        _mm_mfence(); /* or its stores would count in the next routine's time */
        int64_t ended_at = sw_now();
        int64_t cost = (ended_at - started_at) * routines[each].penalty * (each == current ? 4 : 5);
        started_at = ended_at;
        if (cost < least) {
            least = cost;
            winner = (uint8_t)each;
        }
    }
    return winner;
}

void sw_copier_copy(sw_copier_t *copier, void *to, const void *from, size_t size)
{
    copier->bytes_until_trial -= (int64_t)size;
    if (copier->bytes_until_trial > 0) {
        routines[copier->routine].copy(to, from, size);
        return;
    }
    /* An interrupt or a page fault can decide one trial, so a change takes two in a row. */
    uint8_t winner = time_routines(copier->routine, to, from, size);
    if (winner == copier->last_winner)
        copier->routine = winner;
    copier->last_winner = winner;
    copier->bytes_until_trial = winner == copier->routine ? BYTES_BETWEEN_TRIALS : 0;
}

#else

void sw_copy(void *to, const void *from, size_t size)
{
    if (size)
        memcpy(to, from, size);
}

void sw_copy_past_cache(void *to, const void *from, size_t size)
{
    sw_copy(to, from, size);
}

void sw_copier_copy(sw_copier_t *copier, void *to, const void *from, size_t size)
{
    (void)copier;
    sw_copy(to, from, size);
}

#endif
