/* A message at its receiver, from its envelope until a receive has all of it, and the budget that
 * bounds what we hold of messages that nobody has asked for. */
#pragma once

#include "engine/frames.h"
#include "engine/request.h"

/* A checked envelope. */
typedef struct sw_heading {
    sw_group_t *group; /* NULL if it is closed here */
    sw_peer_t *peer;
    int source;
    sw_channel_t channel;
    int64_t tag;
    uint64_t number;
    sw_memory_t memory;
    sw_layout_t layout;
} sw_heading_t;

/* An empty CUDA tensor travels as a CPU one does. */
static inline bool sw_heading_has_gpu_bytes(const sw_heading_t *heading)
{
    return heading->memory == SW_MEMORY_CUDA && heading->layout.size > 0;
}

typedef enum sw_flow { SW_FLOW_NONE, SW_FLOW_PULLING, SW_FLOW_STREAMING } sw_flow_t;

struct sw_message {
    sw_heading_t heading;
    sw_list_t in_group;
    sw_lane_node_t in_lane, in_any_lane;
    sw_list_t in_line; /* the peer's urged messages, or the engine's copying ones */
    sw_request_t *request;

    sw_entry_t by_id;
    sw_offer_t offer;
    sw_flow_t flow;
    size_t arrived; /* bytes that no longer depend on the sender's host */
    /* Its sender is gone. It keeps its place in line, or the next message would be taken for it. */
    bool lost;
    bool on_nccl;    /* then only its envelope is ours to handle */
    bool given_back; /* by a receive that was withdrawn */
    bool spent;      /* by one that could not give it back, so it only fails the next */
    bool refunded;   /* its sender has had its share of the budget back */

    /* Bytes that came before the receive. Later ones go straight to the receive's tensor. */
    char *held;
    size_t held_end, held_delivered;
    sw_list_t pieces; /* CUDA */
    sw_gpu_t *gpu;    /* copies pieces to `held` while a given-back message has no receive */

    int64_t shape[]; /* then the payload, if it came inline */
};

/* Release either with sw_message_free(). NULL without memory. With no payload, the caller fills
 * `held`. */
sw_message_t *sw_message_new_inline(const sw_heading_t *heading, const void *payload);
sw_message_t *sw_message_new_announced(const sw_heading_t *heading, const sw_offer_t *offer,
                                       bool on_nccl);
/* If the sender still waits to send it, it is told `answer`: TAKEN or REFUSED. */
void sw_message_free(sw_message_t *message, sw_frame_type_t answer);

/* An announced message that is not all here, or NULL. */
sw_message_t *sw_message_find(const sw_peer_t *peer, uint64_t id);
/* Count bytes that have arrived. True if they were the last. */
bool sw_message_add_arrived(sw_message_t *message, size_t size);
void sw_message_mark_lost(sw_message_t *message);

/* Start to fetch a CPU message's bytes, by whichever path suits. */
void sw_message_fetch(sw_message_t *message);
/* Whether the single copy suits them now. */
bool sw_message_should_pull(const sw_message_t *message);
/* Ask the sender for the rest of them. */
void sw_message_stream(sw_message_t *message);
/* Fetch them into a buffer, as soon as the budget allows. */
void sw_message_hold(sw_message_t *message);

/* Give it a buffer whatever the budget says. False without memory. */
bool sw_message_make_room(sw_message_t *message);

/* What a message takes of the budget. A small one pays for its entry and for a matching lane too.
 */
static inline size_t sw_budget_cost(const sw_layout_t *layout)
{
    enum { OVERHEAD = 512, NEGLIGIBLE_FROM = 64 * OVERHEAD };
    size_t overhead = OVERHEAD + (size_t)layout->ndim * sizeof *layout->shape;
    return layout->size + (layout->size < NEGLIGIBLE_FROM ? overhead : 0);
}

/* The message is dealt with, so its sender may use the budget again. */
void sw_budget_refund_for(const sw_heading_t *heading);
void sw_budget_refund(sw_peer_t *peer, size_t cost);
