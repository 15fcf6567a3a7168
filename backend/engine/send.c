#include "engine/send.h"

#include "engine/cuda.h"
#include "engine/group.h"
#include "engine/liveness.h"
#include "engine/loss.h"
#include "engine/overlap.h"
#include "engine/peer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* How long an announced send waits for its receive before it is buffered, which costs a second
 * copy on the busy receiver's cores. If a caller is blocked on it, about as long as that would
 * take, so that it loses at most twice what it must. Otherwise about as long as a pipeline step. */
#define HURRIED_GRACE (500 * SW_US)
enum { BYTES_BUFFERED_PER_NS = 2, MOST_PASSED = 64 };
#define PATIENT_GRACE (200 * SW_MS)

static sw_peer_t *peer_of(const sw_request_t *request)
{
    return request->group->members[request->rank].peer;
}

/* Field by field: copying a struct that was just built makes the load wait for every store. */
static void fill_envelope(sw_envelope_t *envelope, const sw_group_t *group, sw_route_t route,
                          const sw_layout_t *layout)
{
    envelope->type = SW_FRAME_INLINE;
    envelope->flags = 0;
    envelope->dtype = (uint8_t)layout->dtype;
    envelope->ndim = (uint8_t)layout->ndim;
    envelope->source = (uint16_t)group->rank;
    envelope->channel = (uint16_t)route.channel;
    envelope->group = group->members[route.rank].group_id;
    envelope->tag = route.tag;
}

static void count_message(sw_request_t *request)
{
    sw_member_t *member = &request->group->members[request->rank];
    if (SW_COUNTING) {
        request->number = ++member->messages_sent;
        member->bytes_sent += request->layout.size;
    }
}

/* Without an offer the payload goes inline. */
static void post_envelope(sw_request_t *request, const sw_offer_t *offer, uint8_t flags)
{
    const sw_layout_t *layout = &request->layout;
    char head[sizeof(sw_envelope_t) + SW_MAX_DIMS * sizeof(int64_t) + sizeof *offer];
    sw_envelope_t envelope;
    fill_envelope(&envelope, request->group, sw_request_route(request), layout);
    envelope.type = offer ? SW_FRAME_ANNOUNCE : SW_FRAME_INLINE;
    envelope.flags = flags | (request->memory == SW_MEMORY_CUDA ? SW_FLAG_CUDA : 0);
    count_message(request);
    char *end = mempcpy(head, &envelope, sizeof envelope);
    end = mempcpy(end, layout->shape, (size_t)layout->ndim * sizeof(int64_t));
    if (offer)
        end = mempcpy(end, offer, sizeof *offer);
    sw_frame_t frame = {head, (size_t)(end - head), request->data, offer ? 0 : layout->size,
                        flags & SW_FLAG_URGED ? SW_LINK_URGENT : 0};
    sw_peer_post(peer_of(request), &frame, offer ? NULL : request);
}

/* ---- The short way ---- */

static bool way_is_clear(const sw_group_t *group, const sw_member_t *member,
                         const sw_layout_t *layout)
{
    const sw_peer_t *peer = member->peer;
    return layout->size <= SW_INLINE_MAX && group->state == SW_GROUP_OPEN && member->in_touch &&
           member->presence == SW_MEMBER_PRESENT && !sw_peer_is_remote(peer) &&
           sw_list_empty(&peer->backlog) &&
           peer->charged + sw_budget_cost(layout) <= peer->budget && sw_engine.setback == SW_OK &&
           !group->resend_notes && sw_list_empty(&sw_engine.cuda_requests);
}

bool sw_send_at_once(sw_request_t *request, sw_group_t *group, const sw_tensor_t *tensor,
                     const sw_layout_t *layout, sw_route_t route)
{
    const sw_member_t *member = &group->members[route.rank];
    if (tensor->memory != SW_MEMORY_CPU || !way_is_clear(group, member, layout) ||
        sw_overlap_is_awaited(tensor->data, layout->size))
        return false;
    int64_t posted_at = sw_tracing() ? sw_now() : 0;
    size_t head_size = sizeof(sw_envelope_t) + (size_t)layout->ndim * sizeof(int64_t);
    sw_envelope_t *envelope = sw_shm_reserve(&member->peer->link, head_size + layout->size);
    if (!envelope)
        return false;
    /* The receiver polls the first line, so that is written last and all at once. */
    sw_ring_fill(&member->peer->link.shm.out, (char *)envelope + head_size, tensor->data,
                 layout->size);
    fill_envelope(envelope, group, route, layout);
    sw_layout_copy(layout, (int64_t *)(envelope + 1));
    sw_ring_commit(&member->peer->link.shm.out, head_size + layout->size);

    /* The rest is done while the message is on its way. */
    member->peer->charged += sw_budget_cost(layout);
    member->peer->frames_posted++;
    sw_request_init(request, SW_SEND, group, tensor, layout, route);
    count_message(request);
    request->trace.posted_at = posted_at;
    if (sw_tracing())
        sw_trace_request(request);
    request->group = NULL;
    atomic_store_explicit(&request->status, SW_OK, memory_order_relaxed);
    sw_engine_note_post();
    sw_shm_notify(&member->peer->link, false);
    return true;
}

