/* The STAGEWIRE_* environment variables. docs/settings.md describes each. */
#pragma once

#include "stagewire.h"

typedef enum sw_choice { SW_CHOICE_OFF, SW_CHOICE_ON, SW_CHOICE_AUTO } sw_choice_t;

typedef struct sw_settings {
    sw_choice_t single_copy;
    sw_choice_t cuda_ipc;
    uint64_t send_budget;
    uint64_t cuda_staging;
    int64_t spin_time;     /* nanoseconds */
    int64_t flush_timeout; /* nanoseconds */
} sw_settings_t;

sw_status_t sw_settings_read(sw_settings_t *settings);
