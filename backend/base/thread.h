/* Threads that fork() never catches while they start or end.
 *
 * glibc's pthread_create() reuses the stack of an ended thread. It frees that thread's TLS blocks
 * first and clears the pointers to them afterwards, under no lock that fork() takes. A child forked
 * in between frees them again when it starts a thread. A thread's exit does the like with its
 * pthread_setspecific() tables, and runs destructors that may hold other libraries' locks. */
#pragma once

#include "stagewire.h"

#include <pthread.h>
#include <stdbool.h>

/* Starts a thread that takes no signals. `name` is static. Unless `thread_out` is NULL, release it
 * with pthread_join(), under a lock that keeps fork() out. */
sw_status_t sw_thread_start(const char *name, void *(*run)(void *), void *argument,
                            pthread_t *thread_out);

/* For the fork handlers. Take it after every lock under which threads are started.
 * Release with sw_thread_gate_open(), in parent and child. */
void sw_thread_gate_close(void);
void sw_thread_gate_open(void);
