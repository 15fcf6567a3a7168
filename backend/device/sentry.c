#include "device/sentry.h"

#include "base/error.h"
#include "base/system.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

static _Atomic uint64_t forced_count;

uint64_t sw_sentry_forced_count(void)
{
    return atomic_load(&forced_count);
}

static void force(sw_watch_t *watch)
{
    /* A slot that was drained may be in use again, with a later sequence in both words. */
    uint32_t filled = atomic_load(&watch->arena->words->filled[watch->slot.cell]);
    if (filled != watch->slot.sequence - 2)
        return;
    atomic_store(&watch->forced, true);
    atomic_fetch_add(&forced_count, 1);
    sw_arena_force(watch->arena, &watch->slot);
}

static void *stand_guard(void *argument)
{
    sw_sentry_t *sentry = argument;
    struct pollfd signs[] = {{.fd = sentry->stop_fd, .events = POLLIN},
                             {.fd = sentry->socket, .events = POLLRDHUP},
                             {.fd = sentry->pidfd, .events = POLLIN}};
    while (poll(signs, 3, -1) <= 0)
        continue;
    pthread_mutex_lock(&sentry->lock);
    sentry->sender_gone = true;
    SW_LIST_EACH (node, &sentry->watches)
        force(SW_CONTAINER(node, sw_watch_t, node));
    pthread_mutex_unlock(&sentry->lock);
    return NULL;
}

static sw_status_t copy_fd(int fd, int *copy_out)
{
    if (fd >= 0 && (*copy_out = sw_fd_own(fcntl(fd, F_DUPFD_CLOEXEC, 0))) < 0)
        return SW_FAIL_ERRNO("cannot copy a descriptor");
    return SW_OK;
}

static sw_status_t open_parts(sw_sentry_t *sentry, int socket, int pidfd)
{
    SW_TRY(copy_fd(socket, &sentry->socket));
    SW_TRY(copy_fd(pidfd, &sentry->pidfd));
    if ((sentry->stop_fd = sw_fd_own(eventfd(0, EFD_CLOEXEC))) < 0)
        return SW_FAIL_ERRNO("cannot create an eventfd");
    return sw_thread_start("sw-sentry", stand_guard, sentry, &sentry->thread);
}

static void close_parts(sw_sentry_t *sentry)
{
    sw_fd_close(&sentry->stop_fd);
    sw_fd_close(&sentry->socket);
    sw_fd_close(&sentry->pidfd);
    pthread_mutex_destroy(&sentry->lock);
}

sw_status_t sw_sentry_start(sw_sentry_t *sentry, int socket, int pidfd)
{
    *sentry = (sw_sentry_t){.stop_fd = -1, .socket = -1, .pidfd = -1};
    pthread_mutex_init(&sentry->lock, NULL);
    sw_list_init(&sentry->watches);
    sw_status_t status = open_parts(sentry, socket, pidfd);
    if (status != SW_OK)
        close_parts(sentry);
    return status;
}

void sw_sentry_stop(sw_sentry_t *sentry)
{
    eventfd_write(sentry->stop_fd, 1);
    pthread_join(sentry->thread, NULL);
    close_parts(sentry);
}

void sw_sentry_watch(sw_sentry_t *sentry, sw_watch_t *watch)
{
    pthread_mutex_lock(&sentry->lock);
    sw_list_append(&sentry->watches, &watch->node);
    if (sentry->sender_gone)
        force(watch);
    pthread_mutex_unlock(&sentry->lock);
}

void sw_sentry_unwatch(sw_sentry_t *sentry, sw_watch_t *watch)
{
    pthread_mutex_lock(&sentry->lock);
    sw_list_remove(&watch->node);
    pthread_mutex_unlock(&sentry->lock);
}
