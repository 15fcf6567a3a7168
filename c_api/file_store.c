/* A store with one file a key, for programs that have no other. */
#include "stagewire.h"

#include "base/error.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PREFIX ".stagewire-store-"

typedef struct file_store {
    sw_store_t store; /* first, so that the caller's pointer is ours */
    int directory;    /* under a shared lock, which tells the last user that it is the last */
    pid_t opener;
} file_store_t;

static sw_text_t file_name(const char *key)
{
    sw_text_t name = {PREFIX};
    for (const unsigned char *c = (const unsigned char *)key; *c; c++)
        sw_text_append(&name, *c < 128 && isalnum(*c) ? "%c" : "%%%02x", *c);
    return name;
}

static const char *failure(const char *what, int fd)
{
    sw_error_set_errno(what);
    if (fd >= 0)
        close(fd);
    return sw_last_error();
}

static const char *set_file(void *context, const char *key, const void *value, size_t size)
{
    const file_store_t *store = context;
    sw_text_t name = file_name(key), draft = name;
    sw_text_append(&draft, ".%ld", syscall(SYS_gettid));
    int fd = openat(store->directory, draft.chars,
                    O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    errno = fd < 0 ? errno : ENOSPC; /* a short write sets none */
    if (fd < 0 || write(fd, value, size) != (ssize_t)size ||
        renameat(store->directory, draft.chars, store->directory, name.chars) != 0)
        return failure("cannot write in the store's directory", fd);
    close(fd);
    return NULL;
}

static const char *get_file(void *context, const char *key, void *value, size_t capacity,
                            size_t *size_out)
{
    const file_store_t *store = context;
    int fd = openat(store->directory, file_name(key).chars, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    *size_out = 0;
    if (fd < 0 && errno == ENOENT)
        return NULL;
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0 || read(fd, value, capacity) < 0)
        return failure("cannot read from the store's directory", fd);
    *size_out = (size_t)file.st_size;
    close(fd);
    return NULL;
}

sw_status_t sw_file_store_open(const char *directory, sw_store_t **store_out)
{
    SW_REQUIRE(directory);
    SW_REQUIRE(store_out);
    file_store_t *store = malloc(sizeof *store);
    if (!store)
        return SW_FAIL_MEMORY();
    *store = (file_store_t){
        {store, set_file, get_file}, open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC), getpid()};
    if (store->directory < 0 || flock(store->directory, LOCK_SH) != 0) {
        failure(directory, store->directory);
        free(store);
        return SW_FAIL(SW_ERR_STORE, "cannot open the store's directory %s", sw_last_error());
    }
    *store_out = &store->store;
    return SW_OK;
}

static void remove_files(int directory)
{
    DIR *listing = fdopendir(fcntl(directory, F_DUPFD_CLOEXEC, 0));
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) == 0)
            unlinkat(directory, entry->d_name, 0);
    }
    closedir(listing);
}

void sw_file_store_close(sw_store_t *store)
{
    file_store_t *files = (file_store_t *)store;
    if (!files || files->opener != getpid())
        return;
    /* Unlocking first means that of several closing at once, one finds the directory free. */
    flock(files->directory, LOCK_UN);
    if (flock(files->directory, LOCK_EX | LOCK_NB) == 0) {
        remove_files(files->directory);
        flock(files->directory, LOCK_UN); /* a forked child may share the descriptor */
    }
    close(files->directory);
    free(files);
}
