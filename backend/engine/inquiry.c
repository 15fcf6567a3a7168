#include "engine/inquiry.h"

#include "engine/gpu_wait.h"
#include "engine/peer.h"
#include "engine/progress.h"
#include "engine/roll_call.h"
#include "engine/wait.h"

#include <stdlib.h>
#include <string.h>

#define PATIENCE SW_SECOND /* for each answer */
#define TICK (5 * SW_MS)

struct sw_inquiry {
    sw_list_t in_engine;
    uint64_t id;
    sw_request_t *wait;
    int64_t heard_at;
    int length;
    sw_testimony_t chain[SW_LONGEST_CHAIN];
};

/* The body of both frames. Only the first `length` of the path travel. */
typedef struct letter {
    sw_testimony_t testimony;
    uint64_t path[SW_LONGEST_CHAIN];
} letter_t;

/* One that we are to answer, once a roll call has had its time. */
typedef struct question {
    sw_list_t in_engine;
    uint64_t inquiry;
    int length; /* of the path, which ends with us */
    letter_t letter;
    sw_request_t *wait; /* NULL if we are not waiting */
    int64_t answer_by;
} question_t;

static size_t letter_size(int length)
{
    return offsetof(letter_t, path) + (size_t)length * sizeof(uint64_t);
}

static void send_letter(sw_control_t frame, const letter_t *letter, uint64_t to)
{
    sw_peer_t *peer = sw_peer_find(to);
    if (peer)
        sw_peer_tell_more(peer, frame, letter, letter_size((int)frame.count));
}

/* ---- Answers, on their way back ---- */

static void take_testimony(uint64_t id, int place, const sw_testimony_t *testimony)
{
    SW_LIST_EACH (node, &sw_engine.inquiries) {
        sw_inquiry_t *inquiry = SW_CONTAINER(node, sw_inquiry_t, in_engine);
        if (inquiry->id == id && inquiry->length == place) {
            inquiry->chain[inquiry->length++] = *testimony;
            inquiry->heard_at = sw_now();
            sw_engine.news = true;
        }
    }
}

/* We are at `place` on the path. */
static void pass_back(uint64_t id, const letter_t *letter, int length, int place)
{
    sw_control_t frame = {
        .type = SW_FRAME_TESTIMONY, .index = place - 1, .subject = id, .count = (uint64_t)length};
    if (place == 0)
        take_testimony(id, length - 1, &letter->testimony);
    else
        send_letter(frame, letter, letter->path[place - 1]);
}

/* ---- Questions ---- */

static bool goes_on(const sw_testimony_t *testimony, int length)
{
    return testimony->ending == SW_ENDING_NONE && length < SW_LONGEST_CHAIN;
}

static void free_question(question_t *question)
{
    sw_list_remove(&question->in_engine);
    if (question->wait)
        sw_request_release(question->wait);
    free(question);
}

static void answer(question_t *question, sw_testimony_t testimony)
{
    letter_t *letter = &question->letter;
    letter->testimony = testimony;
    pass_back(question->inquiry, letter, question->length, question->length - 1);
    bool asked_already = false;
    for (int place = 0; place < question->length; place++)
        asked_already |= letter->path[place] == testimony.next;
    if (goes_on(&testimony, question->length) && !asked_already)
        send_letter((sw_control_t){.type = SW_FRAME_QUESTION,
                                   .subject = question->inquiry,
                                   .count = (uint64_t)question->length},
                    letter, testimony.next);
    free_question(question);
}

static bool needs_roll_call(const sw_request_t *wait)
{
    return wait && wait->group && (wait->kind == SW_BARRIER || wait->kind == SW_COLLECTIVE);
}

static void answer_if_ready(question_t *question, int64_t now)
{
    sw_request_t *wait = question->wait;
    if (needs_roll_call(wait) && now < question->answer_by && !sw_roll_call_is_answered(wait))
        sw_engine_wake_by(SW_TIMER_INQUIRY, now + TICK);
    else
        answer(question, sw_testimony_give(wait && wait->group ? wait : NULL, now));
}

