from tests.support.torch_python import needs_torch

pytestmark = needs_torch


def test_known_values_give_true_shapes_and_results(play):
    done, printed = play("true_values.py")
    assert printed == ["checked 34"]
    assert done.played.invented == {"chosen": (), "guessed": ()}


GPT2_STEPS = """
    import torch, transformers
    config = transformers.GPT2Config(n_layer=2)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters())
    # With a mask of four dimensions nothing is read back, so both runs take one path.
    mask = torch.ones(4, 1, 128, 128, dtype=torch.bool, device="cuda").tril()
    while True:
        tokens = torch.randint(50257, (4, 128)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            model(tokens, attention_mask=mask, labels=tokens).loss.backward()
        optimizer.step()
"""


def test_tracking_leaves_a_gpt2_steps_allocations_unchanged(play):
    tracked, plain = (
        play(GPT2_STEPS, tracks_values=tracks)[0].result.worst.trace.requests
        for tracks in (True, False)
    )
    assert len(tracked) > 1000
    assert tracked[["op", "block", "size"]].tolist() == plain[["op", "block", "size"]].tolist()


def test_invented_values_take_the_most_memory_and_are_listed(play):
    done, printed = play("""\
        import torch
        x = torch.randn(100, 8, device="cuda") @ torch.randn(8, 8, device="cuda")
        print(len(x[x < 0]), len(x.long().unique()))
        print(x.topk(2).indices.flatten().bincount().tolist())
        print(bool(x.isnan().any()), bool(x.repeat(9000, 1).isfinite().all()), x.sum().item())
        print(len(torch.arange(9, device="cuda").nonzero()))
    """)
    assert printed == ["800 800", str([25] * 8), "False True 1.0", "8"]
    lines = {
        kind: {line.split()[0] for line in found} for kind, found in done.played.invented.items()
    }
    assert lines == {"chosen": {"program.py:4"}, "guessed": {"program.py:3", "program.py:5"}}
    assert "program.py:4" in " ".join(done.result.worst.assumptions)


def test_a_loop_that_cannot_end_is_stopped(play):
    done, _ = play("""\
        import torch
        x = torch.ones(4, 4, device="cuda")
        while (x @ x).sum() > 1e-3:
            pass
    """)
    assert (done.status, done.fits) == (2, None)
    assert "program.py:3 read an invented value 10,000 times" in done.problem
