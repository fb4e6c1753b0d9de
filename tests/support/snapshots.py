"""Small snapshots, written out by hand."""

MiB = 1 << 20
BASE = 0x7F00_0000_0000
DEFAULT_SETTINGS = {
    "PYTORCH_CUDA_ALLOC_CONF": "",
    "max_split_size": -1,
    "expandable_segments": False,
}


def frames(*names):
    return [{"filename": "train.py", "line": 7, "name": name} for name in names]


def event(action, offset, size, **more):
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0, **more}


def free(offset, size, **more):
    return [event(action, offset, size, **more) for action in ("free_requested", "free_completed")]


def oom(size, device_free):
    return {"action": "oom", "size": size, "stream": 0, "device_free": device_free}


def used(size, requested=None):
    return {"size": size, "requested_size": requested or size, "state": "active_allocated"}


def idle(size):
    return {"size": size, "requested_size": 123, "state": "inactive"}


def segment(offset, *blocks, **more):
    size = sum(block["size"] for block in blocks)
    return {
        "device": 0,
        "address": BASE + offset,
        "total_size": size,
        "stream": 0,
        "segment_type": "small" if size == 2 * MiB else "large",
        "is_expandable": False,
        "blocks": list(blocks),
        **more,
    }


def snapshot(segments, *traces, **settings):
    """As 2.14 writes one."""
    return {
        "segments": segments,
        "device_traces": list(traces),
        "allocator_settings": DEFAULT_SETTINGS | settings,
        "external_annotations": [],
        "host_segments": [],
    }


def one_tensor():
    """600 bytes, in a new small segment."""
    events = [event("segment_alloc", 0, 2 * MiB), event("alloc", 0, 600, frames=frames("step"))]
    return snapshot([segment(0, used(1024, 600), idle(2 * MiB - 1024))], events)


def without_frames(value):
    if isinstance(value, dict):
        return {key: without_frames(item) for key, item in value.items() if key != "frames"}
    return [without_frames(item) for item in value] if isinstance(value, list) else value
