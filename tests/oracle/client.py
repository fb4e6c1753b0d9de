"""Our end of real_allocator.py."""

import json
import shlex
import subprocess
from pathlib import Path

from allocsim.allocators.torch_release import parse_release


class RealAllocator:
    def __init__(self, command):
        script = Path(__file__).with_name("real_allocator.py")
        self.process = subprocess.Popen(
            [*shlex.split(command), str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.release = parse_release(json.loads(self.process.stdout.readline()))

    def close(self):
        self.process.communicate()

    def ask(self, **job):
        print(json.dumps({"environment": {}, **job}), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer

    def run(
        self, steps, snapshot, *, conf, capacity, lag=0, record_from=0, stop_at_oom=False, **history
    ):
        return self.ask(
            steps=steps,
            snapshot=str(snapshot),
            conf=conf,
            record_from=record_from,
            stop_at_oom=stop_at_oom,
            history={"max_entries": 10**6, **history},
            environment={"NULLCUDA_CAPACITY": str(capacity), "NULLCUDA_LAG": str(lag)},
        )
