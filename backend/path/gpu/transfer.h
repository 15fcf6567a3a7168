/* What the paths of CUDA tensors share: a transfer's event, and the poll that looks after it. */
#pragma once

#include "path/gpu/gpu_wait.h"
#include "path/gpu/offload.h"

/* What such a path adds to sw_path_ops_t. */
typedef struct sw_gpu_ops {
    /* Take whatever step is possible now, inside SW_ENTER_GPU(). The request may complete. */
    void (*advance)(sw_request_t *request);
    /* Optional. Queue the rest of the copy for a caller that waits on `stream`, if that can be
     * done now. After a failure the request may have ended. */
    void (*queue_on)(sw_request_t *request, void *stream, int64_t timeout_ms);
} sw_gpu_ops_t;

/* The start of a request's `path_state`. */
typedef struct sw_gpu_transfer {
    const sw_gpu_ops_t *ops;
    sw_request_t *request;
    sw_list_t in_polled;
    sw_gpu_t *gpu;
    /* Recorded at the post, and again after each copy, on `stream`. */
    sw_event_t *event;
    void *stream;
    sw_copy_stream_t *copy_stream; /* kept until it ends */
    bool joined;                   /* `joined_by` follows its last copy already */
    void *joined_by;
    int64_t recorded_at; /* of the last copy */
    size_t done;         /* bytes queued so far */
    bool ready;          /* the work before the post has finished */
    bool copying;        /* a queued copy may still touch the tensor */
    bool queued;         /* the last copy is queued */
    sw_list_t shipments; /* pieces for another host that have yet to be given a way there */
    sw_gpu_wait_t wait;
    char *uploading; /* host memory that a thread is copying to the tensor, or NULL */
    sw_offload_t upload;
} sw_gpu_transfer_t;

/* NULL unless the request is prepared on a GPU's path, and has not ended. */
static inline sw_gpu_transfer_t *sw_gpu_transfer(const sw_request_t *request)
{
    const sw_path_ops_t *path = request->path;
    return path && path->memory == SW_MEMORY_CUDA && !path->capture_wait ? request->path_state
                                                                         : NULL;
}

/* For `select`, before it chooses: start CUDA for the parts that have no path. This may drop the
 * lock. */
sw_status_t sw_gpu_open_for(sw_group_t *group, sw_list_t *parts);

/* For `prepare`: make a zeroed `path_state` of that size. Its event marks the work
 * before the post. Release with sw_gpu_detach(), also after a failure. */
sw_status_t sw_gpu_attach(sw_request_t *request, size_t size, const sw_gpu_ops_t *ops);
void sw_gpu_detach(sw_request_t *request);
/* Those of a path's flags that are the same on all. */
unsigned sw_gpu_flags(const sw_request_t *request);
/* Whether no stream waits, and nothing is on a GPU's path but receives that have no message yet. */
bool sw_gpu_is_unused(void);

/* Have the poll look after the request from now on. */
void sw_gpu_activate(sw_request_t *request);
/* No more copies will be queued: the request completes when those that are have finished. */
void sw_gpu_mark_queued(sw_request_t *request);
/* Enter the request's GPU, and call its path's `advance`. */
void sw_gpu_advance(sw_request_t *request);
/* For `test`: sw_gpu_advance(), and a poll soon in case the caller goes on to sleep. */
void sw_gpu_test(sw_request_t *request);
/* Something has changed, so poll soon. */
void sw_gpu_poll_soon(void);
/* Something has moved, so do not slow the poll down yet. */
void sw_gpu_note_progress(void);
/* The peer can no longer be kept in step, so the group fails with the request. */
void sw_gpu_fail_group(sw_request_t *request, sw_status_t status);

/* Make `stream` wait for the request's event. */
sw_status_t sw_gpu_follow(sw_request_t *request, void *stream);
/* Where to queue a copy for a caller on `stream`, so that it runs beside that stream's work: a
 * stream of ours, or `stream` itself if none is free. It must first be made to follow the event. */
void *sw_gpu_stream_beside(sw_request_t *request, void *stream);
/* As sw_gpu_follow() after the last copy, for a caller that has the GPU's context. It saves the
 * wait's own sw_gpu_follow() the work, and leaves any error for that to find. */
void sw_gpu_join(sw_request_t *request, void *stream);
/* Note that a copy of `size` more bytes has been queued on `stream`. It needs the GPU's context. */
sw_status_t sw_gpu_record_copy(sw_request_t *request, void *stream, size_t size);

/* ---- Inside SW_ENTER_GPU() ---- */

/* Whether the tensor may be copied now, on any stream. */
bool sw_gpu_is_ready(sw_request_t *request);
/* Whether its queued copies have ended. An error there fails the request and its group. */
bool sw_gpu_has_copied(sw_request_t *request);
