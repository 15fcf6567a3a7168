#include "engine/trace.h"

#include "base/system.h"
#include "engine/group.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A short trace stays small. A long one moves on to windows that the page cache can hold as one
 * huge page each, which is several times cheaper than mapping as many small ones. */
enum { SMALL_WINDOW = 256 << 10, LARGE_WINDOW = 2 << 20 };

typedef struct sw_trace {
    int fd;
    char *window; /* the part of the file from `offset` on */
    off_t offset;
    size_t size, used;
} trace_t;

/* ---- The file ---- */

static sw_status_t map_window(trace_t *trace)
{
    trace->size = trace->offset < LARGE_WINDOW ? SMALL_WINDOW : LARGE_WINDOW;
    /* Blocks are claimed first: a store to a hole in a full disk would raise SIGBUS. */
    if ((errno = posix_fallocate(trace->fd, trace->offset, (off_t)trace->size)) != 0)
        return SW_FAIL_ERRNO("cannot extend the file");
    void *window =
        mmap(NULL, trace->size, PROT_READ | PROT_WRITE, MAP_SHARED, trace->fd, trace->offset);
    if (window == MAP_FAILED)
        return SW_FAIL_ERRNO("cannot map the file");
    madvise(window, trace->size, MADV_DONTFORK);
    if (trace->size == LARGE_WINDOW)
        madvise(window, trace->size, MADV_HUGEPAGE);
#ifdef MADV_POPULATE_WRITE
    madvise(window, trace->size, MADV_POPULATE_WRITE); /* cheaper than a fault for each page */
#endif
    trace->window = window;
    return SW_OK;
}

static void release(trace_t *trace)
{
    if (trace->window)
        munmap(trace->window, trace->size);
    if (trace->fd >= 0 && ftruncate(trace->fd, trace->offset + (off_t)trace->used) != 0)
        sw_engine_log("the trace file keeps its zeroed tail: %m");
    sw_fd_close(&trace->fd);
    free(trace);
    sw_engine.trace = NULL;
}

static void make_directories(char *path)
{
    /* Whatever fails here shows when the file is opened. */
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, ACCESSPERMS);
        *slash = '/';
    }
}

/* A time namespace shifts the monotonic clock within one boot. */
static uint64_t identify_clock(void)
{
    struct stat namespace = {0};
    stat("/proc/self/ns/time", &namespace);
    return sw_host_identify().boot ^ namespace.st_ino;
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
    sw_text_t path = {""};
    sw_text_append(&path, "%s/rank-%d-%016" PRIx64 SW_TRACE_SUFFIX,
                   sw_engine.settings.trace_directory, job_rank, sw_engine.endpoint.address.id);
    make_directories(path.chars);
    trace->fd = sw_fd_own(open(path.chars, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE));
    if (trace->fd < 0)
        return SW_FAIL_ERRNO("cannot create a file there");
    SW_TRY(map_window(trace));
    memcpy(trace->window, &header, trace->used = sizeof header);
    return SW_OK;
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

void sw_trace_close(void)
{
    int64_t now = sw_now();
    if (sw_tracing())
        sw_trace_write(&(sw_trace_record_t){.kind = SW_TRACE_END, .start = now, .end = now});
    if (sw_tracing())
        release(sw_engine.trace);
}

__attribute__((noinline)) static void move_window(trace_t *trace)
{
    munmap(trace->window, trace->size);
    *trace = (trace_t){.fd = trace->fd, .offset = trace->offset + (off_t)trace->size};
    sw_text_t error = sw_error_save(); /* a failed request may be on its way out */
    if (map_window(trace) != SW_OK) {
        sw_engine_log("the trace in %s stops here: %s", sw_engine.settings.trace_directory,
                      sw_last_error());
        release(trace);
        sw_engine.settings.trace_directory[0] = 0;
    }
    sw_error_set("%s", error.chars);
}

void sw_trace_write(const sw_trace_record_t *record)
{
    trace_t *trace = sw_engine.trace;
    char *place = trace->window + trace->used;
    memcpy(place + 1, (const char *)record + 1, sizeof *record - 1);
    atomic_signal_fence(memory_order_release); /* a kill leaves the record whole, or absent */
    *place = (char)record->kind;
    if ((trace->used += sizeof *record) == trace->size)
        move_window(trace);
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
static sw_trace_note_t take_note(const sw_request_t *request)
{
    static const sw_trace_kind_t kinds[] = {[SW_SEND] = SW_TRACE_SEND,
                                            [SW_RECEIVE] = SW_TRACE_RECEIVE,
                                            [SW_BARRIER] = SW_TRACE_BARRIER,
                                            [SW_COLLECTIVE] = SW_TRACE_COLLECTIVE};
    const sw_group_t *group = request->group;
    int peer = request->rank == SW_ANY_SOURCE ? -1 : group->members[request->rank].job_rank;
    return (sw_trace_note_t){request->trace.posted_at, group->id, peer, kinds[request->kind]};
}

static sw_trace_record_t describe(const sw_request_t *request, const sw_trace_note_t *note)
{
    return (sw_trace_record_t){.kind = (uint8_t)note->kind,
                               .status = (uint8_t)request->failure,
                               .dtype = (uint8_t)request->layout.dtype,
                               .channel = (uint8_t)request->channel,
                               .memory = (uint8_t)request->memory,
                               .peer = note->peer,
                               .thread = thread_id(),
                               .group = note->group,
                               .number = request->number,
                               .tag = request->tag,
                               .bytes = request->layout.size,
                               .start = note->posted_at};
}

/* A wait on a compound is put down to the part that ends last. */
static void speak_for_whole(const sw_request_t *part)
{
    sw_request_t *whole = part->whole;
    whole->trace = part->trace;
    whole->number = part->number;
    whole->tag = part->tag;
    whole->channel = part->channel;
    whole->memory = part->memory;
    whole->layout = (sw_layout_t){.dtype = part->layout.dtype, .size = part->layout.size};
}

void sw_trace_request(sw_request_t *request)
{
    if (request->kind == SW_COMPOUND)
        return;
    request->trace = take_note(request);
    if (request->whole)
        speak_for_whole(request);
    sw_trace_record_t record = describe(request, &request->trace);
    record.end = sw_now();
    sw_trace_write(&record);
}

sw_trace_record_t sw_trace_describe_wait(const sw_request_t *request, sw_trace_kind_t kind)
{
    if (request->kind == SW_COMPOUND && !sw_list_empty(&request->compound.parts))
        request = SW_CONTAINER(request->compound.parts.prev, sw_request_t, in_whole);
    bool noted = !request->group || request->kind == SW_COMPOUND;
    sw_trace_note_t note = noted ? request->trace : take_note(request);
    sw_trace_record_t record = describe(request, &note);
    record.subject = record.kind;
    record.kind = (uint8_t)kind;
    return record;
}

void sw_trace_wait(const sw_request_t *request, int64_t began_at)
{
    sw_trace_record_t record = sw_trace_describe_wait(request, SW_TRACE_WAIT);
    record.start = began_at;
    record.end = sw_now();
    sw_trace_write(&record);
}
