/* What a translated kernel and the driver share. A kernel's library exports `signature` and `run`. */
#pragma once
#include <stdint.h>

typedef struct {
    uint32_t shared;       /* bytes of static shared memory, after which comes the dynamic */
    uint32_t most_threads; /* in a block */
    uint32_t cooperates;   /* whether it has a barrier or an exchange */
    uint32_t parameters;
    uint8_t sizes[512];
    char *own_shared; /* if its shared memory must be at a fixed address, with no guard pages */
} Signature;

typedef struct {
    uint64_t active; /* a bit for each lane that took part */
    uint64_t values[64];
} Exchange;

typedef struct {
    uint32_t tid[3], ntid[3], ctaid[3], nctaid[3], laneid;
    const uint64_t *parameters;
    char *shared;
    uint64_t untag; /* a mask that makes a host address of one on this device */
    uint64_t instructions, read, written;
    void (*barrier)(int site);
    const Exchange *(*exchange)(int site, uint64_t value); /* with the lanes of the warp that reach this site */
    void (*trap)(void);
} Thread;
