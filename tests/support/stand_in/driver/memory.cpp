// Allocations, copies and fills. Each allocation ends at pages that fault, and starts out as NaN.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "device.h"

constexpr size_t PAGE = 4096, GUARD = 1 << 20;
constexpr char POISON = -1;
static auto &allocations = *new std::map<Address, Allocation>;  // never destroyed: hosts free memory as they exit

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
static char *host(Address address) { return (char *)(address & ~TAGS); }
static bool on_device(Memory kind) { return kind == Memory::device || kind == Memory::managed; }

// Device memory is aligned only as much as IREE assumes, so that less fits between its end and the guard.
static size_t padded(size_t size, Memory kind) { return round_up(size, kind == Memory::device ? 64 : 256); }

size_t capacity() { return strtoull(setting("STAND_IN_MEMORY", "17179869184"), nullptr, 10); }

Address allocate(Device &device, size_t size, Memory kind) {
    if (!size) throw INVALID_VALUE;
    require_no_capture(device);
    if (on_device(kind) && (size > capacity() || device.used > capacity() - size)) throw OUT_OF_MEMORY;
    size_t pages = round_up(size, PAGE);
    char *mapping = (char *)mmap(nullptr, pages + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + GUARD, pages, PROT_READ | PROT_WRITE)) throw OUT_OF_MEMORY;
    memset(mapping + GUARD, POISON, pages);
    Address start = Address(mapping + GUARD + pages - padded(size, kind)) | (kind == Memory::device ? device.tag : 0);
    allocations[start] = {start, size, kind, &device};
    if (on_device(kind)) device.used += size;
    record("allocation %zu", size);
    held++;
    return start;
}

void pin(Device &device, Address start, size_t size) {
    if (allocation_at(start)) throw HOST_MEMORY_ALREADY_REGISTERED;
    allocations[start] = {start, size, Memory::registered, &device};
}

const Allocation *allocation_at(Address address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation &found = std::prev(after)->second;
    return address < found.start + found.size ? &found : nullptr;
}

static Allocation starting_at(Address start) {
    if (!allocations.count(start)) refuse(INVALID_VALUE, "%#lx is freed, but no allocation starts there", start);
    return allocations[start];
}

void release(Address start) {
    Allocation gone = starting_at(start);
    allocations.erase(start);
    held -= gone.kind != Memory::registered;
    if (on_device(gone.kind)) gone.device->used -= gone.size;
    if (gone.kind != Memory::registered)
        munmap(host(start / PAGE * PAGE) - GUARD, round_up(gone.size, PAGE) + 2 * GUARD);
}

void release_after_wait(Address start) {
    if (!start) return;
    wait(*starting_at(start).device);
    release(start);
}

void release_in_turn(Stream &stream, Address start) {
    starting_at(start);
    queue(stream, [=] { release(start); });
}

// The allocation that holds all of a range, or null for pageable memory.
static const Allocation *holding(Device &device, Address start, size_t size) {
    const Allocation *found = allocation_at(start);
    if (!(start & TAGS)) return found;
    if (!found || size > found->start + found->size - start)
        refuse(INVALID_VALUE, "the %zu bytes at %#lx are not within an allocation", size, start);
    if (found->device != &device)
        refuse(INVALID_VALUE, "memory of device %d is used on device %d", found->device->ordinal, device.ordinal);
    return found;
}

// As in "API synchronization behavior" of CUDA's manual: a pageable source is read at once, though its bytes arrive
// later; a pageable destination is waited for; and a copy within the device never is.
void copy(Stream &stream, Address to, Address from, size_t size, bool blocking) {
    if (!size) return;
    if (!to || !from) throw INVALID_VALUE;
    Device &device = stream.device;
    bool pageable_to = !holding(device, to, size), pageable_from = !holding(device, from, size);
    record("copy %zu", size);
    if (pageable_from && !pageable_to) {
        if (blocking) wait(end_of(stream));
        return queue(stream, [=, &device, staged = std::string(host(from), size)] {
            holding(device, to, size);
            memcpy(host(to), staged.data(), size);
        });
    }
    queue(stream, [=, &device] {
        holding(device, to, size), holding(device, from, size);
        memmove(host(to), host(from), size);
    });
    if (pageable_to || (blocking && !(to & from & TAGS))) wait(end_of(stream));
}

void fill(Stream &stream, Address to, uint32_t value, size_t width, size_t count) {
    if (!count) return;
    if (!holding(stream.device, to, width * count) || to % width) throw INVALID_VALUE;
    record("fill %zu", width * count);
    queue(stream, [=, &device = stream.device] {
        holding(device, to, width * count);
        for (size_t i = 0; i < width * count; i++) host(to)[i] = value >> 8 * (i % width);
    });
}

// A parameter that is an address must be this device's, or of host memory that is pinned.
void require_reachable(Device &device, const Launch &launch) {
    for (Address address : launch.parameters) {
        const Allocation *found = allocation_at(address);
        unsigned char resident;
        const char *name = launch.function->name.c_str();
        if (found && found->kind == Memory::device && found->device != &device)
            refuse(ILLEGAL_ADDRESS, "%s runs on device %d with memory of device %d", name, device.ordinal,
                   found->device->ordinal);
        if (!found && address >> 32 && !mincore((void *)(address / PAGE * PAGE), 1, &resident))
            refuse(ILLEGAL_ADDRESS, "%s is given pageable memory of the host", name);
    }
}

// Finds writes just outside an allocation, where no page could fault.
void require_intact_margins(const Launch &launch) {
    for (Address address : launch.parameters) {
        const Allocation *found = allocation_at(address);
        if (!found || found->kind == Memory::registered) continue;
        char *start = host(found->start), *before = start - std::min<size_t>(found->start % PAGE, 64);
        auto intact = [](char *from, char *to) { return std::count(from, to, POISON) == to - from; };
        if (!intact(before, start) || !intact(start + found->size, start + padded(found->size, found->kind)))
            refuse(ILLEGAL_ADDRESS, "%s wrote out of bounds in global memory", launch.function->name.c_str());
    }
}
