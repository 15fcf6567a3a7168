/* What engines say to each other. docs/architecture.md shows the exchanges. */
#pragma once

#include "device/arena.h"
#include "link/link.h"

/* Rises with any change to frames, rings, arenas or the hello. Members must agree on it. */
#define SW_PROTOCOL 1

enum {
    SW_INLINE_MAX = 128 << 10, /* larger payloads are announced */
    SW_DATA_MAX = 64 << 10,    /* payload bytes in one DATA frame */
};

typedef enum sw_frame_type {
    /* These two start with sw_envelope_t and the shape. */
    SW_FRAME_INLINE,   /* then the payload */
    SW_FRAME_ANNOUNCE, /* then sw_offer_t */

    /* The rest are sw_control_t. From a sender, about the message `subject`: */
    SW_FRAME_URGE,  /* buffer it if the budget allows */
    SW_FRAME_DATA,  /* its next bytes follow */
    SW_FRAME_PIECE, /* its next bytes are in `slot` of arena `index`, or queued to be */
    /* From a receiver, about the message `subject`: */
    SW_FRAME_CLEAR,   /* send its bytes from offset `count` on */
    SW_FRAME_TAKEN,   /* nothing more is needed */
    SW_FRAME_REFUSED, /* it will never be received */
    /* About the link: */
    SW_FRAME_CREDIT, /* `count` bytes of the budget are free again */
    SW_FRAME_ARENA,  /* the descriptors just sent are arena `index`, of `count` bytes */
    /* From member `index` of the group `subject`: */
    SW_FRAME_LEAVE,     /* after `count` barriers, abandoning `unsent` messages to you */
    SW_FRAME_ARRIVE,    /* my subtree has entered `count` barriers */
    SW_FRAME_RELEASE,   /* everyone has entered `count` barriers */
    SW_FRAME_ROLL_CALL, /* how many have you entered? */
    SW_FRAME_PRESENT,   /* `count` */
} sw_frame_type_t;

enum {
    SW_FLAG_CUDA = 1,        /* envelope */
    SW_FLAG_URGED = 2,       /* envelope: as if URGE followed */
    SW_FLAG_HOST_MEMORY = 4, /* ARENA */
    SW_FLAG_ABORTED = 8,     /* LEAVE */
};

/* Messages match only within a channel. */
typedef enum sw_channel {
    SW_CHANNEL_TAGGED = 0,
    SW_CHANNEL_FORWARD = 1, /* the tag is the stage that owns the link */
    SW_CHANNEL_BACKWARD = 2,
    SW_CHANNEL_PART = 3, /* a tensor of a value; the tag is a number that the sender never reuses */
    /* Added to one of the first three, for the message that holds a value's structure. */
    SW_CHANNEL_VALUE = 4,
    SW_CHANNEL_COUNT = 7,
} sw_channel_t;

/* With one dimension and up to 24 bytes of payload, a frame fills one cache line. */
typedef struct sw_envelope {
    uint8_t type, flags, dtype, ndim;
    uint16_t source, channel;
    uint64_t group; /* the id that the receiver gave it */
    int64_t tag;
} sw_envelope_t;

_Static_assert(SW_MAX_RANKS - 1 <= UINT16_MAX, "a rank fits in an envelope");

typedef struct sw_offer {
    uint64_t id;    /* never 0; also the value of the loan's guard */
    sw_loan_t loan; /* zero if the receiver may not read the sender's memory */
} sw_offer_t;

/* Padded so that the payload of a DATA frame starts on a cache line. */
typedef struct sw_control {
    uint8_t type, flags;
    int32_t index;
    uint64_t subject, count, unsent;
    sw_slot_t slot;
    uint64_t padding;
} sw_control_t;
