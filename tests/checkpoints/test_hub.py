"""Hub names: what a cached start costs, and downloads and refusals from stand-ins for the hub."""

import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub.errors import OfflineModeIsEnabled

import model
from app.commands.launch import COMMAND
from model.checkpoints import open_checkpoint
from model.errors import UserError
from model.tokenizers import huggingface
from model.tokenizers.tokenizer import Vocabulary
from tests.checkpoints.samples import assert_reproduces, copy_of


def test_a_cached_start_imports_nothing_slow_and_the_tokenizer_no_torch():
    open_checkpoint("gpt2")
    program = """if True:
        import sys
        import model, model.networks.config, model.errors
        model.load_tokenizer("gpt2")
        assert "torch" not in sys.modules
        import model.checkpoints
        model.checkpoints.open_checkpoint("gpt2")
        assert not {"transformers", "torch._dynamo", "sympy", "huggingface_hub.hf_api"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The files of `someone/tiny`, and the list of those downloaded into an empty cache."""
    source, downloads = copy_of("hf-untied-relu", tmp_path), []
    huggingface.write(Vocabulary.of_text("abc"), source)
    (source / "pytorch_model.bin").touch()
    cached = tmp_path / "cache" / "models--someone--tiny"

    def download(repository, name):
        for folder in ("refs", "snapshots/0123"):
            (cached / folder).mkdir(parents=True, exist_ok=True)
        (cached / "refs/main").write_text("0123")
        if not (cached / "snapshots/0123" / name).exists():
            downloads.append(name)
            shutil.copy(source / name, cached / "snapshots/0123")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository: [p.name for p in source.iterdir()])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return source, downloads


def test_only_the_needed_files_are_fetched_and_only_once(repository):
    source, downloads = repository
    open_checkpoint("someone/tiny")
    assert sorted(downloads) == ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    shutil.rmtree(source)
    again = open_checkpoint("someone/tiny")
    assert (again.name, again.hub_id, again.vocab_size) == ("someone/tiny", "someone/tiny", 3)
    assert_reproduces("hf-untied-relu", again.network)


def test_another_architecture_is_refused_before_its_weights_are_fetched(repository):
    source, downloads = repository
    (source / "config.json").write_text('{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}')
    with pytest.raises(UserError, match="llama"):
        model.load("someone/tiny")
    assert downloads == ["config.json"]


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(401, "RepoNotFound", "check the name, or set HF_TOKEN"), (403, "GatedRepo", "accept its terms")],
)
def test_the_hubs_refusals_are_explained(status, code, advice, tmp_path):
    """Through the real client, whose endpoint is fixed at import."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        run = subprocess.run([*COMMAND, "generate", "Hi", "--model=someone/tiny"], env=env, capture_output=True)
        hub.shutdown()
    [line] = run.stderr.decode().splitlines()
    assert advice in line


def test_no_network(repository, monkeypatch):
    def fail(repository):
        raise OfflineModeIsEnabled("Cannot reach the hub. Details\nfollow")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", fail)
    with pytest.raises(UserError, match=r"could not be downloaded \(Cannot reach the hub\)"):
        model.load("someone/tiny")
