/* Turns a chain of wait reports into the text of a hang report. */
#pragma once

#include "hang/wait_report.h"

typedef struct sw_hang_report {
    sw_ending_t ending;
    int length;       /* of the chain */
    uint64_t culprit; /* one process, wherever along the chain the inquiry began */
    sw_text_t text;
} sw_hang_report_t;

/* chain[0] is this process's wait report, and chain[i + 1] comes from chain[i].next. */
void sw_hang_report_write(const sw_wait_report_t *chain, int length, sw_hang_report_t *report_out);

enum { SW_LONGEST_CHAIN = 256 };
