#include "transfer/send.h"

#include "engine/loss.h"
#include "member/departure.h"
#include "transfer/overlap.h"

#include <string.h>

static SW_STATE sw_table_t announced; /* by us, and not all sent */

/* Without an offer the payload goes inline. */
static void post_envelope(sw_request_t *request, const sw_offer_t *offer, uint8_t flags)
{
    const sw_layout_t *layout = &request->layout;
    char head[sizeof(sw_envelope_t) + SW_MAX_DIMS * sizeof(int64_t) + sizeof *offer];
    sw_envelope_t envelope;
    sw_send_fill_envelope(&envelope, request->group, sw_request_route(request), layout);
    envelope.type = offer ? SW_FRAME_ANNOUNCE : SW_FRAME_INLINE;
    envelope.flags = (uint8_t)(flags | (request->memory == SW_MEMORY_CUDA ? SW_FLAG_CUDA : 0) |
                               sw_path_number(request->path) << SW_PATH_SHIFT);
    request->number = sw_member_count_sent(&request->group->members[request->rank], layout->size);
    char *end = mempcpy(head, &envelope, sizeof envelope);
    end = mempcpy(end, layout->shape, (size_t)layout->ndim * sizeof(int64_t));
    if (offer)
        end = mempcpy(end, offer, sizeof *offer);
    sw_frame_t frame = {head, (size_t)(end - head), request->data, offer ? 0 : layout->size,
                        flags & SW_FLAG_BUFFER ? SW_LINK_URGENT : 0};
    sw_peer_post(sw_request_peer(request), &frame, offer ? NULL : &request->send.source);
}

void sw_send_inline(sw_request_t *request)
{
    post_envelope(request, NULL, 0);
}

void sw_send_announce(sw_request_t *request, uint8_t flags, bool lend)
{
    sw_offer_t offer = {.id = sw_engine_new_id()};
    request->send.announced = true;
    atomic_store(&request->send.guard, offer.id);
    sw_table_insert(&announced, &request->send.by_id, offer.id,
                    sw_peer_id(sw_request_peer(request)));
    if (lend)
        offer.buffer =
            (sw_remote_buffer_t){(uintptr_t)request->data, (uintptr_t)&request->send.guard};
    post_envelope(request, &offer, flags);
}

void sw_send_revoke_reads(sw_request_t *request)
{
    /* Pairs with a transport's `read`: one that overlaps the buffer's reuse finds the guard gone.
     * On AArch64 only the fence keeps the program's later stores to the buffer behind this one. */
    atomic_store_explicit(&request->send.guard, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

void sw_send_retract(sw_request_t *request)
{
    sw_send_revoke_reads(request);
    sw_table_remove(&announced, &request->send.by_id);
    sw_list_remove(&request->task.node);
    sw_peer_detach(sw_request_peer(request), &request->send.source);
}

sw_status_t sw_send_start(sw_request_t *request)
{
    sw_status_t status = sw_departure_check_member(request->group, request->rank);
    if (status == SW_OK)
        return request->path->send(request);
    sw_request_begin(request);
    sw_request_fail(request, status);
    return SW_OK;
}

static void hurry(sw_request_t *request)
{
    if (request->kind == SW_SEND && !sw_request_has_ended(request))
        SW_CALL_PATH(request, hurry);
}

void sw_request_hurry(sw_request_t *request)
{
    hurry(request);
    /* A collective's sends are not buffered, since their receives are on the way. */
    if (request->kind == SW_COLLECTIVE)
        sw_request_make_urgent(request);
    if (request->kind != SW_COMPOUND)
        return;
    SW_EACH_PART (part, &request->compound.parts)
        hurry(part);
}

bool sw_send_on_answer(const sw_inbound_t *inbound)
{
    const sw_control_t *frame = inbound->frame;
    sw_request_t *request = SW_TABLE_FIND(&announced, frame->subject, sw_peer_id(inbound->peer),
                                          sw_request_t, send.by_id);
    if (!request)
        return true;
    if (request->path->answered)
        request->path->answered(request, frame);
    if (frame->type == SW_FRAME_REFUSED) {
        const sw_member_t *member = &request->group->members[request->rank];
        sw_error_set("rank %d closed the group or gave up the receive", member->job_rank);
        sw_loss_add_context(member);
        sw_request_fail(request, SW_ERR_PEER_LEFT);
    } else if (frame->type == SW_FRAME_TAKEN) {
        sw_send_retract(request);
        sw_request_finish(request);
    }
    return true;
}

void sw_send_report_no_room(const sw_request_t *request, const char *setting, sw_text_t *text)
{
    sw_text_append(text,
                   "has filled its send budget: rank %d has posted no receive for this "
                   "message, and has no room to hold it (%s).",
                   request->group->members[request->rank].job_rank, setting);
}

static void withdraw(sw_request_t *request)
{
    sw_group_note_failed_send(request);
    sw_send_retract(request);
}

const sw_request_ops_t sw_send_ops = {
    .kind = SW_SEND, .withdraw = withdraw, .release_claim = sw_overlap_release};

static void stop(void)
{
    sw_table_clear(&announced);
}

const sw_module_t sw_send_module = {.stop = stop};
