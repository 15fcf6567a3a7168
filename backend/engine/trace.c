#include "engine/trace.h"

#include "base/system.h"
#include "engine/group.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A record is written at once, so that a kill loses nothing. But a write costs more than a small
 * message does, so after a burst of them there is only one in each period, for all that has
 * gathered. The timer writes the last ones of a burst. */
#define WRITE_PERIOD (250 * SW_US)
#define LONGEST_DELAY (10 * SW_MS)
enum { WRITES_IN_A_BURST = 1000, MOST_GATHERED = 1024, FILE_GROWTH = 256 << 10 };

typedef struct sw_trace {
    int fd;
    off_t used,
        size; /* the rest of the file is zeros, by which a reader knows an unfinished trace */
    int64_t next_write_at;
    size_t count;
    sw_trace_record_t gathered[MOST_GATHERED];
} trace_t;

/* ---- The file ---- */

static void make_directories(char *path)
{
    /* Whatever fails here shows when the file is opened. */
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, ACCESSPERMS);
        *slash = '/';
    }
}

static sw_status_t grow(trace_t *trace)
{
    /* Going past this limit would raise SIGXFSZ. */
    struct rlimit limit;
    bool allowed =
        getrlimit(RLIMIT_FSIZE, &limit) != 0 || (rlim_t)trace->size + FILE_GROWTH <= limit.rlim_cur;
    int error = allowed ? EINTR : EFBIG;
    while (error == EINTR)
        error = posix_fallocate(trace->fd, trace->size, FILE_GROWTH);
    if ((errno = error) != 0)
        return SW_FAIL_ERRNO("cannot extend the file");
    trace->size += FILE_GROWTH;
    return SW_OK;
}

/* The file is not mapped: any process may cut it short, and a store past its end raises SIGBUS. */
static sw_status_t append(trace_t *trace, const void *bytes, size_t size)
{
    if (lseek(trace->fd, 0, SEEK_END) != trace->size)
        return SW_FAIL(SW_ERR_SYSTEM, "its file has been cut short or changed by someone else");
    for (const char *next = bytes, *end = next + size; next < end;) {
        if (trace->used == trace->size)
            SW_TRY(grow(trace));
        ssize_t written = pwrite(
            trace->fd, next, (size_t)SW_MIN(end - next, trace->size - trace->used), trace->used);
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0)
            return SW_FAIL_ERRNO("cannot write to the file");
        next += written;
        trace->used += written;
    }
    return SW_OK;
}

static void release(trace_t *trace)
{
    /* Drop the zeros, but never lengthen a file that someone has cut short. */
    if (lseek(trace->fd, 0, SEEK_END) > trace->used && ftruncate(trace->fd, trace->used) != 0)
        sw_engine_log("the trace file keeps its zeroed tail: %m");
    sw_fd_close(&trace->fd);
    free(trace);
    sw_engine.trace = NULL;
}

/* A time namespace shifts the monotonic clock within one boot. */
static uint64_t identify_clock(void)
{
    struct stat namespace = {0};
    stat("/proc/self/ns/time", &namespace);
    return sw_engine.endpoint.contact.host.boot ^ namespace.st_ino;
}

static sw_status_t create(trace_t *trace, int job_rank)
{
    sw_trace_header_t header = {.magic = SW_TRACE_MAGIC,
                                .version = SW_TRACE_VERSION,
                                .record_size = sizeof(sw_trace_record_t),
                                .rank = job_rank,
                                .pid = getpid(),
                                .clock = identify_clock(),
                                .monotonic = sw_now(),
                                .realtime = sw_read_clock(CLOCK_REALTIME),
                                .version_text = SW_VERSION};
    gethostname(header.host, sizeof header.host - 1);
    sw_text_t path = sw_text_of("%s/rank-%d-%016" PRIx64 SW_TRACE_SUFFIX,
                                sw_engine.settings.trace_directory, job_rank, sw_engine_new_id());
    make_directories(path.chars);
    trace->fd = sw_fd_own(open(path.chars, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE));
    return trace->fd < 0 ? SW_FAIL_ERRNO("cannot create a file there")
                         : append(trace, &header, sizeof header);
}

sw_status_t sw_trace_open(int job_rank)
{
    if (sw_tracing() || !sw_engine.settings.trace_directory[0])
        return SW_OK;
    if (!(sw_engine.trace = calloc(1, sizeof(trace_t))))
        return SW_FAIL_MEMORY();
    sw_status_t status = create(sw_engine.trace, job_rank);
    if (status == SW_OK)
        return SW_OK;
    release(sw_engine.trace);
    return SW_FAIL(status, "STAGEWIRE_TRACE is \"%s\": %s", sw_engine.settings.trace_directory,
                   sw_last_error());
}

static void stop_early(trace_t *trace)
{
    sw_engine_log("the trace in %s stops here: %s", sw_engine.settings.trace_directory,
                  sw_last_error());
    release(trace);
    sw_engine.settings.trace_directory[0] = 0;
}

