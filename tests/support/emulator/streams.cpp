// Streams, events and graphs. Work runs only when something waits for it, so a missing wait gives a wrong answer or a
// stray access.
#include <pthread.h>

#include <deque>
#include <memory>

#include "driver.h"

struct CUgraph_st {
    std::vector<Work> nodes;  // in the order of capture, which respects their dependences
    CUstream origin;
    CUstreamCaptureMode mode;
    pthread_t thread;
    U64 id;
    bool is_invalid = false;
    int unfreed = 0;
};

struct CUgraphExec_st {
    CUgraph_st graph;
    bool frees_on_launch, has_run = false;
};

struct CUstream_st {
    bool is_blocking;
    std::deque<Work> queue;
    U64 given = 0, done = 0;
    CUgraph capture = nullptr;
    bool is_joined = true;  // whether the capture's origin has waited for all that it captured
};

struct CUevent_st {
    bool is_timed;
    CUstream stream = nullptr;
    U64 mark = 0, capture_id = 0;
    std::shared_ptr<U64> time;
};

namespace {

CUstream_st legacy{true};
std::vector<CUstream> streams{&legacy};
U64 captures_begun;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void run_until(CUstream stream, U64 mark) {
    while (stream->done < mark) {
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front(), stream->done++;
        work();
    }
}

[[noreturn]] void invalidate(CUgraph capture, CUresult error) {
    capture->is_invalid = true;
    throw error;
}

// The legacy stream and the blocking streams wait for each other.
void follow_implicitly(CUstream stream) {
    for (CUstream other : streams) {
        if (other == stream || !other->is_blocking || !stream->is_blocking || (stream != &legacy && other != &legacy))
            continue;
        if (other->capture) invalidate(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        if (other->done < other->given)
            stream->queue.push_back([other, mark = other->given] { run_until(other, mark); }), stream->given++;
    }
}

void prepare_to_wait(CUstream stream) {
    if (stream->capture) invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    follow_implicitly(stream);
    refuse_during_capture();
}

void synchronize(CUstream stream) {
    prepare_to_wait(stream);
    run_until(stream, stream->given);
}

CUgraph capture_of(CUevent event) {
    CUgraph capture = event->capture_id ? event->stream->capture : nullptr;
    return capture && capture->id == event->capture_id ? capture : nullptr;
}

void prepare_to_wait(CUevent event) {
    if (CUgraph capture = capture_of(event)) invalidate(capture, CUDA_ERROR_CAPTURED_EVENT);
    require(!event->capture_id);
    refuse_during_capture();
}

bool has_happened(CUevent event) { return !event->stream || event->stream->done >= event->mark; }

void wait_for(CUstream stream, CUevent event) {
    CUgraph capture = capture_of(event);
    if (!capture) {
        require(!event->capture_id);
        if (!event->stream) return;
        if (stream->capture) invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        return give(stream, [other = event->stream, mark = event->mark] { run_until(other, mark); });
    }
    if (stream == &legacy) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != capture) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    stream->capture = capture;
    if (stream == capture->origin) event->stream->is_joined = true;
}

void end_capture(CUstream origin, CUgraph *graph) {
    CUgraph capture = origin->capture;
    require(capture, CUDA_ERROR_ILLEGAL_STATE);
    require(capture->origin == origin, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    bool all_joined = true;
    for (CUstream stream : streams)
        if (stream->capture == capture)
            all_joined &= stream->is_joined, stream->capture = nullptr, stream->is_joined = true;
    open_captures--, *graph = nullptr;
    std::unique_ptr<CUgraph_st> owner(capture);
    require(!capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(all_joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    *graph = owner.release();
}

}  // namespace

CUstream stream_of(CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) return &legacy;
    for (CUstream stream : streams)
        if (stream == handle) return stream;
    throw CUDA_ERROR_INVALID_HANDLE;
}

void run_all() {
    for (U64 n = 0; n < streams.size(); n++) run_until(streams[n], streams[n]->given);
}

void give(CUstream stream, Work work) {
    if (CUgraph capture = stream->capture) {
        require(!capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        capture->nodes.push_back(std::move(work));
        stream->is_joined = stream == capture->origin;
        return;
    }
    follow_implicitly(stream);
    stream->queue.push_back(std::move(work)), stream->given++;
    if (settings.is_idle) run_until(stream, stream->given);
}

// For calls that wait, or that allocate outside any stream. A capture's mode says in which threads they are refused.
void refuse_during_capture() {
    for (CUstream stream : streams) {
        CUgraph capture = stream->capture;
        if (!capture || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
            capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED)
            continue;
        bool both_global = capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == capture_mode;
        if (both_global || pthread_equal(capture->thread, pthread_self()))
            invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
}

bool count_if_captured(CUstream stream, int allocations) {
    if (stream->capture) stream->capture->unfreed += allocations;
    return stream->capture;
}

CUresult cuCtxSynchronize() {
    return answer(__func__, CONTEXT, [&] {
        for (CUstream stream : streams)
            if (stream->capture) invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        run_all();
    });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *data) {
    return on_stream(__func__, handle, [&](CUstream stream) { give(stream, [=] { function(data); }); });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return answer(__func__, CONTEXT,
                  [&] { streams.push_back(*stream = new CUstream_st{!(flags & CU_STREAM_NON_BLOCKING)}); });
}

CUresult cuStreamSynchronize(CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) { synchronize(stream); });
}

CUresult cuStreamQuery(CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        prepare_to_wait(stream);
        require(stream->done == stream->given, CUDA_ERROR_NOT_READY);
    });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
    return on_stream(__func__, handle, [&](CUstream stream) { wait_for(stream, event); });
}

