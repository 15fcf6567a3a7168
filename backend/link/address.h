/* How a process is named and found. */
#pragma once

#include <stdint.h>

/* Rises with any change to cards, handshakes, frames, rings or arenas. Members must agree on it. */
#define SW_PROTOCOL 3

/* Published through a group's store, and never sent over a network before a handshake. */
typedef struct sw_address {
    uint64_t id;
    uint64_t key[2];
} sw_address_t;

/* An IPv4 or IPv6 address and port. A family of 0 means none. */
typedef struct sw_inet {
    uint16_t family, port;
    uint8_t bytes[16];
} sw_inet_t;
