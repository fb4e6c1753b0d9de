"""A script must not take an easier way here than on a card, unless the answer says so."""

import pytest

from tests.support.torch_python import needs_torch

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
        x.repeat(int(json.load(open(f"{folder}/scores.json"))[0]))
        x.repeat(int(numpy.load("scores.npy")[0]))
        x.repeat(int(json.load(open("size.json"))))
        import logging
        logging.basicConfig(filename="log.txt", format="%(message)s")
        logging.warning(scores[0])
        x.repeat(int(float(open("log.txt").read())))
        zeros = torch.zeros
        zeros(len(numpy.where(numpy.array(scores) < 0)[0]), device=0)
    """
    done, _ = run_script(program)
    lines = [int(each.rpartition(":")[2]) for each in done.virtual_run.invented_choices]
    assert (done.status, lines) == (3, [10, 11, 16, 18])
