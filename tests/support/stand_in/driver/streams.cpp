// Work runs as late as the rules allow: only when the host waits for it, or for something that depends on it.
#include "device.h"

Stream *new_stream(Device &device, unsigned flags) {
    device.streams.push_back({device, !(flags & 1)});
    return &device.streams.back();
}

// The handles 0, 1 and 2 are the default streams.
Stream &stream_of(Device &device, Stream *handle) {
    if (Address(handle) <= 2) return device.streams[0];
    if (handle->destroyed) refuse(INVALID_HANDLE, "a stream is used after it was destroyed");
    return *handle;
}

// The null stream cannot be used while one that it would wait for is captured.
bool is_capturing(Stream &stream) {
    for (Stream &other : stream.device.streams)
        if (&stream == &stream.device.streams[0] && other.blocking && other.capture) throw STREAM_CAPTURE_IMPLICIT;
    return stream.capture;
}

void require_no_capture(Device &device) {
    for (Stream &stream : device.streams)
        if (stream.capture) refuse(STREAM_CAPTURE_UNSUPPORTED, "a wait or an allocation while a graph is captured");
}

void replay(const Graph &graph, Stream &stream) {
    for (const auto &work : graph) queue(stream, work);
}

static Mark last(Stream &stream) { return {&stream, stream.done + stream.work.size()}; }

// The place after all that new work on this stream must follow.
Mark end_of(Stream &stream) {
    auto follow = [&](Stream &other) {
        if (!other.work.empty()) stream.work.push_back([mark = last(other)] { reach(mark); });
    };
    Stream &null = stream.device.streams[0];
    if (stream.blocking) follow(null);
    if (&stream == &null)
        for (Stream &other : stream.device.streams)
            if (other.blocking) follow(other);
    return last(stream);
}

void queue(Stream &stream, std::function<void()> work) {
    if (stream.capture) return stream.capture->push_back(std::move(work));
    end_of(stream);
    stream.work.push_back(std::move(work));
}

void reach(Mark mark) {
    for (Stream *stream = mark.stream; stream && stream->done < mark.position;) {
        auto work = std::move(stream->work.front());
        stream->work.pop_front();
        stream->done++;
        if (Error error = guarded(work)) stream->device.fault = error;
    }
}

// The newest stream goes first, since a consumer that forgot to wait is usually newer than its producer.
void finish(Device &device) {
    for (size_t i = device.streams.size(); i--;) reach(last(device.streams[i]));
}

void wait(Mark mark) {
    if (mark.stream) require_no_capture(mark.stream->device);
    record("wait");
    reach(mark);
    if (mark.stream) usable(mark.stream->device);
}

void wait(Device &device) {
    require_no_capture(device);
    record("wait");
    finish(device);
    usable(device);
}

// Unfinished work is not ready when first asked about, and is the next time, so that a loop that polls ends.
void poll(Mark &mark) {
    if (!mark.stream || mark.stream->done >= mark.position) return;
    mark.polled = !mark.polled;
    if (mark.polled) throw NOT_READY;
    wait(mark);
}