/* `letter` has come along `length` processes, and bears the last one's testimony. */
static void take_question(uint64_t id, const letter_t *letter, int length, sw_request_t *wait)
{
    int64_t now = sw_now();
    question_t *question = malloc(sizeof *question);
    if (!question)
        return;
    *question = (question_t){.inquiry = id,
                             .length = length + 1,
                             .letter = *letter,
                             .wait = wait,
                             .answer_by = now + SW_ROLL_CALL_TIME};
    question->letter.path[length] = sw_engine.endpoint.address.id;
    sw_list_append(&sw_engine.questions, &question->in_engine);
    if (wait)
        atomic_fetch_add(&wait->references, 1);
    if (letter->testimony.moving && !wait) {
        answer(question, sw_testimony_of_transfer((sw_motion_t)letter->testimony.moving));
        return;
    }
    if (needs_roll_call(wait))
        sw_roll_call_start(wait);
    answer_if_ready(question, now);
}

/* Our side of a transfer that is under way is held up only by a stream that waits for data. */
static sw_request_t *wait_behind(const sw_testimony_t *asker)
{
    if (!asker->moving)
        return sw_wait_current(sw_now());
    sw_request_t *wait = asker->moving == SW_MOTION_AWAITS_GPU ? sw_gpu_wait_current() : NULL;
    return wait && wait->kind != SW_SEND ? wait : NULL;
}

bool sw_inquiry_on_frame(const sw_control_t *frame, const void *body, size_t size)
{
    bool is_question = frame->type == SW_FRAME_QUESTION;
    if (frame->count < 1 || frame->count + is_question > SW_LONGEST_CHAIN ||
        frame->count > SW_LONGEST_CHAIN || size != letter_size((int)frame->count))
        return false;
    int length = (int)frame->count;
    letter_t letter = {0};
    memcpy(&letter, body, size);
    sw_testimony_t *testimony = &letter.testimony;
    testimony->state[sizeof testimony->state - 1] = 0;
    testimony->remark[sizeof testimony->remark - 1] = 0;
    if (testimony->ending >= SW_ENDING_CYCLE || frame->index < 0 || frame->index >= length)
        return false;
    if (is_question)
        take_question(frame->subject, &letter, length, wait_behind(testimony));
    else
        pass_back(frame->subject, &letter, length, frame->index);
    return true;
}

void sw_inquiry_on_timer(int64_t now)
{
    SW_LIST_EACH (node, &sw_engine.questions)
        answer_if_ready(SW_CONTAINER(node, question_t, in_engine), now);
}

void sw_inquiry_drop_questions(void)
{
    SW_LIST_EACH (node, &sw_engine.questions)
        free_question(SW_CONTAINER(node, question_t, in_engine));
}

/* ---- Asking ---- */

sw_inquiry_t *sw_inquiry_begin(sw_request_t *wait)
{
    sw_inquiry_t *inquiry = malloc(sizeof *inquiry);
    if (!inquiry)
        return NULL;
    inquiry->id = sw_engine.next_message_id++;
    inquiry->wait = wait;
    inquiry->heard_at = sw_now();
    inquiry->length = 0;
    atomic_fetch_add(&wait->references, 1);
    sw_list_append(&sw_engine.inquiries, &inquiry->in_engine);
    take_question(inquiry->id, &(letter_t){0}, 0, wait);
    return inquiry;
}

bool sw_inquiry_is_over(const sw_inquiry_t *inquiry, int64_t now)
{
    if (!inquiry->wait->group || now - inquiry->heard_at >= PATIENCE)
        return true;
    if (inquiry->length == 0)
        return false;
    const sw_testimony_t *last = &inquiry->chain[inquiry->length - 1];
    for (int place = 0; place < inquiry->length; place++) {
        if (inquiry->chain[place].process == last->next)
            return true;
    }
    return !goes_on(last, inquiry->length);
}

bool sw_inquiry_end(sw_inquiry_t *inquiry, sw_report_t *report_out)
{
    bool found = report_out && inquiry->wait->group && inquiry->length > 0;
    if (found)
        sw_report_write(inquiry->chain, inquiry->length, report_out);
    sw_list_remove(&inquiry->in_engine);
    sw_request_release(inquiry->wait);
    free(inquiry);
    return found;
}

static bool is_over(void *inquiry)
{
    return sw_inquiry_is_over(inquiry, sw_now());
}

sw_status_t sw_inquiry_run(sw_request_t *wait, sw_text_t *text)
{
    sw_inquiry_t *inquiry = sw_inquiry_begin(wait);
    if (!inquiry)
        return SW_OK;
    sw_status_t status = sw_progress_until(is_over, inquiry, SW_NEVER);
    sw_report_t report;
    if (sw_inquiry_end(inquiry, status == SW_OK ? &report : NULL))
        *text = report.text;
    return status;
}
