/* CRC-32C (Castagnoli), the checksum of iSCSI, SCTP and ext4. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Start with `crc` 0, or with the result for the bytes before these. Any thread may call it. */
uint32_t sw_crc32c(uint32_t crc, const void *data, size_t size);
