"""Coverage-guided fuzzing of the parsers that are written in Python. It needs atheris.

Usage, from the repository's root: python -m tests.fuzz TARGET FOLDER -max_total_time=SECONDS
Any input must give an answer or an InputError. The folder keeps the inputs that reached new code.
"""

import gc
import inspect
import json
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import atheris

import allocsim
from allocsim._util.sizes import parse_size
from allocsim.analysis.explain import explain
from allocsim.models.allocators.torch.conf import parse_conf
from allocsim.models.allocators.torch.release import parse_release
from allocsim.models.gpus.profile import format_profile, parse_profile
from allocsim.reports import explain as explain_report
from allocsim.reports import replay as replay_report
from allocsim.trace.readers import read_trace
from allocsim.trace.readers.source import open_source
from tests.analysis.explain import test_cards, test_messages
from tests.support.snapshots import one_tensor
from tests.trace.readers import test_metadata, test_profiler


def traces(data):
    with open_source(data, None) as source:
        trace = read_trace(source)
    for options in ({}, {"allocator": "torch", "conf": "", "gpu": "t4"}):
        result = allocsim.replay(trace, **options)
        json.dumps(result.to_dict(events=True))
        list(replay_report.report(result))


def pastes(data):
    explanation = explain(data, reserved="8GiB" if len(data) % 4 == 0 else None)
    json.dumps(explanation.to_dict())
    list(explain_report.report(explanation, True))


def settings(data):
    text = data.decode(errors="replace")
    for parse in (parse_size, allocsim.rough_estimate, parse_release, parse_profile):
        with suppress(allocsim.InputError):
            if isinstance(parsed := parse(text), allocsim.Gpu):
                parse_profile(format_profile(parsed))
                allocsim.Simulator(parsed, "none")
    parse_conf(text, parse_release(("2.6", "2.11", "2.14")[len(data) % 3]))


def seeds(target):
    if target is pastes:
        yield from (test_cards.TABLE, test_cards.QUERY, test_cards.XML, test_cards.CSV)
        yield from (test_cards.SUMMARY, test_messages.modern(), test_messages.OLD)
        yield test_messages.BFC.format("GPU_0_bfc", 1, 2**30, 2**29)
        yield "gpu_uuid, pid, used_memory\nGPU-a, 7, 9 MiB\n" + test_messages.modern()
    elif target is settings:
        yield from ("1,024.5 MiB", "384M", "2.14", format_profile(allocsim.find_gpu("t4")))
        yield "max_split_size_mb:64,roundup_power2_divisions:[32:8,>:1],backend:native"
    else:
        yield from (pickle.dumps(one_tensor()), json.dumps(test_metadata.recorded(empty_cache=[1])))
        yield json.dumps(test_metadata.CUPY)
        yield test_profiler.chrome(test_profiler.event(512, 4096, (512, 2 << 20)))
        yield "op,id,size,stream,delta\nalloc,a,1 MiB,1,0\nfree,a,,,\nempty_cache\nsync\n"
        yield "id,lower,upper,size\na,0,3,512\nb,1,2,9\n"
        yield "Thread,Time,Action,Pointer,Size,Stream\n1,1:2:3.4,allocate,0x10,256,0\n"


if __name__ == "__main__":
    target, folder = globals()[sys.argv.pop(1)], Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds(target)):
        (folder / f"seed{number}").write_bytes(seed if isinstance(seed, bytes) else seed.encode())

    def attempt(data):
        with suppress(allocsim.InputError):
            target(data)

    # Its import hook doesn't see an editable install.
    for function in filter(inspect.isfunction, gc.get_objects()):
        if function.__code__.co_filename.startswith(str(Path(allocsim.__file__).parent)):
            atheris.instrument_func(function)
    atheris.Setup(sys.argv, attempt)
    atheris.Fuzz()
