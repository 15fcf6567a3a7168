#include "engine/receive.h"

#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/group.h"
#include "engine/liveness.h"
#include "engine/match.h"
#include "engine/nccl_lane.h"
#include "engine/peer.h"

#include <stdlib.h>
#include <string.h>

enum { SLICE = 512 << 10 };             /* bytes copied in one step */
enum { LARGER_THAN_CACHES = 16 << 20 }; /* with its source, it fills a typical last-level cache */

/* ---- Moving CPU payloads ---- */

static bool is_delivered(const sw_message_t *message)
{
    return message->request && message->arrived == message->heading.layout.size &&
           message->held_delivered == message->held_end;
}

/* Completes the receive, or keeps the message in line for as long as we have copying to do. */
static void settle(sw_message_t *message)
{
    sw_request_t *request = message->request;
    if (is_delivered(message)) {
        sw_message_free(message, SW_FRAME_TAKEN);
        sw_request_complete(request);
    } else if (message->held_delivered < message->held_end ||
               (message->flow == SW_FLOW_PULLING &&
                message->arrived < message->heading.layout.size)) {
        sw_list_move_to_end(&sw_engine.copying_messages, &message->in_line);
    } else {
        sw_list_remove(&message->in_line);
    }
}

static char *next_destination(const sw_message_t *message)
{
    return (message->request ? message->request->data : message->held) + message->arrived;
}

static bool add_arrived(sw_message_t *message, size_t size, sw_path_t path)
{
    sw_group_count_bytes(&message->heading, path, size);
    return sw_message_add_arrived(message, size);
}

static void pull_slice(sw_message_t *message)
{
    sw_peer_t *peer = message->heading.peer;
    size_t size = SW_MIN(SLICE, message->heading.layout.size - message->arrived);
    if (!sw_message_should_pull(message) ||
        !sw_shm_read(&peer->link, &message->offer.loan, message->offer.id, message->arrived,
                     next_destination(message), size))
        sw_message_stream(message); /* if the sender has gone, we are about to hear */
    else if (add_arrived(message, size, SW_PATH_SINGLE_COPY))
        sw_peer_tell(peer, (sw_control_t){.type = SW_FRAME_TAKEN, .subject = message->offer.id});
}

static void deliver_held_slice(sw_message_t *message)
{
    size_t at = message->held_delivered, size = SW_MIN(SLICE, message->held_end - at);
    memcpy(message->request->data + at, message->held + at, size);
    message->held_delivered += size;
}

bool sw_receive_copy_slice(void)
{
    if (sw_list_empty(&sw_engine.copying_messages))
        return false;
    sw_message_t *message = SW_CONTAINER(sw_engine.copying_messages.next, sw_message_t, in_line);
    /* The sender waits for the pull, so that goes first. */
    if (message->flow == SW_FLOW_PULLING && message->arrived < message->heading.layout.size)
        pull_slice(message);
    else
        deliver_held_slice(message);
    settle(message);
    return true;
}

char *sw_receive_place(const sw_peer_t *peer, uint64_t id, size_t size)
{
    const sw_message_t *message = sw_message_find(peer, id);
    if (!message || message->flow != SW_FLOW_STREAMING ||
        message->heading.memory != SW_MEMORY_CPU ||
        size > message->heading.layout.size - message->arrived)
        return NULL;
    return next_destination(message);
}

void sw_receive_on_placed(const sw_peer_t *peer, uint64_t id, size_t size)
{
    sw_message_t *message = sw_message_find(peer, id);
    sw_engine.moved_bulk =
        !add_arrived(message, size, sw_peer_is_remote(peer) ? SW_PATH_TCP : SW_PATH_RING);
    settle(message);
}

bool sw_receive_on_data(sw_peer_t *peer, uint64_t id, const void *bytes, size_t size)
{
    char *place = sw_receive_place(peer, id, size);
    if (!place)
        return !sw_message_find(peer, id); /* sent before our refusal got there */
    if (sw_message_find(peer, id)->heading.layout.size >= LARGER_THAN_CACHES)
        sw_copy_past_cache(place, bytes, size);
    else
        sw_copy(place, bytes, size);
    sw_receive_on_placed(peer, id, size);
    return true;
}

/* ---- Matching ---- */

