#include "base/clock.h"

#include <stdlib.h>

int64_t sw_time_percent = 100;

void sw_time_percent_read(void)
{
    const char *text = getenv("STAGEWIRE_TEST_TIME_PERCENT");
    long percent = text ? strtol(text, NULL, 10) : 0;
    sw_time_percent = percent >= 1 && percent <= 10000 ? percent : 100;
}
