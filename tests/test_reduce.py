"""Reductions of real torch programs: small, and with the user's own bug."""

import random
import re

import pytest

NET = """
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU())
        self.head = nn.Linear(8, 3)
    def forward(self, x, broken=True):
        gate = self.body(x).sigmoid()
        if broken:
            gate *= 2
        return self.head(gate)
"""


def suspect_line(folder, answer):
    return folder.read(answer["suspect"]["file"]).splitlines()[answer["suspect"]["line"] - 1].strip()


def test_las_decoder_keeps_its_first_error_and_foretells_the_second(folder):
    text = folder.run("reduce", folder.sample("las_decoder")).stdout
    assert "> las_decoder.py:99   state.prediction[:, SOS] = -20.0" in text
    assert "Passes with the result of log_softmax cloned." in text
    assert "Once this is mended, you will hit RuntimeError: Trying to backward through the graph a second" in text
    tokens, runs = map(int, re.search(r"1132 tokens to (\d+), (\d+) runs", text).groups())
    assert tokens <= 45
    assert runs <= 120
    assert "modified by an inplace operation" in folder.python("las_decoder.min.py").stderr


@pytest.mark.parametrize(
    ("name", "options", "most_tokens", "keeps", "twin"),
    [
        ("batchnorm_hessian", [], 35, r"BatchNorm1d(?s:.*)ones\(2, 1\)", "with BatchNorm in eval mode"),
        ("packed_mask", [], 40, r"\.numpy\(\)(?s:.*)func\.grad", "with loops and plain autograd"),
        ("conv_transpose_buffer", [], 100, r"empty(?s:.*)y \* 0\.0(?s:.*)assert torch.isfinite", "with zeros"),
        ("half_tanh", ["--on", "promotion"], 85, r"return upstream \* .*float64", None),
    ],
)
def test_samples(folder, name, options, most_tokens, keeps, twin):
    answer = folder.reduce(folder.sample(name), *options)
    assert answer["tokens"]["after"] <= most_tokens
    assert re.search(keeps, answer["code"]), answer["code"]
    if twin:
        assert answer["twins"][0]["change"].startswith(twin)
    else:
        assert "adbisect check --only promotion" in folder.read(answer["output"])
        assert folder.json("check", answer["output"], status=1)["findings"][0]["kind"] == "promotion"


def test_the_result_is_the_same_for_any_number_of_jobs(folder):
    folder.write("p.py", NET + "Net()(torch.randn(5, 4)).sum().backward()")
    first, second = (folder.reduce("p.py", "-j", jobs) for jobs in (1, 4))
    assert first["code"] == second["code"]
    assert suspect_line(folder, first) == "gate *= 2"


def test_a_carried_state_stays_carried(folder):
    folder.write(
        "p.py",
        """
        import torch
        cell, head, state = torch.nn.GRUCell(3, 4), torch.nn.Linear(4, 1), None
        for batch in torch.randn(5, 2, 3):
            state = cell(batch, state)
            head(state).square().mean().backward()
        """,
    )
    answer = folder.reduce("p.py")
    assert len(re.findall(r"cell\(", answer["code"])) == 2
    assert suspect_line(folder, answer) == "state = cell(batch, state)"


def test_the_suspect_leads_to_the_freed_pullback_and_an_unread_gradient_stays(folder):
    folder.write(
        "p.py",
        """
        import torch
        weight = torch.randn(3, requires_grad=True)
        fast = weight + 1
        inner = fast.sin().sum()
        (gradient,) = torch.autograd.grad(inner, fast)
        penalty = 0.1 * inner
        adapted = fast - gradient
        (adapted.cos().sum() + penalty).backward()
        """,
    )
    answer = folder.reduce("p.py")
    assert suspect_line(folder, answer) == "penalty = 0.1 * inner"
    assert answer["tokens"]["after"] < 45


def test_a_parameter_that_never_moves_keeps_its_cut_and_its_step(folder):
    folder.write(
        "p.py",
        """
        import torch
        mean, gain = torch.zeros(3, requires_grad=True), torch.ones(3, requires_grad=True)
        before, optimizer = mean.detach().clone(), torch.optim.SGD([mean, gain], 0.1)
        noisy = torch.distributions.Normal(mean, 1.0).sample()
        (noisy * gain).sum().backward()
        optimizer.step()
        assert not torch.equal(mean, before)
        """,
    )
    answer = folder.reduce("p.py")
    assert ".sample()" in suspect_line(folder, answer)
    mended = folder.write("mended.py", answer["code"].replace(".sample()", ".rsample()"))
    assert folder.python(mended).returncode == 0


