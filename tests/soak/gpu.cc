#include "gpu.h"

#include "sim/sim.h"

void *gpu_create_stream(void)
{
    return sim::createStream();
}

void gpu_synchronize(void *stream)
{
    sim::synchronize(stream);
}

void *gpu_allocate(size_t size)
{
    return sim::allocate(size);
}

void gpu_copy(void *stream, void *to, const void *from, size_t size)
{
    sim::launch(stream, [=] { sim::copy(to, from, size); });
    sim::synchronize(stream);
}
