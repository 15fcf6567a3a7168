/* Preloaded, it makes pthread_create() slow, and counts the calls that are under way. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#endif
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

_Atomic int threads_starting;
int slow_thread_start;

int pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*routine)(void *),
                   void *arg)
{
    int (*create)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
    memcpy(&create, &(void *){dlsym(RTLD_NEXT, "pthread_create")}, sizeof create);
    threads_starting++;
    if (slow_thread_start)
        usleep(30000);
    int error = create(thread, attr, routine, arg);
    threads_starting--;
    return error;
}
