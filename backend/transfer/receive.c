#include "transfer/receive.h"

#include "base/copy.h"
#include "member/liveness.h"
#include "transfer/budget.h"
#include "transfer/match.h"
#include "transfer/overlap.h"
#include "transfer/retry.h"

#include <stdlib.h>
#include <string.h>

/* A message that does not fit is still used up, so that later ones keep their receives. */
static sw_status_t check_fit(sw_request_t *request, const sw_message_header_t *header)
{
    request->rank = header->source;
    request->number = header->number;
    atomic_store_explicit(&request->source, header->source, memory_order_relaxed);
    if (request->channel & SW_CHANNEL_VALUE) { /* takes whatever size comes */
        if (header->layout.size > SW_MAX_STRUCTURE)
            return SW_FAIL(SW_ERR_MISMATCH, "its structure is larger than any value's");
        request->layout.size = header->layout.size;
        request->owns_data = true;
        return (request->data = sw_buffer_new(header->layout.size)) ? SW_OK : SW_FAIL_MEMORY();
    }
    /* On a mismatch, store the sender's signature in the request, so that the error can name both
     * calls. */
    if (request->channel == SW_CHANNEL_COLLECTIVE) {
        size_t size = (1 + SW_SIGNATURE_WORDS) * sizeof *request->shape;
        if (memcmp(request->shape, header->layout.shape, size) == 0)
            return SW_OK;
        memcpy(request->shape, header->layout.shape, size);
        return SW_FAIL(SW_ERR_MISMATCH, "its message is of another call");
    }
    if (sw_layout_fits(&request->layout, &header->layout))
        return SW_OK;
    return SW_FAIL(SW_ERR_MISMATCH, "rank %d sent %s",
                   header->group->members[header->source].job_rank,
                   sw_layout_text(&header->layout).chars);
}

typedef struct redelivery {
    sw_task_t task;
    sw_request_t *request;
} redelivery_t;

static void redeliver(sw_task_t *task)
{
    sw_request_t *request = SW_CONTAINER(task, redelivery_t, task)->request;
    free(task);
    sw_engine_lock();
    if (request->receive.message)
        request->path->redeliver(request);
    sw_engine_leave(SW_OK);
    sw_request_release(request);
}

/* Runs as this thread drops the lock. Without memory, ordinary progress delivers the message. */
SW_RARE static void redeliver_soon(sw_request_t *request)
{
    redelivery_t *redelivery = malloc(sizeof *redelivery);
    if (!redelivery)
        return;
    sw_request_hold(redelivery->request = request);
    sw_engine_defer(&redelivery->task, redeliver);
}

static void pair(sw_request_t *request, sw_message_t *message)
{
    sw_status_t status = check_fit(request, &message->header);
    if (message->spent &&
        (status = sw_departure_check_member(request->group, request->rank)) == SW_OK)
        status = SW_FAIL(SW_ERR_UNDELIVERED, "its message went to an earlier receive, which was "
                                             "given up too late to give it back");
    if (status == SW_OK && message->lost)
        status = sw_departure_check_member(request->group, request->rank);
    const sw_path_ops_t *path = message->header.path;
    if (status == SW_OK && path != request->path)
        status = SW_FAIL(
            SW_ERR_MISMATCH, "only one of the two ranks uses %s for it",
            sw_engine.paths[SW_MAX(sw_path_number(path), sw_path_number(request->path))]->name);
    if (status != SW_OK) {
        sw_request_fail(request, status);
        if (path->refuse)
            path->refuse(message);
        sw_message_free(message, SW_FRAME_TAKEN);
        return;
    }
    request->receive.message = message;
    message->request = request;
    if (message->given_back && message->held)
        redeliver_soon(request);
    path->matched(request, message);
}

void sw_receive_start(sw_request_t *request)
{
    sw_request_begin(request);
    if (request->group->retry_guards[SW_RECEIVE])
        sw_retry_on_receive(request);
    const sw_request_t *whole = request->whole;
    if (request->layout.size > request->path->inline_max ||
        (whole && (whole->kind == SW_COMPOUND || whole->collective.urgent))) {
        sw_request_make_urgent(request);
        sw_doorbell_expect_caller(sw_engine.endpoint.doorbell);
    }
    sw_message_t *message = sw_match_take_message(request);
    if (message) {
        pair(request, message);
        return;
    }
    sw_status_t status = request->rank == SW_ANY_SOURCE
                             ? sw_liveness_watch_group(request->group)
                             : sw_departure_check_member(request->group, request->rank);
    if (status == SW_OK && !sw_match_add_receive(request))
        status = SW_FAIL_MEMORY();
    if (status != SW_OK)
        sw_request_fail(request, status);
}

/* Takes a failing receive out of matching, and refuses its message. */
static void withdraw(sw_request_t *request)
{
    sw_match_remove_receive(request);
    if (request->receive.message)
        sw_message_free(request->receive.message, SW_FRAME_REFUSED);
}

