/* The arithmetic of reductions. Nothing here needs the lock. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

enum { SW_MAX_OPERANDS = 8 };

/* output[i] = (operands[0][i] op operands[1][i] op ...) * factor, from left to right.
 * Half-precision numbers are worked on as float32, and rounded once.
 *
 * An operand is a member's input, or a partial result: the output of a fold that is not final. An
 * average is summed so that it cannot overflow, and divided by `members` in the final fold.
 * Integers are summed in a wider type, and floats are first scaled by a power of two, which is
 * exact. */
typedef struct sw_fold {
    sw_reduction_t reduction;
    sw_dtype_t dtype; /* not a complex one */
    const void *operands[SW_MAX_OPERANDS];
    int operand_count;
    unsigned partials; /* a bit for each operand that is a partial result */
    bool is_final;
    bool is_wide; /* partial results are sw_fold_widening() times the dtype's size */
    void *output; /* may be an operand of the same size, but must not overlap one in part */
    size_t count;
    double factor;
    int members;
} sw_fold_t;

/* How many times larger than the dtype the type is in which this reduction is worked out. */
size_t sw_fold_widening(sw_reduction_t reduction, sw_dtype_t dtype);

static inline int sw_log2_up(int count)
{
    return count > 1 ? 32 - __builtin_clz((unsigned)count - 1) : 0;
}

/* The result depends on nothing but the arguments. */
void sw_fold(const sw_fold_t *fold);

/* An error unless the reduction is defined for the dtype. Otherwise gives the dtype to fold, which
 * for a complex number is that of its parts. */
sw_status_t sw_reduction_check(sw_reduction_t reduction, sw_dtype_t dtype, sw_dtype_t *real_out);
/* NULL if it is none. */
const char *sw_reduction_name(sw_reduction_t reduction);
