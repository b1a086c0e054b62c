import shutil

import httpx
import pytest
import torch
from matplotlib.image import imread

import model
from app.commands.launch import launch
from model import UserError
from model.checkpoints import open_checkpoint
from model.training.corpus import Corpus
from model.training.recipe import Recipe
from model.training.trainer import compute_dtype
from tests.client import generate
from tests.training.runs import SMALL, TEXT, before_step, record_in, run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    length = {"steps": 150, "save_every": 150, "context": 32}
    run(root / "gpt", width=32, **length)
    run(root / "bigram", bigram=True, **length)
    return root


def test_the_gpt_beats_the_bigram_and_the_bigram_beats_guessing(trained):
    gpt, bigram = (record_in(trained / name).validation_losses for name in ("gpt", "bigram"))
    assert gpt[150] < 0.7 * bigram[150]
    assert bigram[150] < 0.7 * bigram[0]
    assert imread(trained / "gpt" / "loss.png").std() > 0


@pytest.mark.parametrize(("name", "prompt", "text"), [("gpt", "two three fo", "ur"), ("bigram", "w", "o")])
def test_the_result_is_served(trained, name, prompt, text):
    with (
        launch(str(trained / name), "--plain", "--threads=1") as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        assert generate(http, prompt, max_tokens=len(text))["text"] == text


def test_transformers_opens_the_result(trained):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = trained / "gpt"
    ids = torch.tensor([model.load_tokenizer(folder).encode("one two\nthree")])
    assert AutoTokenizer.from_pretrained(folder).encode("one two\nthree") == ids[0].tolist()
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(logits, model.load(folder)(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gpt", "bigram"])
def test_fine_tuning_starts_from_the_model(trained, tmp_path, name):
    tuned = run(tmp_path, model=str(trained / name), context=32)
    assert tuned.validation_losses[0] == pytest.approx(record_in(trained / name).validation_losses[150], abs=1e-5)


def test_fine_tuning_carries_the_generation_settings_on_and_a_new_run_drops_them(trained, tmp_path):
    base = shutil.copytree(trained / "gpt", tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": [0, 1], "top_k": 3}')
    run(tmp_path / "out", model=str(base), steps=1)
    run(tmp_path / "out", resume=True)
    tuned = open_checkpoint(tmp_path / "out")
    assert (tuned.end_ids, tuned.sampling_defaults) == ((0, 1), {"top_k": 3})
    run(tmp_path / "out", overwrite=True, steps=1)
    assert open_checkpoint(tmp_path / "out").end_ids == ()


def test_steps_match_a_plain_loop_over_transformers(trained, tmp_path, monkeypatch):
    """Also guards the copy of a checkpoint's transposed matrices, and the tie between head and embedding."""
    from transformers import GPT2LMHeadModel

    batches = []
    draw = Corpus.training_batch
    monkeypatch.setattr(Corpus, "training_batch", lambda *args: batches.append(draw(*args)) or batches[-1])
    record = run(tmp_path, model=str(trained / "gpt"), save_every=6, learning_rate=0.01, clip=0.1, weight_decay=1.0)

    twin = GPT2LMHeadModel.from_pretrained(trained / "gpt")
    groups = [{"params": [p], "weight_decay": float(p.ndim == 2)} for p in twin.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, (expected, (inputs, targets)) in enumerate(zip(record.losses, batches[:6], strict=True), 1):
        loss = torch.nn.functional.cross_entropy(twin(inputs).logits.transpose(1, 2), targets)
        assert loss.item() == pytest.approx(expected, abs=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        for group in optimizer.param_groups:
            group["lr"] = record.recipe.rate_at(step)
        optimizer.step()
        optimizer.zero_grad()


def test_a_switch_that_the_environment_turns_off_is_off(tmp_path):
    assert not run(tmp_path, bigram=False, steps=1, **SMALL).bigram


def test_json_lines_with_gpt2s_tokenizer(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "one two"}\n\n{"text": "three four"}\n')
    record = run(tmp_path / "out", [tmp_path / "a.jsonl"], tokenizer="gpt2", validation=0, steps=1)
    assert "5 tokens and 0 held out" in capsys.readouterr().out
    assert (record.config.vocab_size, record.validation_losses) == (50257, {})


def test_the_rate_rises_then_falls_along_a_cosine():
    recipe = Recipe.of({"steps": 100, "context": 1, "learning_rate": 2.0})
    assert [recipe.rate_at(step) for step in (1, 10, 40, 55, 100)] == pytest.approx([0.2, 2, 1.55, 1.1, 0.2])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(tmp_path, precision, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    exact, mixed = (run(tmp_path / each, precision=each, device=device, save_every=6) for each in ("fp32", precision))
    assert mixed.losses != exact.losses
    assert mixed.losses == pytest.approx(exact.losses, abs=0.03)
    assert bool(mixed.scaler) == (precision == "fp16")


def test_an_overflow_in_fp16_lowers_the_scale_and_the_run_goes_on(tmp_path, monkeypatch):
    before_step(monkeypatch, 2, lambda trainer: trainer.scaler.update(2.0**40))
    assert run(tmp_path, precision="fp16").scaler["scale"] == 2.0**35


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_auto_is_mixed_on_cuda_only(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert (compute_dtype("auto", "cuda"), compute_dtype("auto", "cpu")) == (dtype, torch.float32)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"model": "gpt2", "layers": 2}, "--layers does not go with --model"),
        ({"model": "gpt2", "tokenizer": "characters"}, "new character vocabulary"),
        ({"size": "huge"}, "choose from tiny"),
        ({"heads": 3}, "cannot be split"),
        ({"width": 1_000_000}, "GB of memory"),
        ({"warmup": 7}, "longer than the run"),
        ({"learning_rate": float("nan")}, "finite"),
        ({"validation": 0.0001}, "--validation 0"),
        ({"files": [TEXT.with_name("absent.txt")]}, "absent.txt cannot be read"),
        ({"resume": True}, "no run to resume"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, flags, cause):
    with pytest.raises(UserError, match=cause):
        run(tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()
