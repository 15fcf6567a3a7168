/* Checks each frame that arrives and passes it to the code that acts on it. */
#pragma once

#include "engine/engine.h"

/* False if the frame is malformed. It is borrowed only for the call. */
bool sw_dispatch(sw_peer_t *peer, const void *frame, size_t size);
