"""Our end of real_allocator.py."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from allocsim.launch.virtual import virtual_card
from allocsim.models.allocators.torch.release import parse_release
from tests.support.cards import card_without_context


class RealAllocator:
    def __init__(self, python, addresses="falling_ranges"):
        self.cards = ExitStack()
        card = self.cards.enter_context(virtual_card(card_without_context(addresses=addresses)))
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("real_allocator.py")],
            env=os.environ | card,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.release = parse_release(json.loads(self.process.stdout.readline()))

    def close(self):
        self.process.communicate()
        self.cards.close()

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
            environment={
                "ALLOCSIM_VIRTUAL_CUDA_TOTAL": str(capacity),
                "ALLOCSIM_VIRTUAL_LAG": str(lag),
            },
        )
