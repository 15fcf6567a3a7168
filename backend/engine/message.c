#include "engine/message.h"

#include "base/system.h"
#include "engine/cuda.h"
#include "engine/group.h"
#include "engine/match.h"
#include "engine/peer.h"

#include <stdlib.h>
#include <string.h>

static sw_message_t *new_message(const sw_heading_t *heading, size_t extra)
{
    sw_message_t *message =
        malloc(sizeof *message + (size_t)heading->layout.ndim * sizeof *message->shape + extra);
    if (!message)
        return NULL;
    memset(message, 0, sizeof *message);
    message->heading = *heading;
    message->heading.layout = sw_layout_copy(&heading->layout, message->shape);
    sw_list_init(&message->in_line);
    sw_list_init(&message->pieces);
    sw_list_append(&heading->group->messages, &message->in_group);
    return message;
}

sw_message_t *sw_message_new_inline(const sw_heading_t *heading, const void *payload)
{
    size_t size = heading->layout.size;
    sw_message_t *message = new_message(heading, size);
    if (!message)
        return NULL;
    message->held = (char *)(message->shape + heading->layout.ndim);
    message->arrived = size;
    heading->peer->held += sw_budget_cost(&heading->layout);
    if (payload)
        sw_copy(message->held, payload, size);
    return message;
}

sw_message_t *sw_message_new_announced(const sw_heading_t *heading, const sw_offer_t *offer,
                                       bool on_nccl)
{
    sw_message_t *message = new_message(heading, 0);
    if (!message)
        return NULL;
    message->offer = *offer;
    message->on_nccl = on_nccl;
    if (on_nccl)
        message->arrived = heading->layout.size;
    else
        sw_table_insert(&sw_engine.messages_by_id, &message->by_id, offer->id,
                        sw_peer_id(heading->peer));
    return message;
}

sw_message_t *sw_message_find(const sw_peer_t *peer, uint64_t id)
{
    sw_entry_t *entry = sw_table_find(&sw_engine.messages_by_id, id, sw_peer_id(peer));
    return entry ? SW_CONTAINER(entry, sw_message_t, by_id) : NULL;
}

bool sw_message_add_arrived(sw_message_t *message, size_t size)
{
    message->arrived += size;
    if (message->arrived < message->heading.layout.size)
        return false;
    sw_table_remove(&sw_engine.messages_by_id, &message->by_id);
    return true;
}

/* ---- Fetching ---- */

void sw_message_stream(sw_message_t *message)
{
    message->flow = SW_FLOW_STREAMING;
    sw_peer_tell(message->heading.peer, (sw_control_t){.type = SW_FRAME_CLEAR,
                                                       .subject = message->offer.id,
                                                       .count = message->arrived});
}

/* The ring makes two copies, but on two cores at once and without the kernel's page pinning, so it
 * is faster while the sender has nothing else to do. The single copy leaves a busy sender alone. */
bool sw_message_should_pull(const sw_message_t *message)
{
    sw_choice_t setting = sw_engine.settings.single_copy;
    const sw_link_t *link = &message->heading.peer->link;
    if (setting == SW_CHOICE_OFF || !message->offer.loan.address || !sw_shm_may_read(link))
        return false;
    return setting == SW_CHOICE_ON || !sw_shm_peer_is_waiting(link) ||
           link->address.id == sw_engine.endpoint.address.id;
}

void sw_message_fetch(sw_message_t *message)
{
    sw_list_remove(&message->in_line);
    if (message->heading.layout.size == 0) {
        message->flow = SW_FLOW_STREAMING;
        sw_message_add_arrived(message, 0);
        sw_peer_tell(message->heading.peer,
                     (sw_control_t){.type = SW_FRAME_TAKEN, .subject = message->offer.id});
    } else if (sw_message_should_pull(message)) {
        message->flow = SW_FLOW_PULLING;
        sw_list_append(&sw_engine.copying_messages, &message->in_line);
    } else {
        sw_message_stream(message);
    }
}

/* ---- The budget ---- */

bool sw_message_make_room(sw_message_t *message)
{
    const sw_layout_t *layout = &message->heading.layout;
    if (!message->held && (message->held = sw_buffer_new(SW_MAX(layout->size, 1))))
        message->heading.peer->held += sw_budget_cost(layout);
    return message->held;
}

/* Without memory the send just goes on waiting, as it would past the budget. */
static bool try_to_hold(sw_message_t *message)
{
    const sw_heading_t *heading = &message->heading;
    if (heading->peer->held + sw_budget_cost(&heading->layout) > sw_engine.settings.send_budget ||
        !sw_message_make_room(message))
        return false;
    sw_message_fetch(message);
    return true;
}

void sw_message_hold(sw_message_t *message)
{
    if (sw_budget_cost(&message->heading.layout) <= sw_engine.settings.send_budget &&
        !try_to_hold(message))
        sw_list_move_to_end(&message->heading.peer->urged, &message->in_line);
}

void sw_budget_refund(sw_peer_t *peer, size_t cost)
{
    /* A sender that has not heard yet only announces what it could have sent inline. */
    peer->owed += cost;
    if (peer->owed > sw_engine.settings.send_budget / 4) {
        sw_control_t credit = {.type = SW_FRAME_CREDIT, .count = peer->owed};
        peer->owed = 0;
        sw_peer_post(peer, &(sw_frame_t){.head = &credit, .head_size = sizeof credit}, NULL);
    }
}

void sw_budget_refund_for(const sw_heading_t *heading)
{
    if (!sw_heading_has_gpu_bytes(heading))
        sw_budget_refund(heading->peer, sw_budget_cost(&heading->layout));
}

static void drop_payload(sw_message_t *message)
{
    sw_peer_t *peer = message->heading.peer;
    sw_list_remove(&message->in_line);
    if (message->offer.id) {
        sw_table_remove(&sw_engine.messages_by_id, &message->by_id);
        sw_cuda_discard_pieces(message);
    }
    if (!message->held)
        return;
    if (message->offer.id)
        sw_buffer_free(message->held, message->heading.layout.size);
    message->held = NULL;
    peer->held -= sw_budget_cost(&message->heading.layout);
    while (!sw_list_empty(&peer->urged) &&
           try_to_hold(SW_CONTAINER(peer->urged.next, sw_message_t, in_line)))
        continue;
}

void sw_message_mark_lost(sw_message_t *message)
{
    message->lost = true;
    drop_payload(message);
}

void sw_message_free(sw_message_t *message, sw_frame_type_t answer)
{
    size_t size = message->heading.layout.size;
    bool unanswered = size == 0 && message->offer.id && message->flow == SW_FLOW_NONE;
    if (!message->lost && (message->arrived < size || unanswered))
        sw_peer_tell(message->heading.peer,
                     (sw_control_t){.type = (uint8_t)answer, .subject = message->offer.id});
    if (message->request)
        message->request->receive.message = NULL;
    sw_match_remove_message(message);
    sw_list_remove(&message->in_group);
    drop_payload(message);
    if (!message->refunded)
        sw_budget_refund_for(&message->heading);
    free(message);
}