@pytest.mark.parametrize(
    ("code", "twin"),
    [
        ("weight.clamp_(min=0)\nweight.sum().backward()", "with the write made under no_grad"),
        ("torch.vmap(torch.nn.Dropout())(weight).sum().backward()", 'with randomness="different"'),
        ("(weight * 1j).sum().backward()", "with a loss that is real"),
        ("torch.tensor([weight.sum(), weight.max()]).mean().backward()", "when the result of tensor stays"),
    ],
)
def test_twins_of_common_slips(folder, code, twin):
    folder.write("p.py", f"import torch\nweight = torch.randn(3, requires_grad=True)\n{code}")
    assert folder.reduce("p.py")["twins"][0]["change"].startswith(twin)


FUNCTION = """
import torch
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.mm(weight)
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        return upstream.mm(ctx.weight), None
x = torch.randn(2, 2, requires_grad=True)
"""


def test_dtypes_that_autocast_mixed_keep_their_autocast(folder):
    code = "with torch.autocast('cpu'):\n    y = Product.apply(x, torch.eye(2))\ny.sum().backward()"
    folder.write("p.py", FUNCTION + code)
    answer = folder.reduce("p.py")
    assert "torch.autocast" in answer["code"]
    assert answer["twins"][0]["change"] == "without autocast"


def test_a_function_that_is_differentiable_once_is_blamed_for_the_second_time(folder):
    first = "(g,) = torch.autograd.grad(Product.apply(x, torch.eye(2)).square().sum(), x, create_graph=True)"
    folder.write("p.py", f"{FUNCTION}{first}\ng.sum().backward()")
    assert suspect_line(folder, folder.reduce("p.py")) == "@torch.autograd.function.once_differentiable"


def test_a_missing_gradient_keeps_its_reason(folder):
    folder.write(
        "p.py",
        """
        import torch
        weight = torch.randn(4, 2, requires_grad=True) / 2
        (torch.randn(3, 4) @ weight).square().mean().backward()
        print("stepping")
        weight.data -= 0.1 * weight.grad
        """,
    )
    answer = folder.reduce("p.py")
    assert "not a leaf" in answer["cause"]["message"]
    assert re.search(r"requires_grad=True(?s:.*)/ \d(?s:.*)backward(?s:.*)\.grad", answer["code"])


def test_a_disagreement_keeps_what_differs(folder):
    folder.write(
        "p.py",
        """
        import torch
        from torch.utils.checkpoint import checkpoint
        def gradient(recompute):
            torch.manual_seed(0)
            x, block = torch.ones(40, requires_grad=True), torch.nn.Dropout()
            print("run")
            y = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False) if recompute else block(x)
            y.sum().backward()
            return x.grad
        torch.testing.assert_close(gradient(True), gradient(False))
        """,
    )
    answer = folder.reduce("p.py")
    assert "preserve_rng_state=False" in answer["code"]
    assert "print" not in answer["code"]
    assert "without checkpointing" in [twin["change"] for twin in answer["twins"]]


def test_a_late_nan_costs_few_whole_runs_and_no_data_keeps_values_out(folder, tmp_path):
    (tally := tmp_path / "tally").mkdir()
    folder.write(
        "p.py",
        f"""
        import torch
        level = torch.tensor([1234.5], requires_grad=True)
        for step in range(5001):
            if step % 1000 == 999:
                open({str(tally / "thousands")!r}, "a").write("x")
            loss = (level - 1234.5 + 4999.25 - step).log()
            level.grad = None
            loss.backward()
            assert loss.isfinite()
        """,
    )
    answer = folder.reduce("p.py", "--allow-write", tally, "--no-data")
    assert answer["cause"]["step"] == 5001
    assert ".log()" in answer["code"]
    assert "range" not in answer["code"]
    assert not answer["embeds_data"]
    assert len((tally / "thousands").read_text()) <= 5 * 5


