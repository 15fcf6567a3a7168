/* A message at its receiver, from its envelope until a receive has all of it. */
#pragma once

#include "engine/request.h"

typedef enum sw_flow {
    SW_FLOW_NONE,
    SW_FLOW_PULLING,
    SW_FLOW_STREAMING,
    SW_FLOW_PROXIED
} sw_flow_t;

struct sw_message {
    sw_message_header_t header;
    sw_list_t in_group;
    sw_match_node_t in_queue, in_any_queue;
    sw_task_t task; /* copies it; before that, its node is in the peer's line for the budget */
    sw_spare_task_t buffering;
    sw_request_t *request;

    sw_entry_t by_id;
    sw_offer_t offer;
    sw_flow_t flow;
    size_t arrived; /* bytes that no longer depend on the sender's host */
    /* Its sender went before all of it had come. It keeps its place in the match queue and fails
     * its receive, which would otherwise take the next message. */
    bool lost;

    bool over_budget; /* its sender had no room to buffer or stage it */
    bool given_back;  /* by a receive that was withdrawn */
    bool spent;       /* a withdrawn receive could not give its bytes back, so it fails the next */
    bool refunded;    /* its sender has had its share of the budget back */

    /* Bytes that came before the receive. Later ones go straight to the receive's tensor. */
    char *held;
    size_t held_end, held_delivered;

    /* Its path's. */
    sw_list_t pieces;
    void *path_state;

    int64_t shape[]; /* then the payload, if it came inline */
};

/* Release each with sw_message_free(). NULL without memory. The first copies the payload, and the
 * second takes over `buffer`, which is NULL or from sw_buffer_new(), unless it fails. */
sw_message_t *sw_message_new_inline(const sw_message_header_t *header, const void *payload);
sw_message_t *sw_message_new_held(const sw_message_header_t *header, char *buffer);
sw_message_t *sw_message_new_announced(const sw_message_header_t *header, const sw_offer_t *offer);
/* If the sender still waits to send it, it is told `answer`: TAKEN or REFUSED. */
void sw_message_free(sw_message_t *message, sw_frame_type_t answer);

/* An announced message that is not all here, or NULL. */
sw_message_t *sw_message_find(const sw_peer_t *peer, uint64_t id);
/* Count bytes that have arrived. True if they were the last. */
bool sw_message_add_arrived(sw_message_t *message, size_t size);

/* Ask the sender for the rest of its bytes. */
void sw_message_stream(sw_message_t *message);
/* Its sender asks that it be fetched into a buffer, as soon as the budget allows. */
void sw_message_buffer(sw_message_t *message);
bool sw_message_on_buffer(const sw_inbound_t *inbound);
/* Part it from its receive. */
void sw_message_unmatch(sw_message_t *message);

/* Give it a buffer whatever the budget says. False without memory. */
bool sw_message_make_room(sw_message_t *message);
/* Take its buffer away. Release the result, which may be NULL, with sw_buffer_free(). */
char *sw_message_take_buffer(sw_message_t *message);