/* A message that does not fit is still used up, so that later ones keep their receives. */
static sw_status_t check_fit(sw_request_t *request, const sw_heading_t *heading)
{
    request->rank = heading->source;
    request->number = heading->number;
    atomic_store_explicit(&request->source, heading->source, memory_order_relaxed);
    if (request->channel & SW_CHANNEL_VALUE) { /* takes whatever size comes */
        if (heading->layout.size > SW_MAX_STRUCTURE)
            return SW_FAIL(SW_ERR_MISMATCH, "its structure is larger than any value's");
        request->layout.size = heading->layout.size;
        request->owns_data = true;
        return (request->data = malloc(heading->layout.size + 1)) ? SW_OK : SW_FAIL_MEMORY();
    }
    if (sw_layout_fits(&request->layout, &heading->layout))
        return SW_OK;
    return SW_FAIL(SW_ERR_MISMATCH, "rank %d sent %s",
                   heading->group->members[heading->source].job_rank,
                   sw_layout_text(&heading->layout).chars);
}

static void pair(sw_request_t *request, sw_message_t *message)
{
    sw_status_t status = check_fit(request, &message->heading);
    if (message->spent &&
        (status = sw_liveness_check_member(request->group, request->rank)) == SW_OK)
        status = SW_FAIL(SW_ERR_UNDELIVERED, "its message went to an earlier receive, which was "
                                             "given up too late to give it back");
    if (status == SW_OK && message->lost)
        status = sw_liveness_check_member(request->group, request->rank);
    if (status == SW_OK && message->on_nccl != (request->lane != NULL))
        status = SW_FAIL(SW_ERR_MISMATCH, "only one of the two ranks uses NCCL for it");
    if (status != SW_OK) {
        sw_request_fail(request, status);
        if (message->on_nccl)
            sw_nccl_refuse(&message->heading);
        sw_message_free(message, SW_FRAME_TAKEN);
        return;
    }
    if (request->lane) {
        sw_nccl_on_envelope(request, message->offer.id);
        sw_message_free(message, SW_FRAME_TAKEN);
        return;
    }
    request->receive.message = message;
    message->request = request;
    if (request->cuda) {
        sw_cuda_activate(request);
        if (message->given_back)
            sw_cuda_take_given_back(request);
        return;
    }
    message->held_end = message->arrived;
    /* One that was given back comes at once, or retries with a short timeout would never get it. */
    while (message->held_delivered < message->held_end &&
           (message->held_end <= SLICE || message->given_back))
        deliver_held_slice(message);
    if (message->flow == SW_FLOW_NONE && !is_delivered(message) && message->offer.id)
        sw_message_fetch(message);
    settle(message);
}

void sw_receive_start(sw_request_t *request)
{
    sw_request_begin(request);
    if (request->layout.size > SW_INLINE_MAX || request->cuda || request->whole) {
        sw_request_make_eager(request);
        sw_doorbell_expect_caller(sw_engine.endpoint.doorbell);
    }
    sw_message_t *message = sw_match_take_message(request);
    if (message) {
        pair(request, message);
        return;
    }
    sw_status_t status = request->rank == SW_ANY_SOURCE
                             ? sw_liveness_watch_group(request->group)
                             : sw_liveness_check_member(request->group, request->rank);
    if (status == SW_OK && !sw_match_add_receive(request))
        status = SW_FAIL_MEMORY();
    if (status != SW_OK)
        sw_request_fail(request, status);
}

void sw_receive_withdraw(sw_request_t *request)
{
    sw_match_remove_receive(request);
    if (request->receive.message)
        sw_message_free(request->receive.message, SW_FRAME_REFUSED);
}

/* Going on without a message would pair later ones with the wrong receives. */
static void halt_for_memory(sw_group_t *group)
{
    sw_group_halt(group, SW_FAIL(SW_ERR_NO_MEMORY, "there was no memory for an incoming message"));
}

bool sw_receive_let_go(sw_request_t *request)
{
    sw_message_t *message = request->receive.message;
    if (request->cuda) {
        if (sw_cuda_salvage(request) != SW_OK)
            return false;
    } else {
        if (!sw_message_make_room(message))
            return false;
        memcpy(message->held + message->held_end, request->data + message->held_end,
               message->arrived - message->held_end);
        message->held_end = message->held_delivered = 0;
    }
    request->receive.message = NULL;
    message->request = NULL;
    if (!request->cuda)
        settle(message);
    return true;
}