const sw_request_ops_t sw_receive_ops = {
    .kind = SW_RECEIVE, .withdraw = withdraw, .release_claim = sw_overlap_release};

/* The group fails, since going on without a message would pair later ones with the wrong receives.
 */
static void halt_for_memory(sw_group_t *group)
{
    sw_group_halt(group, SW_FAIL(SW_ERR_NO_MEMORY, "there was no memory for an incoming message"));
}

void sw_receive_offer_again(sw_message_t *message)
{
    message->given_back = true;
    sw_request_t *request = sw_match_take_receive(&message->header);
    if (request)
        pair(request, message);
    else if (!sw_match_restore_message(message))
        halt_for_memory(message->header.group);
}

/* ---- Envelopes ---- */

static void on_inline(const sw_message_header_t *header, const void *payload)
{
    if (!header->group) {
        sw_budget_refund_for(header);
        return;
    }
    sw_group_count_bytes(header->group, header->source, header->peer->link.transport->inline_path,
                         header->layout.size);
    sw_request_t *request = sw_match_take_receive(header);
    if (!request) {
        sw_message_t *message = sw_message_new_inline(header, payload);
        if (!message || !sw_match_add_message(message))
            halt_for_memory(header->group);
        return;
    }
    sw_status_t status = check_fit(request, header);
    if (status == SW_OK) {
        sw_copy(request->data, payload, header->layout.size);
        sw_request_complete(request);
    } else {
        sw_request_fail(request, status);
    }
    sw_budget_refund_for(header);
}

static void on_announce(const sw_message_header_t *header, const sw_offer_t *offer, uint8_t flags)
{
    if (!header->group) {
        sw_peer_post_control(header->peer,
                             (sw_control_t){.type = SW_FRAME_REFUSED, .subject = offer->id});
        sw_budget_refund_for(header);
        return;
    }
    sw_message_t *message = sw_message_new_announced(header, offer);
    sw_request_t *request = message ? sw_match_take_receive(header) : NULL;
    if (message)
        message->over_budget = flags & SW_FLAG_BUFFER;
    if (request)
        pair(request, message);
    else if (!message || !sw_match_add_message(message))
        halt_for_memory(header->group);
    else if (message->over_budget)
        sw_message_buffer(message);
}

static bool on_offer(const sw_message_header_t *header, uint8_t flags, const char *body,
                     size_t size)
{
    sw_offer_t offer;
    if (size != sizeof offer)
        return false;
    memcpy(&offer, body, sizeof offer);
    if (offer.id == 0 || sw_message_find(header->peer, offer.id))
        return false;
    on_announce(header, &offer, flags);
    return true;
}

static bool read_layout(const sw_envelope_t *envelope, const int64_t *shape, sw_layout_t *layout)
{
    if (envelope->channel != SW_CHANNEL_COLLECTIVE)
        return sw_layout_init(layout, envelope->dtype, envelope->ndim, shape) == SW_OK;
    if (envelope->ndim != 1 + SW_SIGNATURE_WORDS || shape[0] < 0)
        return false;
    *layout = (sw_layout_t){shape, envelope->ndim, SW_UINT8, (size_t)shape[0]};
    return true;
}

bool sw_receive_on_envelope(const sw_inbound_t *inbound)
{
    sw_peer_t *peer = inbound->peer;
    const char *frame = inbound->body;
    size_t size = inbound->size;
    sw_envelope_t envelope;
    int64_t shape[SW_MAX_DIMS];
    memcpy(&envelope, frame, sizeof envelope);
    size_t head = sizeof envelope + envelope.ndim * sizeof *shape;
    if (envelope.ndim > SW_MAX_DIMS || !sw_is_channel(envelope.channel) || size < head ||
        envelope.flags >> SW_PATH_SHIFT >= sw_path_count())
        return false;
    for (size_t i = 0; i < envelope.ndim; i++)
        memcpy(&shape[i], frame + sizeof envelope + i * sizeof *shape, sizeof *shape);
    sw_message_header_t header = {
        .group = sw_group_find(envelope.group),
        .peer = peer,
        .path = sw_engine.paths[envelope.flags >> SW_PATH_SHIFT],
        .source = envelope.source,
        .channel = (sw_channel_t)envelope.channel,
        .tag = envelope.tag,
        .memory = envelope.flags & SW_FLAG_CUDA ? SW_MEMORY_CUDA : SW_MEMORY_CPU,
    };
    if (!read_layout(&envelope, shape, &header.layout) ||
        header.path->memory != sw_payload_memory(header.memory, header.layout.size) ||
        (header.group && !sw_group_has_member(header.group, header.source, peer)))
        return false;
    if (header.group && header.group->state > SW_GROUP_OPEN)
        header.group = NULL;
    if (header.group)
        header.number = sw_member_count_received(&header.group->members[header.source]);

    if (envelope.type == SW_FRAME_ANNOUNCE)
        return on_offer(&header, envelope.flags, frame + head, size - head);
    if (size - head != header.layout.size || header.path != sw_default_path())
        return false;
    on_inline(&header, frame + head);
    return true;
}
