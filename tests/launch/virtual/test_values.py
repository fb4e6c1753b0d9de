import allocsim
from allocsim import Op
from tests.support.notes import figures
from tests.support.torch_python import PYTHON, needs_torch

pytestmark = needs_torch


def test_following_values_warns_of_nothing(run_script):
    done, _ = run_script(
        "import torch; torch.ones(1, device=0)", launcher=["-W", "error::UserWarning"]
    )
    assert done.status == 0


def test_known_values_give_true_shapes_and_results(run_script):
    done, printed = run_script("true_values.py")
    assert printed == ["checked 39"]
    assert not any(done.virtual_run.invented.values())


STEPS = """
    import gc, torch, transformers
    gc.disable()  # It would free tensors in cycles at another moment in each process.
    config = transformers.GPT2Config(n_layer=2)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters())
    # With a mask of four dimensions nothing is read back, so both runs take one path.
    mask = torch.ones(4, 1, 128, 128, dtype=torch.bool, device="cuda").tril()
    for _ in range(3):
        tokens = torch.randint(50257, (4, 128)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            model(tokens, attention_mask=mask, labels=tokens).loss.backward()
        optimizer.step()

    # Gradients of gradients, recomputation, and gradients for each sample.
    torch.autograd.set_multithreading_enabled(False)  # Its thread's last frees race with this one.
    layers = [each for _ in range(3) for each in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    net, x = torch.nn.Sequential(*layers).cuda(), torch.randn(5000, 64, device=0).requires_grad_()
    for _ in range(2):
        (first,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)[0].square().mean().backward()
    for is_reentrant in (False, True):
        torch.utils.checkpoint.checkpoint(net, x, use_reentrant=is_reentrant).sum().backward()
    torch.vmap(torch.func.hessian(lambda row: net(row).sum()))(x[:8].detach())
    torch.nn.LSTM(64, 64).cuda()(x.view(50, 100, 64))[0].sum().backward()
"""


def test_a_run_allocates_just_as_plain_pytorch_does(run_script, plug_in, folder):
    def allocations(trace):
        """Each with what is live then. Autocast frees its cache in no fixed order."""
        rows = zip(
            trace.requests[["op", "size"]].tolist(), trace.live_after_each_request, strict=True
        )
        return [(size, live) for (op, size), live in rows if op == Op.ALLOC]

    tracked = allocations(run_script(STEPS)[0].result.worst.trace)
    plug_in(allocsim.find_gpu("a100-40gb"), preloaded=True)
    (path,) = allocsim.record_command([PYTHON, "program.py"], folder / "untracked").traces
    assert len(tracked) > 500
    assert tracked == allocations(allocsim.load(path).devices[0])


def test_invented_values_take_the_most_memory_and_are_listed(run_script):
    done, printed = run_script("""\
        import torch
        x = torch.randn(100, 8, device="cuda") @ torch.randn(8, 8, device="cuda")
        print(len(x[x < 0]), len(x.long().unique()))
        print(x.topk(2).indices.flatten().bincount().tolist())
        print(bool(x.isnan().any()), bool(x.repeat(9000, 1).isfinite().all()), x.sum().item())
        print(len(torch.arange(9, device="cuda").nonzero()))
    """)
    assert printed == ["800 800", str([25] * 8), "False True 1.0", "8"]
    lines = {
        kind: {line.split()[0] for line in found}
        for kind, found in done.virtual_run.invented.items()
    }
    assert lines == {
        "chosen": {"program.py:4"},
        "guessed": set(),
        "highest": {"program.py:3"},
        "zero": set(),
    }
    assert (
        figures(done.result.worst.notes, "virtual.chosen")["lines"]
        == done.virtual_run.invented["chosen"]
    )


def test_a_loop_that_cannot_end_is_stopped(run_script):
    done, _ = run_script("""\
        import torch
        x = torch.ones(4, 4, device="cuda")
        while (x @ x).sum() > 1e-3:
            pass
    """)
    assert (done.status, done.fits) == (2, None)
    assert "program.py:3 read an invented value 10,000 times" in done.problem


def test_boxes_sparse_gradients_and_probabilities(run_script):
    done, printed = run_script("""\
        import torch, torchvision
        x = torch.randn(50, 8, device="cuda") @ torch.randn(8, 4, device="cuda")
        print(len(torchvision.ops.nms(x, x[:, 0], 0.5)))
        table = torch.nn.Embedding(900, 4, sparse=True, device="cuda")
        table(torch.arange(300, device="cuda")).sum().backward()
        print(table.weight.grad.coalesce()._nnz())
        print(x.softmax(1)[0].tolist(), len(torch.distributions.Categorical(x).sample().unique()))
        import ctypes
        ctypes.CDLL(None).cudaMemcpy(bytes(4), ctypes.c_void_p(x.data_ptr()), 4)
    """)
    assert printed == ["50", "300", "[0.25, 0.25, 0.25, 0.25] 4"]
    assert done.virtual_run.invented["zero"] == ("program.py:9",)


def test_no_kernel_leaves_a_value_that_is_wrongly_taken_for_true(run_script):
    done, printed = run_script("""\
        import torch
        window = torch.hann_window(400, device="cuda")
        sound = torch.randn(8, 160_000, device="cuda")
        spectrum = sound.stft(400, window=window, return_complex=True)
        print(*spectrum.istft(400, window=window).shape)
        print(len(torch.eye(500).to_sparse_csr().cuda().to_sparse_coo().indices()[0].unique()))
        x = torch.randn(2, 4, 4, device="cuda") @ torch.randn(4, 4, device="cuda")
        print(torch.baddbmm(torch.zeros(2, 4, 4, device="cuda"), x, x).sum().item())
        many = torch.arange(5_000_000, device="cuda")
        print(torch.empty(5_000_000, dtype=int).copy_(many).max().item())
        pairs = torch.tensor([[0, 0, 1, 1], [2, 2, 3, 3]], device="cuda")
        print(torch.sparse_coo_tensor(pairs, x[0, 0], (4, 4)).coalesce().indices().tolist())
        print(*x.new_ones(4, 20, 20).to_sparse().bmm(x.new_ones(4, 20, 8)).shape)
    """)
    assert printed == ["8 160000", "500", "1.0", "4999999", "[[0, 1], [2, 3]]", "4 20 8"]
    assert done.fits


