/* What follows the handshake on a TCP connection:
 *
 *   for each frame     an sw_tcp_header_t, and the frame
 *   after a bulk one   its payload, and an sw_tcp_sum_t
 *
 * Each sum is the CRC-32C of all lengths, frames and payloads on the connection so far, so a frame
 * that is lost, repeated or out of place is noticed too. */
#pragma once

#include <stdint.h>

typedef uint32_t sw_tcp_sum_t;

typedef struct sw_tcp_header {
    uint32_t length;
    sw_tcp_sum_t length_sum; /* or we could wait for ever for the end of a frame */
    sw_tcp_sum_t frame_sum;
} sw_tcp_header_t;
