/* Credit-based flow control, which bounds what a receiver buffers of messages that it has no
 * receive for. A sender charges each message to its peer's budget, and gets it back in CREDIT
 * frames. */
#pragma once

#include "engine/outbound.h"

/* What a message takes of the budget. A small one pays for its entry and for a match queue too.
 */
static inline size_t sw_budget_cost(const sw_layout_t *layout)
{
    enum { OVERHEAD = 512, NEGLIGIBLE_FROM = 64 * OVERHEAD };
    size_t overhead = OVERHEAD + (size_t)layout->ndim * sizeof *layout->shape;
    return layout->size + (layout->size < NEGLIGIBLE_FROM ? overhead : 0);
}

static inline void sw_budget_charge(sw_peer_t *peer, const sw_layout_t *layout)
{
    peer->budget.charged += sw_budget_cost(layout);
}

/* For a message that never left. */
static inline void sw_budget_uncharge(sw_peer_t *peer, const sw_layout_t *layout)
{
    peer->budget.charged -= sw_budget_cost(layout);
}

/* Whether `more` could be charged on top of what is. */
static inline bool sw_budget_allows(const sw_peer_t *peer, size_t more)
{
    return peer->budget.charged + more <= peer->send_budget;
}

bool sw_budget_on_credit(const sw_inbound_t *inbound);

/* The peer's message is dealt with, so it may use that much of the budget again. */
void sw_budget_refund(sw_peer_t *peer, size_t cost);
/* Refund a message, if its path is one that the budget covers. */
void sw_budget_refund_for(const sw_message_header_t *header);
