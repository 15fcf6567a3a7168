/* Requests, messages and ranks in words. */
#pragma once

#include "engine/request.h"

/* The header's `source` is the other end, also for a send. It borrows the request's shape. */
sw_message_header_t sw_request_header(const sw_request_t *request);

/* For a request in flight, such as "receive float32[4] from rank 1 with tag 0". */
sw_text_t sw_request_text(const sw_request_t *request);
/* A request as a line of a table: "recv from rank 1, tag 0, float32[4]". */
sw_text_t sw_request_summary(const sw_request_t *request);
/* Such as "float32[4] from rank 1 with tag 0". */
sw_text_t sw_header_text(const sw_message_header_t *header);
/* Such as "from rank 1 with tag 0, float32[4]". */
sw_text_t sw_header_summary(const sw_message_header_t *header);

/* " in group "pp"", or nothing for a group with no name. */
sw_text_t sw_group_suffix(const sw_group_t *group);

enum { SW_MAX_RANKS_LISTED = 16 };

/* Starts zeroed. */
typedef struct sw_rank_list {
    int count;
    int first[SW_MAX_RANKS_LISTED];
} sw_rank_list_t;

void sw_rank_list_add(sw_rank_list_t *list, int job_rank);
/* "rank 1, rank 5". */
sw_text_t sw_rank_list_text(const sw_rank_list_t *list);
