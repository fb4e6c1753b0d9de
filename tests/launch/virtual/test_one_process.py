"""One process that uses several GPUs gets a figure for each."""

import allocsim
from allocsim.reports.run import report
from tests.support.notes import codes
from tests.support.programs import MiB
from tests.support.torch_python import needs_torch

pytestmark = needs_torch


def test_each_gpu_has_its_own_memory(run_script, folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    program = """
        import os, torch
        print("RANK" in os.environ, torch.cuda.device_count(), flush=True)
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
        print(torch.cuda.device_count(), flush=True)
        if os.fork() == 0:  # Counting them must leave a child free to use CUDA.
            print(torch.cuda._is_in_bad_fork(), flush=True)
            os._exit(0)
        os.wait()
        model = torch.nn.DataParallel(torch.nn.Linear(1024, 1024).cuda())
        model(torch.ones(8, 1024)).sum().backward()
        first = torch.empty(10 << 30, dtype=torch.uint8, device=0)
        second = torch.empty(12 << 30, dtype=torch.uint8, device=1)
        print(torch.arange(4, device=0).to(1).sum().item(), torch.cuda.mem_get_info(1)[0] >> 30)
    """
    done, printed = run_script(program, gpu="t4", gpus=4, one_process=True, output="trace")
    assert printed == ["False 4", "2", "False", "6 2"]
    devices = done.to_dict()["devices"]
    assert [(each["device"], each["peak"]["reserved"] >> 30) for each in devices] == [
        (1, 12),
        (0, 10),
    ]
    assert (done.fits, codes(done.summary)[1]) == (True, "verdict.fullest_gpu")
    assert any(line.startswith("- GPU 0") for line in report(done))
    assert allocsim.verify(folder / "trace").exact


def test_an_oom_names_its_gpu(run_script):
    program = """
        import torch
        torch.empty(1 << 30, dtype=torch.uint8, device=0)
        torch.empty(20 << 30, dtype=torch.uint8, device=1)
    """
    options = {"gpus": 2, "one_process": True, "conf": "expandable_segments:True"}
    done, _ = run_script(program, gpu="t4", finds_need=False, **options)
    assert (done.fits, done.status, done.summary[0].figures["subject"]) == (False, 1, 1)
    assert done.result.worst.oom.requested == 20480 * MiB