static void flush(int64_t now)
{
    trace_t *trace = sw_engine.trace;
    if (!trace || trace->count == 0)
        return;
    size_t size = trace->count * sizeof *trace->gathered;
    trace->count = 0;
    trace->next_write_at =
        SW_MAX(trace->next_write_at, now - WRITES_IN_A_BURST * WRITE_PERIOD) + WRITE_PERIOD;
    trace->next_write_at = SW_MIN(trace->next_write_at, now + WRITE_PERIOD);
    sw_text_t error = sw_error_save(); /* a failed request may be on its way out */
    if (append(trace, trace->gathered, size) != SW_OK) {
        stop_early(trace);
        sw_error_set("%s", error.chars);
    }
}

static SW_STATE sw_timer_t flush_timer = SW_TIMER(flush);

void sw_trace_write(const sw_trace_record_t *record)
{
    trace_t *trace = sw_engine.trace;
    trace->gathered[trace->count++] = *record;
    /* After a failure the process may not last. */
    if (record->end >= trace->next_write_at || trace->count == MOST_GATHERED ||
        record->status != SW_OK) {
        flush(record->end);
    } else if (flush_timer.at == SW_NEVER) {
        sw_timer_set(&flush_timer, record->end + LONGEST_DELAY);
        sw_timers_arm(); /* the fast path drops the lock without sw_engine_leave() */
    }
}

void sw_trace_close(void)
{
    int64_t now = sw_now();
    if (sw_tracing())
        sw_trace_write(&(sw_trace_record_t){.kind = SW_TRACE_END, .start = now, .end = now});
    flush(now);
    if (sw_tracing())
        release(sw_engine.trace);
}

/* ---- Records ---- */

static int32_t thread_id(void)
{
    static _Thread_local struct {
        int32_t id;
        unsigned generation;
    } known;
    if (!known.id || known.generation != sw_engine.generation) {
        known.id = (int32_t)syscall(SYS_gettid);
        known.generation = sw_engine.generation;
    }
    return known.id;
}

void sw_trace_group(const sw_group_t *group, int64_t started_at)
{
    sw_trace_write(&(sw_trace_record_t){.kind = SW_TRACE_GROUP,
                                        .peer = -1,
                                        .thread = thread_id(),
                                        .group = group->id,
                                        .number = (uint64_t)group->size,
                                        .start = started_at,
                                        .end = sw_now()});
}

/* For a request in flight that is no compound. */
static sw_trace_record_t describe(const sw_request_t *request)
{
    static const uint8_t kinds[] = {[SW_SEND] = SW_TRACE_SEND,
                                    [SW_RECEIVE] = SW_TRACE_RECEIVE,
                                    [SW_BARRIER] = SW_TRACE_BARRIER,
                                    [SW_COLLECTIVE] = SW_TRACE_COLLECTIVE};
    const sw_group_t *group = request->group;
    return (sw_trace_record_t){
        .kind = kinds[request->kind],
        .status = (uint8_t)request->failure,
        .dtype = (uint8_t)request->layout.dtype,
        .channel = (uint8_t)request->channel,
        .memory = (uint8_t)request->memory,
        .microbatch = request->microbatch,
        .peer = request->rank == SW_ANY_SOURCE ? -1 : group->members[request->rank].job_rank,
        .thread = thread_id(),
        .group = group->id,
        .number = request->number,
        .tag = sw_tag_shown(request->channel, request->tag),
        .bytes = request->layout.size,
        .start = request->trace.start};
}

void sw_trace_note_post(sw_request_t *request, int64_t posted_at)
{
    request->trace.start = posted_at;
}

void sw_trace_request(sw_request_t *request)
{
    /* A collective has one record, whatever messages its algorithm takes. */
    if (request->kind == SW_COMPOUND || request->channel == SW_CHANNEL_COLLECTIVE ||
        request->trace.kind)
        return;
    request->trace = describe(request);
    request->trace.end = sw_now();
    if (request->whole) /* a wait on a compound is put down to the part that ends last */
        request->whole->trace = request->trace;
    sw_trace_write(&request->trace);
}

void sw_trace_omit(sw_request_t *request)
{
    request->trace.kind = SW_TRACE_WAIT;
}

sw_trace_record_t sw_trace_describe_wait(const sw_request_t *request, sw_trace_kind_t kind)
{
    if (request->kind == SW_COMPOUND && !sw_list_empty(&request->compound.parts))
        request = sw_request_part(request->compound.parts.prev);
    bool noted = sw_request_has_ended(request) || request->kind == SW_COMPOUND;
    sw_trace_record_t record = noted ? request->trace : describe(request);
    record.subject = record.kind;
    record.kind = (uint8_t)kind;
    record.status = (uint8_t)request->failure;
    record.thread = thread_id();
    return record;
}

void sw_trace_wait(const sw_request_t *request, int64_t began_at)
{
    sw_trace_record_t record = sw_trace_describe_wait(request, SW_TRACE_WAIT);
    record.start = began_at;
    record.end = sw_now();
    sw_trace_write(&record);
}
