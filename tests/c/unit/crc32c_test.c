/* CRC-32C against published values, and each routine that this processor can run against the
 * definition. */
#include "base/crc32c.c" // NOLINT(bugprone-suspicious-include): the routines are static
#include "unit.h"

enum { LONGEST = 3400, ALIGNMENTS = 64, HUGE_SIZE = (1 << 20) + 77 };
static uint8_t noise[HUGE_SIZE];

static uint32_t sum_by_bits(uint32_t crc, const uint8_t *bytes, size_t size)
{
    for (size_t bit = 0; bit < 8 * size; bit++)
        crc = (crc ^ bytes[bit / 8] >> bit % 8) & 1 ? crc >> 1 ^ 0x82f63b78 : crc >> 1;
    return crc;
}

/* The usual check value, and those of RFC 3720, B.4. */
static void gives_the_published_values(void)
{
    uint8_t zeros[32] = {0}, ones[32], rising[32], falling[32];
    for (uint8_t i = 0; i < 32; i++) {
        ones[i] = 0xff;
        rising[i] = falling[31 - i] = i;
    }
    assert(sw_crc32c(0, NULL, 0) == 0);
    assert(sw_crc32c(0, "123456789", 9) == 0xe3069283);
    assert(sw_crc32c(0, zeros, 32) == 0x8a9136aa);
    assert(sw_crc32c(0, ones, 32) == 0x62a8ab43);
    assert(sw_crc32c(0, rising, 32) == 0x46dd794e);
    assert(sw_crc32c(0, falling, 32) == 0x113fdb5c);
}

static void follows_the_definition(routine_t *routine)
{
    for (size_t offset = 0; offset < ALIGNMENTS; offset++) {
        uint32_t start = draw(UINT32_MAX), expected = start;
        for (size_t size = 0; size <= LONGEST; size++) {
            assert(routine(start, noise + offset, size) == expected);
            expected = sum_by_bits(expected, noise + offset + size, 1);
        }
    }
    assert(routine(~0U, noise, HUGE_SIZE) == sum_by_bits(~0U, noise, HUGE_SIZE));
}

static void can_be_chained(void)
{
    uint32_t whole = ~sum_by_bits(~0U, noise, LONGEST);
    for (size_t cut = 0; cut <= LONGEST; cut++)
        assert(sw_crc32c(sw_crc32c(0, noise, cut), noise + cut, LONGEST - cut) == whole);
}

int main(void)
{
    for (size_t i = 0; i < HUGE_SIZE; i++)
        noise[i] = (uint8_t)draw(256);
    gives_the_published_values();
    can_be_chained();
    follows_the_definition(sum_by_table);
#ifdef WITH_CRC
    if (fastest != sum_by_table)
        follows_the_definition(sum_by_instruction);
    if (fastest != sum_by_table && fastest != sum_by_instruction)
        follows_the_definition(fastest);
#endif
    return 0;
}