/* ---- The general way ---- */

void sw_send_announce(sw_request_t *request, uint8_t flags)
{
    sw_offer_t offer = {.id = sw_engine.next_message_id++};
    request->send.stage = SW_SEND_URGED;
    atomic_store(&request->send.guard, offer.id);
    sw_table_insert(&sw_engine.sends_by_id, &request->send.by_id, offer.id,
                    sw_peer_id(peer_of(request)));
    if (request->memory == SW_MEMORY_CPU && sw_engine.settings.single_copy != SW_CHOICE_OFF &&
        !sw_peer_is_remote(peer_of(request)) && !request->claim.blocker)
        offer.loan = (sw_loan_t){(uintptr_t)request->data, (uintptr_t)&request->send.guard};
    post_envelope(request, &offer, flags);
}

void sw_send_retract(sw_request_t *request)
{
    /* Pairs with sw_shm_read(): a read that overlaps the buffer's reuse finds the guard gone. */
    atomic_store(&request->send.guard, 0);
    sw_table_remove(&sw_engine.sends_by_id, &request->send.by_id);
    sw_list_remove(&request->in_line);
    sw_peer_t *peer = peer_of(request);
    if (peer->lender == request) {
        peer->lender = NULL;
        sw_tcp_give_back(&peer->link);
    }
}

static void urge_after(sw_request_t *request, sw_list_t *line, int64_t grace)
{
    request->send.urge_at = sw_now() + grace;
    sw_list_remove(&request->in_line);
    /* One that would have to pass many others waits its turn. */
    sw_list_t *position = line->prev;
    for (int passed = 0;
         passed < MOST_PASSED && position != line &&
         SW_CONTAINER(position, sw_request_t, in_line)->send.urge_at > request->send.urge_at;
         passed++)
        position = position->prev;
    sw_list_insert_after(position, &request->in_line);
    sw_engine_wake_by(SW_TIMER_URGE, request->send.urge_at);
}

static void post_from_cpu(sw_request_t *request, sw_peer_t *peer)
{
    peer->charged += sw_budget_cost(&request->layout);
    if (request->claim.blocker) {
        sw_send_announce(request, 0); /* it keeps its place among the messages */
    } else if (request->layout.size > SW_INLINE_MAX) {
        sw_doorbell_expect_caller(sw_engine.endpoint.doorbell);
        sw_send_announce(request, 0);
        request->send.stage = SW_SEND_PATIENT;
        urge_after(request, &sw_engine.patient_sends, PATIENT_GRACE);
    } else if (peer->charged > peer->budget) {
        sw_send_announce(request, SW_FLAG_URGED); /* the receiver knows exactly what it holds */
    } else {
        post_envelope(request, NULL, 0);
    }
}

sw_status_t sw_send_start(sw_request_t *request)
{
    sw_status_t status = sw_liveness_check_member(request->group, request->rank);
    if (status == SW_OK && request->cuda && !request->lane)
        return sw_cuda_start_send(request);
    sw_request_begin(request);
    if (status != SW_OK)
        sw_request_fail(request, status);
    else if (request->lane)
        sw_send_announce(request, SW_FLAG_NCCL);
    else
        post_from_cpu(request, peer_of(request));
    return SW_OK;
}

void sw_send_withdraw(sw_request_t *request)
{
    sw_group_note_failed_send(request);
    sw_send_retract(request);
    if (request->send.frame) {
        peer_of(request)->charged -= sw_budget_cost(&request->layout);
        sw_peer_unpost(peer_of(request), request);
    }
    if (request->cuda)
        sw_cuda_drop_shipments(request->cuda);
}

bool sw_send_from_copy(sw_request_t *request)
{
    char *copy = malloc(request->layout.size);
    if (!copy)
        return false;
    request->data = memcpy(copy, request->data, request->layout.size);
    request->owns_data = true;
    atomic_store(&request->send.guard, 0); /* a receiver that was reading it asks for the rest */
    if (request->send.frame)
        sw_peer_repoint(request);
    if (peer_of(request)->lender == request)
        sw_tcp_give_back(&peer_of(request)->link);
    return true;
}

void sw_send_unblock(sw_request_t *request)
{
    if (request->cuda) {
        sw_cuda_unblock_send(request);
    } else if (request->send.stage == SW_SEND_STREAMING) {
        sw_list_move_to_end(&peer_of(request)->streams, &request->in_line);
    } else {
        request->send.stage = SW_SEND_PATIENT;
        sw_send_hurry(request);
    }
}

bool sw_send_lacks_budget(const sw_request_t *request)
{
    if (request->claim.blocker)
        return false;
    if (request->cuda)
        return !request->lane && request->done == 0 && !sw_list_linked(&request->cuda->in_engine);
    return request->send.stage != SW_SEND_UNANNOUNCED && request->send.stage != SW_SEND_STREAMING &&
           peer_of(request)->charged > peer_of(request)->budget;
}

