/* Puts a chain of testimonies into words. */
#pragma once

#include "engine/testimony.h"

typedef struct sw_report {
    sw_ending_t ending;
    int length;       /* of the chain */
    uint64_t culprit; /* the same process, wherever along the chain the inquiry began */
    sw_text_t text;
} sw_report_t;

/* The first testimony is this process's, and each later one that of the last one's `next`. */
void sw_report_write(const sw_testimony_t *chain, int length, sw_report_t *report_out);

enum { SW_LONGEST_CHAIN = 256 };
