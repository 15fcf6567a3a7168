/* Writes a target's seeds into the directory that SEED_DIRECTORY names, before libFuzzer reads it.
 */
#include "fuzz.h"

void add_seed(const void *data, size_t size)
{
    static int count;
    char path[4096];
    snprintf(path, sizeof path, "%s/seed-%d", getenv("SEED_DIRECTORY"), count++);
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    (void)count;
    (void)arguments;
    if (getenv("SEED_DIRECTORY"))
        make_seeds();
    return 0;
}

/* An input may announce a huge message. It then tests the library's answer to a lack of memory. */
const char *__asan_default_options(void) // NOLINT(bugprone-reserved-identifier,cert-dcl*)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=128:quarantine_size_mb=64";
}
