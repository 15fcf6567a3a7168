#include "hang/report.h"

/* The middle of a long chain is left out, since its two ends say most. */
enum { LINES_AT_EACH_END = 8, MOST_REMARKS = 4 };

static int job_rank_at(const sw_wait_report_t *chain, int place)
{
    return place == 0 ? chain[0].job_rank : chain[place - 1].next_job_rank;
}

static int place_of(const sw_wait_report_t *chain, int length, uint64_t process)
{
    int place = 0;
    while (place < length && chain[place].process != process)
        place++;
    return place;
}

/* Ranks that are passing messages to and fro can each be caught waiting for the other. A brief wait
 * in the cycle shows that it is no deadlock. */
static int first_brief_wait(const sw_wait_report_t *chain, int cycle_start, int length)
{
    int64_t brief = SW_MIN(chain[0].duration / 8, 200 * SW_MS);
    int place = cycle_start;
    while (place < length && chain[place].duration >= brief)
        place++;
    return place;
}

static void classify(const sw_wait_report_t *chain, sw_hang_report_t *report)
{
    int length = report->length;
    const sw_wait_report_t *last = &chain[length - 1];
    report->ending = (sw_ending_t)last->ending;
    report->culprit = last->next ? last->next : last->process;
    if (report->ending != SW_ENDING_NONE)
        return;
    int cycle_start = place_of(chain, length, last->next);
    if (cycle_start == length) {
        report->ending = length == SW_LONGEST_CHAIN ? SW_ENDING_TOO_LONG : SW_ENDING_SILENT;
        return;
    }
    if (last->moving) {
        report->ending = SW_ENDING_SLOW_TRANSFER;
        return;
    }
    int brief = first_brief_wait(chain, cycle_start, length);
    if (brief < length) {
        *report = (sw_hang_report_t){SW_ENDING_BUSY, brief + 1, chain[brief].process, {""}};
        return;
    }
    report->ending = SW_ENDING_CYCLE;
    for (int place = cycle_start; place < length; place++)
        report->culprit = SW_MIN(report->culprit, chain[place].process);
}

static void append_headline(const sw_wait_report_t *chain, sw_hang_report_t *report)
{
    static const char *const findings[SW_ENDING_COUNT] = {
        [SW_ENDING_TOO_LONG] = "beyond which they were not followed",
        [SW_ENDING_SLOW_TRANSFER] = "to or from which a transfer is moving slowly",
        [SW_ENDING_GPU] = "whose GPU has not reached a transfer",
        [SW_ENDING_BUSY] = "which is busy with other work",
        [SW_ENDING_ANY_SOURCE] = "to which no rank has sent",
        [SW_ENDING_COLLECTIVE] = "which is stuck in a collective that the others have entered too",
        [SW_ENDING_GONE] = "which is gone",
        [SW_ENDING_SILENT] = "which does not answer",
        [SW_ENDING_STOPPED] = "which is stopped",
    };
    sw_text_t *text = &report->text;
    const sw_wait_report_t *last = &chain[report->length - 1];
    bool beyond = report->culprit != last->process;
    double waited = sw_seconds(chain[0].duration);
    sw_text_append(text, "rank %d has waited %.*f s. ", chain[0].job_rank, waited < 10, waited);
    if (report->ending != SW_ENDING_CYCLE)
        sw_text_append(text, "The waits end at rank %d, %s:",
                       job_rank_at(chain, report->length - !beyond), findings[report->ending]);
    else if (last->next == chain[0].process)
        sw_text_append(text, "These ranks wait for each other:");
    else
        sw_text_append(text,
                       "From rank %d on, these ranks wait for each other:", last->next_job_rank);
}

static void append_states(const sw_wait_report_t *chain, sw_hang_report_t *report)
{
    sw_text_t *text = &report->text;
    int length = report->length, left_out = length - 2 * LINES_AT_EACH_END;
    for (int place = 0; place < length; place++) {
        if (place == LINES_AT_EACH_END && left_out > 1) {
            sw_text_append(text, "\n  ... %d more ranks, each waiting for the next", left_out);
            place += left_out;
        }
        sw_text_append(text, "\n  rank %d  %s", job_rank_at(chain, place), chain[place].state);
    }
    if (report->ending == SW_ENDING_STOPPED)
        sw_text_append(text, "\n  rank %d  stopped by a signal or a debugger",
                       job_rank_at(chain, length));
    if (report->ending == SW_ENDING_SILENT)
        sw_text_append(text,
                       "\n  rank %d  silent: its process is stopped, or its link is cut or slow",
                       job_rank_at(chain, length));
}

void sw_hang_report_write(const sw_wait_report_t *chain, int length, sw_hang_report_t *report_out)
{
    *report_out = (sw_hang_report_t){.length = length};
    classify(chain, report_out);
    append_headline(chain, report_out);
    append_states(chain, report_out);
    for (int place = 0, remarks = 0; place < report_out->length; place++) {
        if (chain[place].remark[0] && (remarks++ < MOST_REMARKS || place == report_out->length - 1))
            sw_text_append(&report_out->text, "\nrank %d %s", job_rank_at(chain, place),
                           chain[place].remark);
    }
}
