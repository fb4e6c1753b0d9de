"""torch.distributed.pipelining: lets a stage start before the stages that answer it have run.

Stages agree on their tensors' shapes before the first step. This says what each answer is likely to
be. If the stage that gives it turns out to say otherwise, the launcher plays this one again.
"""

from __future__ import annotations

import pickle
from typing import Any

from ..values.messages import expecting


def expect_answers(module: Any) -> None:
    stage = module.PipelineStage
    if not hasattr(stage, "_warmup_forward_vote"):  # An older release only sends shapes onwards.
        return
    vote, tell = stage._warmup_forward_vote, stage._warmup_backward_result
    send, receive = stage._send_meta, stage._recv_meta
    last: dict[str, Any] = {}

    def vote_alike(self: Any, has_backward: bool, *args: Any, **kwargs: Any) -> Any:
        last["vote"] = [int(not module.InferenceMode.needs_dynamic(self._user_meta, has_backward))]
        with expecting([last["vote"]]):
            return vote(self, has_backward, *args, **kwargs)

    def tell_alike(*args: Any, **kwargs: Any) -> Any:
        with expecting([last["vote"]]):
            return tell(*args, **kwargs)

    def send_and_note(self: Any, meta: Any, *args: Any) -> None:
        last[type(meta).__name__] = meta
        send(self, meta, *args)

    def receive_likely(self: Any, sender: int) -> Any:
        if sender > self.stage_index:
            likely = module._StageBackwardMeta(module._derive_grad_metas(self._stage_meta.outputs))
        else:  # An interleaved schedule comes round to this rank again.
            likely = last.get("_StageForwardMeta")
        pickled = pickle.dumps(likely)
        with expecting([[len(pickled)], list(pickled)] if likely else []):
            return receive(self, sender)

    stage._warmup_forward_vote, stage._warmup_backward_result = vote_alike, tell_alike
    stage._send_meta, stage._recv_meta = send_and_note, receive_likely
