"""The programs under docs/examples. Those in C are built against an installed library."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import ROOT, SCRIPTS, as_under_torchrun, python, run, torchrun

EXAMPLES = ROOT / "docs" / "examples"
PROMPTS = [
    "The quick brown fox",
    "In 1969, after a long and difficult journey, the crew",
    "é",
    "One, two,",
]


def install(build, prefix):
    run("cmake", "-S", ROOT, "-B", build, "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", build, "--parallel", 2)
    run("cmake", "--install", build, "--prefix", prefix)


def run_ranks(program, directory, size, *arguments, **options):
    with ThreadPoolExecutor(size) as pool:
        results = pool.map(
            lambda rank: run(program, directory, rank, *arguments, **options), range(size)
        )
        return "".join(result.stdout for result in results)


def check_ping_pong_built_with_pkg_config(prefix, tmp_path):
    paths = {
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }
    flags = run("pkg-config", "--cflags", "--libs", "stagewire", environment=paths).stdout.split()
    program = tmp_path / "ping_pong"
    run("cc", "-std=c11", "-pedantic-errors", EXAMPLES / "ping_pong.c", *flags, "-o", program)
    output = run_ranks(program, tmp_path, 2, environment=paths)
    assert output == "rank 0 counted to 10\nrank 1 counted to 10\n"


def check_1f1b_built_with_cmake(prefix, tmp_path):
    run("cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    for size in (1, 2, 4, 10):  # the last has more stages than microbatches
        output = run_ranks(tmp_path / "one_f_one_b", tmp_path, size, size)
        weights = range(2, size + 2)
        loss = math.prod(weights) * sum(range(8 * 4))
        assert list(map(int, re.findall(r"gradient (\d+)", output))) == [loss // w for w in weights]
        assert output.endswith(f"forward only: loss {loss}\n")


def test_the_c_examples_build_against_an_installation(tmp_path_factory):
    """One test, so that only one of pytest's workers compiles the library."""
    prefix = tmp_path_factory.mktemp("prefix")
    install(tmp_path_factory.mktemp("build"), prefix)
    check_ping_pong_built_with_pkg_config(prefix, tmp_path_factory.mktemp("ping_pong"))
    check_1f1b_built_with_cmake(prefix, tmp_path_factory.mktemp("1f1b"))


def test_two_stages():
    output = torchrun(2, EXAMPLES / "two_stages.py").stdout
    assert "rank 1 received [0.0, 1.0, 2.0, 3.0]" in output
    assert "could not receive float16[4] from rank 0 with tag 7: rank 0 sent float32[4]" in output


def test_stages():
    output = as_under_torchrun(2, EXAMPLES / "stages.py").stdout
    assert output == "the gradient sums to 18.0\nhello [0, 1, 2] from rank 1\n"


def test_generation_gives_the_unsplit_models_tokens():
    unsplit = json.loads(python(SCRIPTS / "generate_unsplit.py", *PROMPTS).stdout)
    assert len(set(unsplit[1])) > 10
    for size in 2, 3:
        output = as_under_torchrun(size, EXAMPLES / "generate.py", *PROMPTS).stdout
        assert [json.loads(line)["new_tokens"] for line in output.splitlines()] == unsplit


def test_1f1b_with_autograd():
    output = as_under_torchrun(3, EXAMPLES / "one_f_one_b.py").stdout
    assert output.count("has the unsplit model's gradients") == 3


takes_microbatches = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="its schedules split the batch themselves"
)


def check_fine_tuning(tmp_path, model, batch, runs):
    """Each run is a number of ranks and options. It takes one step, from the last's checkpoint."""
    text = tmp_path / "text"
    count = batch * (len(runs) + 1)
    text.write_text("\n\n".join(f"{PROMPTS[n % 4]} and {n // 4}" for n in range(count)))
    expected = python(SCRIPTS / "finetune_unsplit.py", text, model, batch).stdout.splitlines()
    lines = []
    for step, (size, replicas, schedule) in enumerate(runs, 1):
        options = ["--model", model, "--steps", step, "--schedule", schedule]
        options += ["--replicas", replicas, "--microbatches", batch // replicas]
        options += ["--checkpoint", tmp_path / "checkpoint"]
        output = as_under_torchrun(size, EXAMPLES / "finetune.py", text, *options)
        lines[-1:] = output.stdout.splitlines()  # only the last run's evaluation is compared
    found, wanted = (re.findall(r"\d[\d.]*", " ".join(each)) for each in (lines, expected))
    assert len(found) == 3 * len(runs) + 1
    assert list(map(float, found)) == pytest.approx(list(map(float, wanted)), rel=1e-4)


@takes_microbatches
@pytest.mark.exhaustive
def test_fine_tuning_distilgpt2_gives_one_processs_losses_and_norms(tmp_path):
    runs = [(2, 1, "1F1B"), (2, 1, "ZBV"), (4, 2, "ZBV"), (4, 2, "1F1B")]
    check_fine_tuning(tmp_path, "distilbert/distilgpt2", 8, runs)


@takes_microbatches
def test_fine_tuning_resumes_under_any_split(tmp_path):
    script = f"""
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2)).save_pretrained("{tmp_path}")
AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("{tmp_path}")
"""
    (tmp_path / "make.py").write_text(script)
    python(tmp_path / "make.py")
    # The five stages leave a rank with no layer.
    runs = [(1, 1, "1F1B"), (2, 1, "ZBV"), (4, 2, "ZBV"), (5, 1, "1F1B")]
    check_fine_tuning(tmp_path, tmp_path, 8, runs)


def test_a_replaced_stage_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    def train(name, *options):
        output = python(EXAMPLES / "replace_stage.py", tmp_path / name, *options, limit=120).stdout
        weights = [
            torch.load(tmp_path / name / f"stage-{rank}-step-8.pt")["model"] for rank in range(3)
        ]
        return output, weights

    calm, expected = train("unbroken", "--kill", "none")
    output, weights = train("broken")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    before = torch.load(tmp_path / "broken" / "stage-1-step-7.pt")["model"]
    assert not torch.equal(before["0.weight"], weights[1]["0.weight"])
    assert "lost" not in calm
    assert sorted(re.findall(r"rank (\d) lost rank (\d)", output)) == [("0", "1"), ("2", "1")]
    assert output.count("trains from step 4") == 3
    processes = set(re.findall(r"rank (\d) \(process (\d+)\)", output))
    assert sorted(rank for rank, _ in processes) == ["0", "1", "1", "2"]
