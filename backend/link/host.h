/* Where a process runs, as far as that decides how others can reach it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct sw_host {
    uint64_t boot; /* a hash of the kernel's boot id */
    uint64_t network_namespace;
    uint64_t user; /* as seen from outside its user namespace */
} sw_host_t;

sw_host_t sw_host_identify(void);

static inline bool sw_host_shares_loopback(const sw_host_t *a, const sw_host_t *b)
{
    return a->boot == b->boot && a->network_namespace == b->network_namespace;
}
