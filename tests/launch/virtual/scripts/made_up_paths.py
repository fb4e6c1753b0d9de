"""Each function lets a made-up value decide its memory in another way. They share no names."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import math
import os
import pathlib
import queue
import statistics
import types

import numpy as np
import torch

model = torch.nn.Linear(8, 8).cuda()


def loss():
    return model(torch.ones(8, 8, device="cuda")).sum()


def grow():
    return torch.empty(1 << 40, device="cuda")


def idle():
    pass


def a_choice_in_an_expression():
    return grow() if loss().item() < 0.5 else None


def a_short_circuit():
    return loss().item() < 0.5 and grow()


def a_filter():
    return [grow() for each in [loss().item()] if each < 0.5]


def a_table_of_functions():
    return {True: grow, False: idle}[loss().item() < 0.5]()


def a_function_that_is_picked():
    picked = (idle, grow)[loss().item() < 0.5]
    picked()


def an_assertion():
    try:
        assert loss().item() > 0.5
    except AssertionError:
        grow()


class ConvergedError(Exception):
    pass


def an_exception():
    def check(value):
        if value < 0.5:
            raise ConvergedError

    try:
        check(loss().item())
    except ConvergedError:
        grow()


def a_set():
    seen = set()
    seen.add(loss().item())
    if min(seen) < 0.5:
        grow()


def an_update():
    table = {}
    table.update(latest=loss().item())
    if min(table.values()) < 0.5:
        grow()


def a_queue():
    waiting = queue.Queue()
    waiting.put(loss().item())
    if waiting.get() < 0.5:
        grow()


def a_heap():
    heap = []
    heapq.heappush(heap, loss().item())
    if heap[0] < 0.5:
        grow()


def an_attribute_by_its_text():
    state = types.SimpleNamespace()
    setattr(state, "lowest", loss().item())  # noqa: B010
    if state.lowest < 0.5:
        grow()


def an_attribute_read_by_its_text():
    state = types.SimpleNamespace()
    state.highest = loss().item()
    if getattr(state, "highest") < 0.5:  # noqa: B009
        grow()


def a_key():
    counts = collections.Counter()
    counts[round(loss().item())] += 1
    if counts[0]:
        grow()


def a_list_that_a_helper_fills():
    def remember(where, what):
        where.append(what)

    history = []
    remember(history, loss().item())
    if history[-1] < 0.5:
        grow()


def an_alias():
    lists = {"train": []}
    own = lists["train"]
    own.append(loss().item())
    if lists["train"][-1] < 0.5:
        grow()


def an_alias_in_a_loop():
    both = [[], []]
    for one in both:
        one.append(loss().item())
    if both[0][0] < 0.5:
        grow()


class Judge:
    def __init__(self, score):
        if score < 0.5:
            grow()


def a_constructor():
    Judge(loss().item())


@dataclasses.dataclass
class Outcome:
    error: float

    def react(self):
        if self.error < 0.5:
            grow()


def a_field():
    Outcome(loss().item()).react()


def starred_arguments():
    def take(*values):
        if values[1] < 0.5:
            grow()

    take(1, loss().item())


def named_arguments():
    def accept(**named):
        if named["score"] < 0.5:
            grow()

    accept(score=loss().item())


def unpacked_arguments():
    def receive(first, second):
        if second < 0.5:
            grow()

    receive(*[1, loss().item()])


class Rules:
    @classmethod
    def apply_rule(cls, value):
        if value < 0.5:
            grow()


def a_class_method():
    Rules.apply_rule(loss().item())


def a_callback():
    def on_result(value):
        if value < 0.5:
            grow()

    for callback in [on_result]:
        callback(loss().item())


def a_mapped_function():
    def on_each(value):
        if value < 0.5:
            grow()

    list(map(on_each, [loss().item()]))


def a_partial():
    def on_later(value):
        if value < 0.5:
            grow()

    functools.partial(on_later, loss().item())()


def a_lambda():
    sized = lambda count: torch.zeros(count, device="cuda")  # noqa: E731
    sized(int(loss().item()))


def a_default():
    def with_default(value=loss().item()):  # noqa: B008
        if value < 0.5:
            grow()

    with_default()


class Stages:
    stage = 0

    def advance(self):
        self.stage += 1


def a_flag_that_a_call_would_set():
    stages = Stages()
    if loss().item() < 0.5:
        stages.advance()
    torch.zeros(1 + stages.stage * 1000, device="cuda")


def a_list_that_a_branch_would_shorten():
    lengths = [1, 1 << 40]
    if loss().item() < 0.5:
        del lengths[0]
    torch.zeros(lengths[0], device="cuda")


def a_value_that_a_branch_would_work_out():
    length = 8
    if loss().item() < 0.5:
        length = min(length * 2, 4096)
    torch.zeros(length, device="cuda")


def a_count_of_rounds():
    value, rounds = loss().item(), 0
    while value < 0.5:
        value, rounds = value + 0.1, rounds + 1
    torch.zeros(1 + rounds, device="cuda")


def an_index_at_a_break():
    for place in range(1, 9):  # noqa: B007
        if loss().item() > 0.5:
            break
    torch.zeros(place, device="cuda")


def a_layer_that_a_branch_would_unfreeze():
    frozen = torch.nn.Linear(8, 8).cuda().requires_grad_(False)
    if loss().item() < 0.5:
        frozen.weight.requires_grad = True
    frozen(torch.ones(8, device="cuda"))


def an_exit_that_was_taken():
    def is_done():
        if loss().item() > 0.5:
            raise SystemExit
        grow()

    with contextlib.suppress(SystemExit):
        is_done()


def a_name_with_device_in_it():
    per_device_batch = int(loss().item())
    torch.zeros(per_device_batch, device="cuda")


def a_name_like_a_shape():
    size = int(loss().item())
    torch.zeros(size, device="cuda")


def a_floor_division():
    torch.zeros(1 + math.trunc(loss().item() // 0.1), device="cuda")


def a_search():
    level = np.searchsorted([0.2, 0.6], loss().item())
    torch.zeros([1 << 40, 1 << 30, 8][level], device="cuda")


def a_cast():
    torch.zeros(np.array(loss().item()).astype(np.int64), device="cuda")


def a_float_that_scales():
    torch.nn.functional.interpolate(torch.ones(1, 1, 8, device="cuda"), scale_factor=loss().item())


def a_range_of_floats():
    torch.arange(0, 100 / loss().item(), device="cuda")


def a_size_on_the_host():
    padded = np.zeros(int(loss().item()))
    torch.from_numpy(padded).to("cuda")


def a_variable_of_the_environment():
    os.environ["LOSS"] = str(loss().item())
    if float(os.getenv("LOSS")) < 0.5:
        grow()


def a_file_that_a_branch_would_write():
    if loss().item() < 0.5:
        with open("converged", "w") as file:  # noqa: PTH123
            file.write("yes")
    if os.path.exists("converged"):  # noqa: PTH110
        grow()


def a_saved_number():
    torch.save({"reached": loss().item()}, "progress.pt")
    if min(torch.load("progress.pt").values()) < 0.5:
        grow()


def a_text():
    if f"{loss().item():.0f}" == "0":
        grow()


def a_function_that_the_host_is_given():
    if loss().item() < 0.5:
        list(map(torch.Tensor.cuda, [torch.ones(8)]))


def a_program_that_a_branch_would_start():
    if loss().item() < 0.5:
        os.system("python finetune.py")


def a_cast_that_a_branch_made():
    cast = torch.nn.Linear(8, 8)
    if loss().item() > 0.5:
        cast.half()
    cast.cuda()


def a_librarys_result():
    average = statistics.fmean(loss().detach()[None])
    if average < 0.5:
        grow()


# fmt: off
def a_size_on_its_tests_line():
    side = 1
    if loss() < 0.5: side = 1 << 20  # noqa: E701
    torch.empty(side, side, device="cuda")


def a_call_on_its_tests_line():
    if loss() < 0.5: grow()  # noqa: E701
# fmt: on


def a_rate_that_a_plateau_lowered():
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(2):
        scheduler.step(loss().item())
    if optimizer.param_groups[0]["lr"] > 0.05:
        grow()


def a_gradient_scale():
    scaler, optimizer = torch.amp.GradScaler(), torch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(loss()).backward()
    scaler.step(optimizer)
    scaler.update()
    if scaler.get_scale() < 4096:
        grow()


def the_checkpoints_that_were_saved():
    lowest, shelf = 9, "."
    for turn in range(3):
        if (latest := loss().item()) < lowest:
            lowest = latest
            torch.save(model.weight, f"{shelf}/turn{turn}.pt")
    return [torch.load(each).clone() for each in pathlib.Path().glob("turn*")]


def a_value_sent_to_a_generator():
    def controller():
        while True:
            if (yield) < 0.5:
                grow()

    steering = controller()
    next(steering)
    steering.send(loss().item())


def a_method_that_getattr_makes():
    class Relay:
        def __getattr__(self, _):
            def relayed(figure):
                if figure < 0.5:
                    grow()

            return relayed

    relay = Relay()
    relay.log(loss().item())


def a_copy_kept_of_each_best_model():
    record, soup = 9, {}
    for number in range(3):
        if (attained := loss().item()) < record:
            record = attained
            soup[number] = {key: weight.clone() for key, weight in model.state_dict().items()}


if __name__ == "__main__":
    import sys

    for name in sys.argv[1:]:
        globals()[name]()
