"""Recurrent nets, cuFFT, cuSOLVER and cuSPARSE take what they did on a card."""

from dataclasses import replace

import pytest

import allocsim
from allocsim._util.notes import assumption
from allocsim.analysis.replay.virtual_caveats import with_relevant_caveats
from benchmarks.accuracy import calls
from tests.support.notes import codes
from tests.support.torch_python import PYTHON, needs_torch

pytestmark = needs_torch


def test_factorisations_and_sparse_products(run_script):
    program = """
        import torch
        from torch import linalg
        square, tall = torch.empty(512, 512).cuda(), torch.empty(1024, 256).cuda()
        batch = torch.empty(512, 16, 16).cuda()
        for dtype in (torch.float32, torch.float64, torch.complex64):
            for solve in (linalg.inv, linalg.cholesky, linalg.eigh, linalg.svd, linalg.qr):
                solve(square.to(dtype)), solve(batch.to(dtype))
        linalg.solve(square, square), linalg.lstsq(tall, tall), linalg.lu_factor(tall)
        linalg.pinv(tall), linalg.eig(square), linalg.ldl_factor(square), torch.svd_lowrank(tall)
        torch.nn.init.orthogonal_(tall), torch.nn.init.trunc_normal_(tall, std=0.02)
        for sparse in (torch.eye(512).to_sparse().cuda(), torch.eye(512).to_sparse_csr().cuda()):
            torch.sparse.mm(sparse, square.requires_grad_()).sum().backward()
        print(linalg.inv_ex(torch.zeros(2, 2).cuda()).info.item())
        linalg.eigh(torch.empty(8192, 8192, device="cuda"))
    """
    done, printed = run_script(program)
    assert (done.fits, printed) == (True, ["1"])  # A known matrix is still found to be singular.
    assert "virtual.workspaces" in codes(done.result.worst.notes)


@pytest.mark.parametrize(
    ("kind", "count"), [("recurrent", 60), ("fourier", 60), ("solver", 60), ("sparse", 12)]
)
def test_single_calls_peak_as_on_the_h200(kind, count):
    rows = calls.peaks(kind, PYTHON, count)
    assert sum(calls.is_near(card, ours) for _, card, ours in rows) >= 0.9 * count


def test_a_fitted_workspace_at_the_edge_is_no_sure_fit(run_script):
    program = """
        import torch
        net = torch.nn.LSTM(1024, 1024, 2).cuda().requires_grad_(False).eval()
        steps = torch.empty(400, 200, 1024, device=0)
        net(steps)
        need = torch.cuda.max_memory_reserved() - torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info()[0] - need
        filler = torch.empty(room - (120 << 20), dtype=torch.uint8, device=0)
        net(steps)
    """
    result = run_script(program, gpu="h100")[0].result
    worst = result.worst
    assert worst.peak.committed < worst.machine.capacity_range.low
    assert (worst.verdict.fits, worst.verdict.is_tight) == (True, True)
    assert worst.reserved_range.low < worst.peak.reserved < worst.reserved_range.high

    # With room for any workspace, another margin can still make it a close call.
    roomy = allocsim.replay(result.trace, capacity=worst.peak.committed + (1000 << 20)).worst
    unread = replace(roomy, notes=(assumption("virtual.packed_kernels"),))
    assert (roomy.is_tight, with_relevant_caveats(unread).is_tight) == (False, True)


SPARSE = """
import torch

def sparse(seed, side=2000):
    places = torch.randint(side, (2, 5 * side), generator=torch.Generator().manual_seed(seed))
    return torch.sparse_coo_tensor(places, torch.ones(5 * side), (side, side)).coalesce()

a, b = sparse(0), sparse(1)
rows = [each.to_sparse_csr().cuda() for each in (a, b)]
"""


def test_sparse_sums_and_products_have_their_true_size(run_script):
    done, printed = run_script(f"""{SPARSE}
print((a @ b)._nnz(), (a + b).coalesce()._nnz())
print((a.cuda() @ b.cuda())._nnz(), (rows[0] + rows[1])._nnz())
print((rows[0] @ rows[1])._nnz(), (rows[1] + rows[0])._nnz())
print(a.cuda().to_dense().to_sparse()._nnz() >= a._nnz())
""")
    assert printed == [printed[0]] * 3 + ["True"]
    assert done.status == 0


def test_a_product_of_unknown_patterns_weakens_the_verdict(run_script):
    done, _ = run_script(f"{SPARSE}cube = rows[0] @ rows[1] @ rows[0]\n")
    assert (done.status, done.virtual_run.invented_choices) == (3, ("program.py:10",))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_l_bfgs_fills_its_history(run_script, search):
    done, printed = run_script(f"""
        import torch
        weight = torch.nn.Parameter(torch.empty(1 << 20, device=0))
        optimizer = torch.optim.LBFGS([weight], history_size=12, line_search_fn={search!r})
        def closure():
            (loss := weight.square().sum()).backward()
            return loss
        optimizer.step(closure)
        print(len(optimizer.state[weight]["old_dirs"]))
        print(optimizer.param_groups[0]["tolerance_grad"])
    """)
    assert (done.status, printed) == (0, ["12", "1e-07"])
    assert done.result.worst.peak.allocated > 2 * 12 * (4 << 20)