void sw_send_explain(const sw_request_t *request, sw_text_t *text)
{
    if (request->lane)
        sw_text_append(text, ": over NCCL a send needs its receive");
    else if (!sw_send_lacks_budget(request))
        sw_text_append(text, ": that rank is not reading its messages. Is it stopped?");
    else if (request->cuda)
        sw_text_append(text, ": that rank has not taken it, and it does not fit in what is free of "
                             "STAGEWIRE_CUDA_STAGING");
    else
        sw_text_append(text,
                       ": that rank has posted no receive for it, and buffers at most %" PRIu64
                       " bytes (STAGEWIRE_SEND_BUDGET)",
                       peer_of(request)->budget);
}

/* ---- Unmatched sends ---- */

void sw_send_hurry(sw_request_t *request)
{
    if (request->kind != SW_SEND || !request->group || request->send.stage != SW_SEND_PATIENT)
        return;
    request->send.stage = SW_SEND_HURRIED;
    int64_t grace = HURRIED_GRACE + (int64_t)(request->layout.size / BYTES_BUFFERED_PER_NS);
    urge_after(request, &sw_engine.hurried_sends, SW_MIN(grace, PATIENT_GRACE));
}

static void urge_line(sw_list_t *line, int64_t now)
{
    while (!sw_list_empty(line)) {
        sw_request_t *request = SW_CONTAINER(line->next, sw_request_t, in_line);
        if (request->send.urge_at > now) {
            sw_engine_wake_by(SW_TIMER_URGE, request->send.urge_at);
            return;
        }
        sw_list_pop(line);
        request->send.stage = SW_SEND_URGED;
        sw_peer_tell(peer_of(request),
                     (sw_control_t){.type = SW_FRAME_URGE, .subject = request->send.by_id.key[0]});
    }
}

void sw_send_urge_overdue(int64_t now)
{
    urge_line(&sw_engine.hurried_sends, now);
    urge_line(&sw_engine.patient_sends, now);
}

/* A timer left behind would wake the progress thread in the middle of the next transfer. */
static void drop_needless_timer(void)
{
    if (sw_list_empty(&sw_engine.hurried_sends) && sw_list_empty(&sw_engine.patient_sends))
        sw_engine.timers[SW_TIMER_URGE] = SW_NEVER;
}

/* ---- The receiver's answer ---- */

void sw_send_on_answer(sw_peer_t *peer, const sw_control_t *frame)
{
    sw_entry_t *entry = sw_table_find(&sw_engine.sends_by_id, frame->subject, sw_peer_id(peer));
    if (!entry)
        return;
    sw_request_t *request = SW_CONTAINER(entry, sw_request_t, send.by_id);
    if (frame->type == SW_FRAME_REFUSED) {
        const sw_member_t *member = &request->group->members[request->rank];
        sw_error_set("rank %d closed the group or gave up the receive", member->job_rank);
        sw_loss_add_context(member);
        sw_request_fail(request, SW_ERR_PEER_LEFT);
    } else if (frame->type == SW_FRAME_TAKEN) {
        sw_send_retract(request);
        if (request->cuda && request->cuda->copying)
            sw_cuda_mark_queued(request);
        else
            sw_request_complete(request);
    } else if (request->cuda) {
        if (!request->lane)
            sw_cuda_on_clear(request);
    } else if (request->send.stage != SW_SEND_STREAMING && request->layout.size > 0) {
        request->done = SW_MIN(frame->count, request->layout.size - 1);
        request->send.stage = SW_SEND_STREAMING;
        if (!request->claim.blocker)
            sw_list_move_to_end(&peer->streams, &request->in_line);
    }
    drop_needless_timer();
}

void sw_send_on_written(sw_request_t *request)
{
    if (request->done < request->layout.size)
        return;
    if (request->send.stage != SW_SEND_UNANNOUNCED)
        sw_send_retract(request);
    sw_request_complete(request);
}

size_t sw_send_stream(sw_peer_t *peer)
{
    sw_request_t *request = SW_CONTAINER(peer->streams.next, sw_request_t, in_line);
    bool bulk = sw_peer_is_remote(peer);
    size_t left = request->layout.size - request->done;
    size_t size = SW_MIN(bulk ? SW_BULK_MAX : SW_DATA_MAX, left);
    sw_control_t head = {
        .type = SW_FRAME_DATA, .subject = request->send.by_id.key[0], .count = size};
    sw_frame_t frame = {&head, sizeof head, request->data + request->done, size,
                        SW_LINK_URGENT | (bulk ? SW_LINK_BULK : 0)};
    if (!sw_peer_write(peer, &frame, request))
        return 0;
    sw_engine.moved_bulk = size < left;
    if (size < left)
        sw_list_move_to_end(&peer->streams, &request->in_line);
    return size;
}
