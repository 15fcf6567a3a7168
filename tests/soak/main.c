/* Kills, stops and resumes ranks at random moments under checked traffic. */
#include "soak.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#define USAGE                                                                                      \
    "usage: soak [--faults N] [--seed N] [--job N]\n"                                              \
    "  --faults N  run jobs until there have been N kills and stops (1000)\n"                      \
    "  --seed N    decides the jobs, their traffic and their faults (from the clock)\n"            \
    "  --job N     repeat one job, as a failure names it\n"

typedef struct options {
    uint64_t faults, seed, job;
} options_t;

static bool parse(char **arguments, options_t *options)
{
    for (; *arguments; arguments += 2) {
        uint64_t *field = strcmp(*arguments, "--faults") == 0 ? &options->faults
                          : strcmp(*arguments, "--seed") == 0 ? &options->seed
                          : strcmp(*arguments, "--job") == 0  ? &options->job
                                                              : NULL;
        if (!field || !arguments[1] || arguments[1][0] < '0' || arguments[1][0] > '9')
            return false;
        char *end;
        *field = strtoull(arguments[1], &end, 10);
        if (*end)
            return false;
    }
    return true;
}

static void print_tally(const tally_t *tally, int broken, int64_t milliseconds)
{
    printf("%d faults in %d jobs and %.0f s: %d kills, %d stops\n", tally->kills + tally->stops,
           tally->jobs, (double)milliseconds / 1000, tally->kills, tally->stops);
    printf("%" PRIu64 " messages and %" PRIu64 " MiB checked, by these paths:", tally->messages,
           tally->bytes >> 20);
    for (sw_path_t path = 0; sw_path_name(path); path++) {
        if (tally->paths >> path & 1)
            printf(" [%s]", sw_path_name(path));
    }
    printf("\n%d failures and %d timeouts judged; the last survivor of a kill failed within "
           "%" PRId64 " ms\n%d jobs broke a promise\n",
           tally->failures, tally->timeouts, tally->slowest_failure_ms, broken);
}

int main(int count, char **arguments)
{
    enum { MOST_BROKEN = 10 };
    options_t options = {.faults = 1000, .seed = (uint64_t)time(NULL)};
    if (count < 1 || !parse(arguments + 1, &options)) {
        fputs(USAGE, stderr);
        return 2;
    }
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    printf("seed %" PRIu64 "\n", options.seed);
    fflush(stdout);
    tally_t tally = {0};
    int broken = 0;
    int64_t started_at = now_ms();
    while ((uint64_t)tally.kills + (uint64_t)tally.stops < options.faults && broken < MOST_BROKEN) {
        uint64_t job = options.job ? options.job : mix(mix(options.seed) + (uint64_t)tally.jobs);
        if (run_job(job, &tally))
            continue;
        broken++;
        fprintf(stderr, "Its timing will vary, but to repeat it: ./dev soak --job %" PRIu64 "\n\n",
                job);
    }
    print_tally(&tally, broken, now_ms() - started_at);
    return broken > 0;
}