void sw_receive_offer_again(sw_message_t *message)
{
    message->given_back = true;
    sw_request_t *request = sw_match_take_receive(&message->heading);
    if (request)
        pair(request, message);
    else if (!sw_match_restore_message(message))
        halt_for_memory(message->heading.group);
}

void sw_receive_on_inline(const sw_heading_t *heading, const void *payload)
{
    if (!heading->group) {
        sw_budget_refund_for(heading);
        return;
    }
    sw_group_count_bytes(heading, sw_peer_is_remote(heading->peer) ? SW_PATH_TCP : SW_PATH_INLINE,
                         heading->layout.size);
    sw_request_t *request = sw_match_take_receive(heading);
    if (!request) {
        sw_message_t *message = sw_message_new_inline(heading, payload);
        if (!message || !sw_match_add_message(message))
            halt_for_memory(heading->group);
        return;
    }
    sw_status_t status = check_fit(request, heading);
    if (status == SW_OK) {
        sw_copy(request->data, payload, heading->layout.size);
        sw_request_complete(request);
    } else {
        sw_request_fail(request, status);
    }
    sw_budget_refund_for(heading);
}

bool sw_receive_if_expected(sw_request_t *request, const void *frame, size_t size)
{
    const sw_envelope_t *envelope = frame;
    const int64_t *shape = (const int64_t *)(envelope + 1);
    const sw_layout_t *layout = &request->layout;
    sw_group_t *group = request->group;
    if (size != sizeof *envelope + (size_t)layout->ndim * sizeof *shape + layout->size ||
        envelope->type != SW_FRAME_INLINE || envelope->flags != 0 ||
        envelope->group != group->by_id.key[0] || envelope->source != request->rank ||
        envelope->channel != request->channel || envelope->tag != request->tag ||
        envelope->dtype != layout->dtype || envelope->ndim != layout->ndim ||
        request->memory != SW_MEMORY_CPU || !sw_match_is_next(request))
        return false;
    for (int i = 0; i < layout->ndim; i++) {
        if (shape[i] != layout->shape[i])
            return false;
    }
    sw_copy(request->data, shape + layout->ndim, layout->size);
    sw_member_t *member = &group->members[request->rank];
    if (SW_COUNTING) {
        request->number = ++member->messages_received;
        member->bytes_received[SW_PATH_INLINE] += layout->size;
    }
    atomic_store_explicit(&request->source, request->rank, memory_order_relaxed);
    sw_match_remove_receive(request);
    sw_budget_refund(member->peer, sw_budget_cost(layout));
    sw_request_complete(request);
    return true;
}

void sw_receive_on_announce(const sw_heading_t *heading, const sw_offer_t *offer, uint8_t flags)
{
    if (!heading->group) {
        sw_peer_tell(heading->peer, (sw_control_t){.type = SW_FRAME_REFUSED, .subject = offer->id});
        sw_budget_refund_for(heading);
        return;
    }
    sw_message_t *message = sw_message_new_announced(heading, offer, flags & SW_FLAG_NCCL);
    sw_request_t *request = message ? sw_match_take_receive(heading) : NULL;
    if (request)
        pair(request, message);
    else if (!message || !sw_match_add_message(message))
        halt_for_memory(heading->group);
    else if (flags & SW_FLAG_URGED)
        sw_receive_on_urge(heading->peer, offer->id);
}

void sw_receive_on_urge(sw_peer_t *peer, uint64_t id)
{
    sw_message_t *message = sw_message_find(peer, id);
    if (message && message->flow == SW_FLOW_NONE && !sw_heading_has_gpu_bytes(&message->heading))
        sw_message_hold(message);
}

void sw_receive_explain(const sw_request_t *request, sw_text_t *text)
{
    if (sw_request_is_moving(request)) {
        sw_text_append(text, ": the message is announced, but its data has not all come");
        return;
    }
    SW_LIST_EACH (node, &request->group->messages) {
        const sw_message_t *message = SW_CONTAINER(node, sw_message_t, in_group);
        const sw_heading_t *heading = &message->heading;
        if (message->request || heading->channel == SW_CHANNEL_PART ||
            (request->rank != SW_ANY_SOURCE && request->rank != heading->source))
            continue;
        sw_text_append(text, ". Nothing has received %s", sw_heading_text(heading).chars);
        return;
    }
}
