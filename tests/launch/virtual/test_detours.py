"""A script must not take an easier way here than on a card, unless the answer says so."""

import ast
from itertools import pairwise
from pathlib import Path

import pytest

import allocsim
from tests.support.notes import codes
from tests.support.torch_python import PYTHON, needs_torch

pytestmark = needs_torch


def test_nvidia_smi_tells_of_the_virtual_card(run_script):
    program = """
        import os, torch
        torch.empty(1 << 30, dtype=torch.uint8, device=1)
        query = "nvidia-smi --query-gpu=index,memory.total,serial --format=csv"
        os.system(f"{query} -i 0; {query},noheader,nounits --id=1")
        used = os.popen("nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits")
        print(*(int(line) >> 10 for line in used))
        from xml.etree import ElementTree
        print(ElementTree.parse(os.popen("nvidia-smi -q -x")).findtext("gpu/fb_memory_usage/total"))
    """
    _, printed = run_script(program, gpu="h100", gpus=2, one_process=True)
    heading = "index, memory.total [MiB], serial"
    assert printed == [heading, "0, 81559 MiB, [N/A]", "1, 81559, [N/A]", "0 1", "81559 MiB"]


def test_a_call_that_is_not_covered_cannot_be_caught(run_script):
    pytest.importorskip("torchvision")
    program = """
        import contextlib, torch
        torch.ones(1, device=0)
        from torchvision.io import decode_jpeg, encode_jpeg
        with contextlib.suppress(RuntimeError):
            decode_jpeg(encode_jpeg(torch.zeros(3, 8, 8, dtype=torch.uint8)), device="cuda")
    """
    done, _ = run_script(program)
    assert (done.status, done.fits, "nvjpeg" in done.problem) == (2, None, True)


def test_a_made_up_value_is_followed_through_a_file(run_script):
    program = """
        import json, numpy, torch
        x, folder = torch.ones(4, device=0), "."
        scores = torch.nn.Linear(4, 4).cuda()(x).tolist()
        with open(f"{folder}/scores.json", "w") as file:
            json.dump(scores, file)
        numpy.save("scores.npy", scores)
        with open("size.json", "w") as other:
            other.write("3")
        y = x.repeat(int(json.load(open(f"{folder}/scores.json"))[0]))
        y = x.repeat(int(numpy.load("scores.npy")[0]))
        y = x.repeat(int(json.load(open("size.json"))))
        import logging
        logging.basicConfig(filename="log.txt", format="%(message)s")
        logging.warning(scores[0])
        y = x.repeat(int(float(open("log.txt").read())))
        zeros = torch.zeros
        zeros(len(numpy.where(numpy.array(scores) < 0)[0]), device=0)
    """
    done, _ = run_script(program)
    lines = [int(each.rpartition(":")[2]) for each in done.virtual_run.invented_choices]
    assert (done.status, lines) == (3, [10, 11, 16, 18])


def test_a_made_up_value_is_followed_by_any_way(run_script):
    script = Path(__file__).with_name("scripts") / "made_up_paths.py"
    tree = ast.parse(script.read_text()).body
    functions = [each for each in tree if isinstance(each, ast.FunctionDef)]
    done, _ = run_script(script.name, *(each.name for each in functions[3:]))
    places = (*done.virtual_run.invented_choices, *done.virtual_run.invented_exits)
    lines = {int(each.rpartition(":")[2]) for each in places}
    missed = [
        each.name
        for before, each in pairwise(functions[2:])
        if lines.isdisjoint(range(before.end_lineno + 1, each.end_lineno + 1))
    ]
    assert (done.status, missed) == (3, [])


def test_a_made_up_value_is_followed_into_the_next_program(folder):
    start = "import json, torch\nx = torch.ones(4, device=0)\n"
    writes = "path = 'out.json'\njson.dump(torch.nn.Linear(4, 1).cuda()(x).item(), open(path, 'w'))"
    reads = "x.repeat(json.load(open('4.json')))\ny = x.repeat(int(json.load(open('./out.json'))))"
    (folder / "first.py").write_text(start + writes)
    (folder / "second.py").write_text(start + reads)
    (folder / "4.json").write_text("4")
    done = allocsim.run(["sh", "-c", '"$0" first.py && "$0" second.py', PYTHON], gpu="t4")
    assert (done.status, done.virtual_run.invented_choices) == (3, ("second.py:4",))


def test_a_made_up_value_may_reach_a_process_that_the_script_starts(run_script):
    program = """
        import subprocess, sys, torch
        score = torch.nn.Linear(1, 1).cuda()(torch.ones(1, device=0)).item()
        child = f"import torch; torch.empty(int(1 / {score}), device=0)"
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    done, _ = run_script(program)
    assert (done.status, done.virtual_run.invented_choices) == (3, ("program.py:5",))


def test_made_up_values_that_decide_no_size_leave_the_verdict_whole(run_script):
    program = """
        import copy, subprocess, numpy, torch
        model = torch.nn.Linear(8, 8).cuda()
        optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(8, 8, device=0)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        counts, weight, best = numpy.zeros((8, 8)), 1.0, 9.0
        for _ in range(3):
            loss = model(x).sum()
            weighted = weight * loss
            weighted.backward()
            optimizer.step()
            score = loss.item()
            plateau.step(score)
            print(optimizer.param_groups[0]["lr"])
            if score < best: kept = copy.deepcopy(model.state_dict())
            if score > 2:
                weight /= 2
                optimizer.param_groups[0]["lr"] /= 2
            for row, guess in enumerate(model(x).argmax(1).tolist()):
                counts[row, guess] += 1
        subprocess.run(["true"], check=True)
    """
    done, _ = run_script(program)
    assert (done.status, done.virtual_run.invented_choices) == (0, ())


def test_a_failure_that_a_made_up_value_may_have_caused_is_not_certain(run_script):
    program = """
        import torch
        scores = torch.nn.Linear(1, 1 << 20).cuda()(torch.ones(1, device=0))
        kept = scores[scores > 0.99]
        kept[:, None] - kept
    """
    done, _ = run_script(program, finds_need=False)
    assert (done.status, "verdict.unsure_failure" in codes(done.summary)) == (1, True)
