"""Hub names: what a cached start costs, and downloads and refusals, through the real client and a stand-in hub."""

import shutil
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants, hf_hub_download

import model
from model.checkpoints import open_checkpoint
from model.errors import UserError
from model.tokenizers import huggingface
from tests.checkpoints.fake_hub import NAME, FakeHub, commit_of
from tests.checkpoints.samples import assert_reproduces, copy_of, path_of
from tests.vocabularies import characters_of


def test_a_cached_start_needs_no_network_and_imports_nothing_slow():
    open_checkpoint("gpt2")
    program = """if True:
        import socket, sys
        socket.socket.connect = socket.getaddrinfo = lambda *_: exit(9)
        import model
        model.load_tokenizer("gpt2")
        assert "torch" not in sys.modules
        import model.checkpoints
        assert model.checkpoints.open_checkpoint("gpt2").vocabulary.is_gpt2
        assert not {"transformers", "torch._dynamo", "sympy"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def files(tmp_path):
    """The repository's main branch."""
    folder = copy_of("hf-untied-relu", tmp_path)
    huggingface.write(characters_of("abc", "<end>"), folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    (folder / "pytorch_model.bin").touch()
    return folder


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    """The client is pointed at the stand-in, and has an empty cache."""
    with FakeHub({"main": files}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def assert_whole(checkpoint):
    assert (checkpoint.name, checkpoint.hub_id, checkpoint.end_ids) == (NAME, NAME, (3, 1))
    assert checkpoint.vocabulary.chat_template == "{{ messages }}"
    assert_reproduces("hf-untied-relu", checkpoint.network)


def test_only_the_needed_files_are_fetched_and_only_once(hub, files):
    open_checkpoint(NAME)
    assert sorted(hub.downloads) == sorted(
        {path.name for path in files.iterdir()} - {"pytorch_model.bin", "expected.safetensors"}
    )
    hub.requests = 0
    assert_whole(open_checkpoint(NAME))
    assert hub.requests == 0


def fill_the_cache_in_part():
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download(NAME, name)


def test_a_cache_that_another_tool_filled_in_part_is_completed(hub):
    fill_the_cache_in_part()
    assert_whole(open_checkpoint(NAME))


def test_such_a_cache_is_used_with_a_warning_if_the_hub_is_out_of_reach(hub, monkeypatch, log):
    fill_the_cache_in_part()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_reproduces("hf-untied-relu", open_checkpoint(NAME).network)
    assert "cannot be reached to check" in log.text


def test_a_file_that_is_known_to_be_missing_is_an_error_without_the_hub(hub, monkeypatch):
    model.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"tokenizer.json is not in the cache and could not be downloaded"):
        open_checkpoint(NAME)


def test_a_repository_of_bare_checkpoints(hub, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    hub.revisions["main"] = bare
    shutil.copy(path_of("nanogpt"), bare)
    (bare / "old").mkdir()
    shutil.copy(path_of("bigram"), bare / "old")
    assert_reproduces("nanogpt", open_checkpoint(NAME).network)
    assert_reproduces("bigram", model.load(f"{NAME}/old/model.pt"))
    with pytest.raises(UserError, match="has no 'new'"):
        model.load(f"{NAME}/new")


def test_revisions(hub):
    hub.revisions["step-5"] = path_of("hf-layer-scaled")
    for revision in ("step-5", commit_of("step-5")):
        assert_reproduces("hf-layer-scaled", open_checkpoint(NAME, revision=revision).network)
    assert_reproduces("hf-untied-relu", model.load(NAME))
    with pytest.raises(UserError, match="no such branch, tag or commit"):
        model.load(NAME, revision="step-6")
    with pytest.raises(UserError, match="only hub models have revisions"):
        model.load(path_of("nanogpt"), revision="main")


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, files):
    (files / "config.json").write_text('{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}')
    with pytest.raises(UserError, match="llama"):
        model.load(NAME)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [((401, "RepoNotFound"), "check the name, or set HF_TOKEN"), ((403, "GatedRepo"), "accept its terms")],
)
def test_the_hubs_refusals_are_explained(refusal, advice, hub):
    hub.refusal = refusal
    with pytest.raises(UserError, match=advice):
        model.load(NAME)


def test_no_network(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"not in the cache and could not be downloaded \(Cannot reach"):
        model.load(NAME)
