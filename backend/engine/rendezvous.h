/* How the members of a new group exchange their cards through a store. Called without the lock. */
#pragma once

#include "link/endpoint.h"

typedef struct sw_card {
    /* These lead in every version, so that a difference can be named. */
    uint64_t round; /* the group id of the rank 0 that this card answers */
    uint32_t protocol;
    char version[20];

    uint64_t group_id;
    int64_t group_size;
    sw_address_t address;
    uint64_t send_budget;
    sw_host_t host;
    char host_name[64];
} sw_card_t;

/* `mine` needs its group_id, address and send_budget. Gives every member's card, in rank order;
 * release them with free(). */
sw_status_t sw_rendezvous(const sw_group_config_t *config, sw_card_t mine, sw_card_t **cards_out);
