"""cuSOLVER's and cuSPARSE's routines run, with workspaces that are known to be guesses."""

from tests.support.notes import codes
from tests.support.torch_python import needs_torch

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
    assert max(done.virtual_run.workspaces) // (4 * 8192**2) == 3
    assert "virtual.workspaces" in codes(done.result.worst.notes)
