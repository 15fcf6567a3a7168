#include "device/driver.h"

#include "base/system.h"

#include <dlfcn.h>
#include <stdbool.h>

sw_driver_t sw_driver;

#define SYMBOL_ROW(symbol, parameters) {#symbol, &sw_driver.symbol},
static const sw_symbol_t symbols[] = {SW_DRIVER_FUNCTIONS(SYMBOL_ROW){NULL, NULL}};

bool sw_driver_exists(void)
{
    return dlopen("libcuda.so.1", RTLD_LAZY);
}

sw_status_t sw_driver_load(void)
{
    static _Atomic bool loaded;
    if (loaded)
        return SW_OK;
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return SW_FAIL(SW_ERR_CUDA, "cannot load the CUDA driver: %s", dlerror());
    const char *missing = sw_symbols_find(library, symbols);
    if (missing)
        return SW_FAIL(SW_ERR_CUDA, "the CUDA driver lacks %s; it must support CUDA 12 or later",
                       missing);
    SW_TRY(SW_CU(cuInit, 0));
    loaded = true;
    return SW_OK;
}

sw_status_t sw_driver_check(int result, const char *function)
{
    if (result == SW_CU_SUCCESS)
        return SW_OK;
    const char *text = NULL;
    sw_driver.cuGetErrorString(result, &text);
    return SW_FAIL(SW_ERR_CUDA, "%s: %s (CUDA error %d)", function, text ? text : "failed", result);
}
