// The devices, their settings, and what they report.
#include "device.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

Device cuda_devices[] = {{0, 1ull << 56, 32, 227 << 10}, {1, 1ull << 57, 32, 227 << 10}};
Device hip_devices[] = {{0, 1ull << 58, 64, 64 << 10}, {1, 1ull << 59, 64, 64 << 10}};
std::recursive_mutex turn;
long held;

const char *setting(const char *name, const char *otherwise) { return getenv(name) ?: otherwise; }

int visible_devices() { return std::min(DEVICES, atoi(setting("STAND_IN_DEVICES", "2"))); }

// Adds a line to the log that `counted` reads.
void record(const char *format, ...) {
    const char *path = getenv("STAND_IN_LOG");
    if (FILE *log = path ? fopen(path, "a") : nullptr) {
        va_list values;
        va_start(values, format);
        vfprintf(log, format, values);
        va_end(values);
        fputc('\n', log);
        fclose(log);
    }
}

void refuse(Error error, const char *format, ...) {
    char message[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    fprintf(stderr, "stand-in: %s\n", message);
    throw error;
}

Device &usable(Device &device) {
    if (device.fault) throw device.fault;
    return device;
}

// Runs all that is queued, and is not counted as a wait.
extern "C" void stand_in_finish() {
    guarded([] {
        for (int i = 0; i < DEVICES; i++) finish(cuda_devices[i]), finish(hip_devices[i]);
    });
}

extern "C" long stand_in_held() { return held; }
extern "C" size_t stand_in_used(int hip) { return (hip ? hip_devices : cuda_devices)->used; }

// Clears every fault, which on a GPU takes a new process.
extern "C" void stand_in_recover() {
    stand_in_finish();
    for (int i = 0; i < DEVICES; i++) cuda_devices[i].fault = hip_devices[i].fault = SUCCESS;
}