KEEPING = """\
    import torch, torchvision
    layer = torch.nn.Linear(4, 5, device="cuda")
    y = layer(torch.randn(100_000, 4, device="cuda"))
    kept = (y[:, 0] > 3).nonzero()
    boxes = torchvision.ops.nms(y[:9, :4], y[:9, 4], 0.5)
    {}
    y.sum().backward()
    torch.optim.SGD(layer.parameters()).step()
"""


def test_keeping_every_element_is_usually_the_worst_case(run_script):
    line = "loss = y[kept[:, 0]].sum() / len(kept); shown = y.new_zeros(9).add(loss.item())"
    done, _ = run_script(KEEPING.format(line))
    places = [each.split()[0] for each in done.virtual_run.invented["highest"]]
    assert (done.status, places) == (0, ["program.py:4", "program.py:5"])


def test_a_size_that_grows_as_fewer_are_kept_weakens_the_verdict(run_script):
    lines = [
        "a = y.new_zeros(len(y) - kept.shape[0], 9)",
        "n = len(y) - len(y[y[:, 0] > 0]); b = y.new_zeros(n)",
        "m = min(9, len(y) - len(kept)); c = y[:m]",
        "d = y[kept.size(0) :]",
        "e = y.view(len(kept), -1)",
        "f = y.new_zeros(len(y) // len(boxes))",
        "g = y.new_zeros(len(y.detach().cpu().unique()))",
        "k = torch.tensor(0); k.copy_(y.sum().long()); h = y.new_zeros(int(k))",
        "if len(boxes) < 9:\n        more = y.new_zeros(9)",
    ]
    done, _ = run_script(KEEPING.format("\n    ".join(lines)))
    expected = {f"program.py:{6 + place}" for place in range(len(lines))}
    assert (done.status, set(done.virtual_run.invented_choices)) == (3, expected)


WRITING = """
import ctypes, torch, triton, triton.language as tl

@triton.jit
def count(out):
    tl.atomic_add(out, 1)

source = 'extern "C" __global__ void f(char c, int* n) {}'
by_triton, by_cuda, by_graph, untouched = (torch.zeros(1, dtype=torch.int32).cuda() for _ in "1234")
count[(1,)](by_triton)
(kernel := torch.cuda._compile_kernel(source, "f"))(args=[1, by_cuda])
by_buffer = torch.zeros_like(by_cuda)
packed, size = (ctypes.c_uint64 * 2)(1, by_buffer.data_ptr()), ctypes.c_size_t(16)
extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), None)
ctypes.CDLL("libcuda.so.1").cuLaunchKernel(kernel.func, 1, 1, 1, 1, 1, 1, 0, None, None, extra)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    by_graph += 1
by_graph.zero_()
graph.replay()
torch.special.bessel_j0(untouched)
a = torch.empty(by_triton.item(), device="cuda")
b = torch.empty(by_cuda.item(), device="cuda")
c = torch.empty(by_graph.item(), device="cuda")
f = torch.empty(by_buffer.item(), device="cuda")
d = torch.empty(untouched.item(), device="cuda")
e = torch.empty(by_triton.zero_().item(), device="cuda")
"""


def test_what_a_custom_kernel_or_a_graph_was_given_is_no_longer_known(run_script):
    done, _ = run_script(WRITING)
    first = WRITING.split("\n").index('a = torch.empty(by_triton.item(), device="cuda")') + 1
    expected = {f"program.py:{first + place}" for place in range(4)}
    assert (done.status, set(done.virtual_run.invented_choices)) == (3, expected)


def test_a_size_that_a_librarys_helper_reads(run_script, tmp_path):
    (library := tmp_path / "packages" / "helper-1.dist-info").mkdir(parents=True)
    (library / "RECORD").write_text("helper.py,,")
    library = library.parent
    (library / "helper.py").write_text(
        "import torch\n"
        "def spread(n):\n    return torch.zeros(int(n.max()), device='cuda')\n"
        "def report(n):\n    return torch.ones(3, device='cuda') if n.any() else print(n.item())\n"
    )
    done, _ = run_script(f"""
        import sys, torch
        sys.path.append({str(library)!r})
        import helper
        n = torch.nn.Linear(4, 1).cuda()(torch.empty(4, device="cuda")).long()
        helper.report(n), helper.spread(n)
    """)
    places = [each.rpartition("/")[2] for each in done.virtual_run.invented_choices]
    assert (done.status, places) == (3, ["helper.py:3"])


def test_work_that_a_refused_request_kept_from_running(run_script):
    done, _ = run_script("""
        import torch, urllib.request
        torch.nn.Linear(4, 1).cuda()(torch.empty(4, device="cuda")).item()
        try:
            urllib.request.urlopen("http://127.0.0.1:9", data=b"1")
            print("sent")
        except OSError:
            pass
        try:
            rows = int(urllib.request.urlopen("http://127.0.0.1:9").read())
            x = torch.empty(rows, device="cuda")
        except OSError:
            pass
    """)
    assert (done.status, done.not_reached) == (3, ("program.py:11",))
