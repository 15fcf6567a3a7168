#include "engine/trace_file.h"

#include "base/clock.h"
#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { GROWTH = 256 << 10 };

static void make_directories(char *path)
{
    /* Whatever fails here shows when the file is opened. */
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, ACCESSPERMS);
        *slash = '/';
    }
}

sw_status_t sw_trace_file_create(sw_trace_file_t *file, char *path)
{
    make_directories(path);
    *file = (sw_trace_file_t){
        .fd = sw_fd_own(open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE))};
    return file->fd < 0 ? SW_FAIL_ERRNO("cannot create a file there") : SW_OK;
}

static sw_status_t grow(sw_trace_file_t *file)
{
    /* Going past this limit would raise SIGXFSZ. */
    struct rlimit limit;
    bool allowed =
        getrlimit(RLIMIT_FSIZE, &limit) != 0 || (rlim_t)file->size + GROWTH <= limit.rlim_cur;
    int error = allowed ? EINTR : EFBIG;
    while (error == EINTR)
        error = posix_fallocate(file->fd, file->size, GROWTH);
    if ((errno = error) != 0)
        return SW_FAIL_ERRNO("cannot extend the file");
    file->size += GROWTH;
    return SW_OK;
}

sw_status_t sw_trace_file_append(sw_trace_file_t *file, const void *bytes, size_t size)
{
    if (lseek(file->fd, 0, SEEK_END) != file->size)
        return SW_FAIL(SW_ERR_SYSTEM, "its file has been cut short or changed by someone else");
    for (const char *next = bytes, *end = next + size; next < end;) {
        if (file->used == file->size)
            SW_TRY(grow(file));
        ssize_t written =
            pwrite(file->fd, next, (size_t)SW_MIN(end - next, file->size - file->used), file->used);
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0)
            return SW_FAIL_ERRNO("cannot write to the file");
        next += written;
        file->used += written;
    }
    return SW_OK;
}

bool sw_trace_file_close(sw_trace_file_t *file)
{
    /* A file that has been cut must not grow again. */
    bool trimmed = file->fd < 0 || lseek(file->fd, 0, SEEK_END) <= file->used ||
                   ftruncate(file->fd, file->used) == 0;
    int error = errno;
    sw_fd_close(&file->fd);
    errno = error;
    return trimmed;
}
