/* What a member tells the others about itself when a group is made. */
#pragma once

#include "engine/engine.h"

typedef struct sw_card {
    /* These lead in every version, so that a difference can be named. */
    uint64_t round; /* the group id of the rank 0 that this card answers */
    uint32_t protocol;
    char version[20];
    uint64_t group_id;

    sw_address_t address;
    uint64_t send_budget;
    sw_host_t host;
    int32_t group_size;
    uint8_t tcp_only, has_nccl;
    uint8_t reach; /* of its listener at `inet` */
    uint8_t step;  /* the last sw_listen_step_t that it has tried */
    sw_inet_t inet;
    char host_name[SW_HOST_NAME];
    uint32_t padding;
} sw_card_t;

/* The tries at finding an address that the other members can reach. */
typedef enum sw_listen_step {
    SW_LISTEN_NOT_ASKED,
    SW_LISTEN_TOWARD_RENDEZVOUS,
    /* On the rendezvous host, its own name often resolves to the loopback. */
    SW_LISTEN_TOWARD_MEMBER,
    SW_LISTEN_FAILED,
} sw_listen_step_t;

typedef struct sw_listen_order {
    uint8_t step, reach;
    sw_inet_t member; /* one that listens already, or none */
} sw_listen_order_t;

/* These two are called without the lock. */
sw_card_t sw_card_make(uint64_t group_id, int group_size);
/* Listen for TCP as ordered, if this step can, and update the card. */
sw_status_t sw_card_listen(sw_card_t *card, const sw_listen_order_t *order,
                           const char *rendezvous_host);

/* How far listeners must reach for these two to talk. */
sw_reach_t sw_card_reach_between(const sw_card_t *a, const sw_card_t *b);
/* Why they cannot share memory, as a static text; NULL if they can. */
const char *sw_card_why_tcp(const sw_card_t *a, const sw_card_t *b);
