/* What a target gives to libFuzzer and to seeds.c, and how it reads its input. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
/* Calls add_seed() for each of the target's first inputs. */
void make_seeds(void);
void add_seed(const void *data, size_t size);

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition);              \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

/* For what should take no time at all, on a loaded machine. */
#define PATIENCE (20 * SW_SECOND)

typedef struct input {
    const uint8_t *data;
    size_t size;
} input_t;

/* Up to `size` bytes. */
static inline input_t take(input_t *input, size_t size)
{
    input_t taken = {input->data, SW_MIN(size, input->size)};
    input->data += taken.size;
    input->size -= taken.size;
    return taken;
}

/* What the input lacks reads as zeros. */
static inline void take_into(input_t *input, void *to, size_t size)
{
    input_t taken = take(input, size);
    memset(to, 0, size);
    if (taken.size)
        memcpy(to, taken.data, taken.size);
}