def test_a_test_with_fixtures_and_loader_workers_becomes_plain_torch(folder):
    folder.write("net.py", NET)
    folder.environment["TMPDIR"] = str(folder.write(f"{'long' * 20}/keep", "").parent)  # too long for a socket
    folder.write(
        "tests/test_model.py",
        """
        import pytest, torch
        from net import Net
        @pytest.fixture
        def loader():
            return torch.utils.data.DataLoader(torch.randn(8, 4), 2, num_workers=2)
        @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
        def test_step(loader, dtype):
            for batch in loader:
                Net().to(dtype)(batch.to(dtype), dtype == torch.float16).sum().backward()
        """,
    )
    answer = folder.reduce("tests/test_model.py::test_step[fp16]")
    assert answer["tokens"]["after"] < 40
    assert (answer["suspect"]["file"], len(answer["files"])) == ("net.py", 1)


def test_compiled_code(folder):
    folder.write(
        "p.py",
        """
        import torch
        class Potential(torch.nn.Module):
            def forward(self, x):
                return (x.sin() * x).sum()
        energy = torch.compile(Potential(), backend="aot_eager")
        x = torch.randn(6, requires_grad=True)
        (force,) = torch.autograd.grad(energy(x), x, create_graph=True)
        (force - 1).square().mean().backward()
        """,
    )
    answer = folder.reduce("p.py")
    assert "torch.compile" in answer["code"]
    assert "class" not in answer["code"]  # the compiler's own backward pass must not throw the transcript out of step
    assert answer["twins"][0]["change"] == "without torch.compile"


DDP = """
import os, torch
import torch.distributed as dist
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    def forward(self, x):
        return self.used(x).tanh()
def train(rank, ranks):
    dist.init_process_group("gloo", rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(Net())
    for _ in range(3):
        model(torch.randn(4, 3)).sum().backward()
if __name__ == "__main__":
"""


@pytest.mark.parametrize(
    ("start", "command"),
    [
        (
            "os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT='29731'); "
            "torch.multiprocessing.spawn(train, (2,), nprocs=2)",
            ["p.py"],
        ),
        ("train(int(os.environ['RANK']), 2)", ["-m", "torch.distributed.run", "--", "--nproc-per-node=2", "p.py"]),
    ],
    ids=["spawn", "torchrun"],
)
def test_ddp_comes_down_to_one_rank(folder, start, command):
    folder.write("p.py", f"{DDP}    {start}\n")
    answer = folder.reduce("-o", "repro.py", *command)
    assert "finished reduction" in answer["failure"]["message"]
    assert not re.search("spawn|runpy", answer["code"])
    assert "finished reduction" in folder.python("repro.py").stderr


def test_a_gpu_program_is_tried_on_the_cpu_first():
    from adbisect.reducer import schedule
    from tests.test_search import reduced, text_of

    gate = reduced("x = ones(1, device='cuda:0').cuda()", schedule.SOURCE_FIRST[:1], lambda text: True)
    assert text_of(gate.best) == "x = ones(1, device='cpu').cpu()"


STEPS = [
    "x = x.tanh()", "x = nn.Linear(6, 6)(x)", "x = x + x.sin()", "x = F.layer_norm(x, [6])", "print(x.mean().item())",
    "x = torch.cat(x.chunk(2, 1)[::-1], 1)", "for _ in range(2):\n    x = x * 0.9", "x = (lambda y: y * y)(x) / 9",
]  # fmt: skip
FAULTS = [
    ("x = x.exp()\nx += 1", "x.sum().backward()"),
    ("x = x.detach()", "torch.autograd.grad(x.sum(), leaf)"),
    ("x = x + (x * 0).sqrt()", "x.sum().backward()\nassert leaf.grad.isfinite().all()"),
    ("x.sum().backward()", "x.sum().backward()"),
    ("x = x + torch.from_numpy(x.numpy())", "x.sum().backward()"),
    ("", "x.backward()"),
]


@pytest.mark.parametrize("seed", range(len(FAULTS)))
def test_generated_programs_fail_the_same_way_and_never_grow(folder, seed):
    draw, (fault, end) = random.Random(seed), FAULTS[seed]
    steps = draw.choices(STEPS, k=draw.randint(0, 12))
    steps.insert(draw.randint(0, len(steps)), fault)
    start = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0)"
    folder.write(
        "p.py", "\n".join([start, "leaf = torch.randn(3, 6, requires_grad=True)\nx = leaf.cos()", *steps, end])
    )
    answer = folder.reduce("p.py")
    before, after = (folder.python(file).stderr.strip().splitlines()[-1] for file in ("p.py", "p.min.py"))
    assert re.sub(r"[\d, ]", "", before) == re.sub(r"[\d, ]", "", after)
    assert answer["tokens"]["after"] <= min(60, answer["tokens"]["before"])
