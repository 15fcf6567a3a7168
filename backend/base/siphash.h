/* SipHash-2-4, the keyed hash by Aumasson and Bernstein. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t sw_siphash(const uint64_t key[2], const void *bytes, size_t size);