// The device's clock counts a millisecond for each launch.
CUresult cuEventCreate(CUevent *event, unsigned flags) {
    return answer(__func__, CONTEXT, [&] {
        *event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING)};
        open_events++;
    });
}

CUresult cuEventDestroy(CUevent event) {
    return answer(__func__, DEVICE, [&] {
        delete event;
        open_events--;
    });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        event->stream = stream, event->capture_id = stream->capture ? stream->capture->id : 0;
        if (!stream->capture) give(stream, [time = event->time = std::make_shared<U64>()] { *time = launches_run; });
        event->mark = stream->given;
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return answer(__func__, CONTEXT, [&] {
        prepare_to_wait(event);
        if (event->stream) run_until(event->stream, event->mark);
    });
}

CUresult cuEventQuery(CUevent event) {
    return answer(__func__, CONTEXT, [&] {
        prepare_to_wait(event);
        require(has_happened(event), CUDA_ERROR_NOT_READY);
    });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent stop) {
    return answer(__func__, CONTEXT, [&] {
        for (CUevent event : {start, stop})
            require(event->is_timed && event->time, CUDA_ERROR_INVALID_HANDLE),
                require(has_happened(event), CUDA_ERROR_NOT_READY);
        *milliseconds = *stop->time - *start->time;
    });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        require(stream != &legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
        stream->capture = new CUgraph_st{{}, stream, mode, pthread_self(), ++captures_begun};
        open_captures++;
    });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    return on_stream(__func__, handle, [&](CUstream stream) { end_capture(stream, graph); });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        for (CUstream other : streams)
            require(stream != &legacy || !other->capture || !other->is_blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        *status = !stream->capture              ? CU_STREAM_CAPTURE_STATUS_NONE
                  : stream->capture->is_invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return answer(__func__, DEVICE, [&] { std::swap(*mode, capture_mode); });
}

CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    return answer(__func__, CONTEXT, [&] {
        require(graph);
        *made = new CUgraphExec_st{*graph, bool(flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)};
    });
}

CUresult cuGraphLaunch(CUgraphExec made, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        require(!made->has_run || made->graph.unfreed <= 0 || made->frees_on_launch);
        made->has_run = true;
        for (const Work &node : made->graph.nodes) give(stream, node);
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return answer(__func__, DEVICE, [&] { delete graph; });
}

CUresult cuGraphExecDestroy(CUgraphExec made) {
    return answer(__func__, DEVICE, [&] { delete made; });
}
