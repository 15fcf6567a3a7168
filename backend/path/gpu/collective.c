#include "member/liveness.h"
#include "path/gpu/gpu_wait.h"

#include <stdlib.h>

static unsigned flags(const sw_request_t *request)
{
    return SW_GPU_ENQUEUED | sw_gpu_wait_flags(request->path_state);
}

static void release(sw_request_t *request)
{
    sw_gpu_wait_end(request->path_state);
    free(request->path_state);
    request->path_state = NULL;
    request->path = NULL;
}

static sw_status_t check_members(const sw_request_t *request)
{
    SW_TRY(sw_liveness_check_group(request->group));
    return sw_departure_check_leavers(request->group, request->number);
}

sw_status_t sw_gpu_watch_collective(sw_request_t *request)
{
    /* It moves nothing of ours, so it is in no list of paths. */
    static const sw_path_ops_t watched = {.flags = flags, .release = release};
    static const sw_gpu_wait_ops_t wait_ops = {.check = check_members};
    if (sw_request_has_ended(request) || request->path)
        return request->failure == SW_OK ? SW_OK : sw_request_failure(request);
    sw_gpu_wait_t *wait = malloc(sizeof *wait);
    if (!wait)
        return SW_FAIL_MEMORY();
    *wait = (sw_gpu_wait_t){.ops = &wait_ops, .followed = true};
    request->path = &watched;
    request->path_state = wait;
    sw_status_t status = sw_gpu_wait_begin(wait, request, 0);
    if (status != SW_OK)
        release(request);
    else if (sw_tracing()) /* its caller learns of the end too late for a trace */
        sw_trace_request(request);
    return status;
}
