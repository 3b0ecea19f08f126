"""Downloads and partial snapshots, with the Hub's client talking to an in-process mock."""

import hashlib
import json
import types

import httpx2
import huggingface_hub
import pytest
import tokenizers
from huggingface_hub import constants
from huggingface_hub.utils import _http

from tilery import TileryError, llm
from tilery.llm.hub import locate_checkpoint

REPOSITORY, COMMIT = "example/tiny", "a" * 40
TEMPLATE_FILES = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]


@pytest.fixture
def hub(checkpoint, model, tmp_path, monkeypatch):
    """Return the mock's state. A request fails with the status in `failures` for its file."""
    files = {path.name: path.read_bytes() for path in checkpoint.directory.iterdir()}
    files["tokenizer.json"] = tokenizers.Tokenizer(tokenizers.models.BPE()).to_str().encode()
    files |= {name: name.encode() for name in (*TEMPLATE_FILES, "pytorch_model.bin")}
    state = types.SimpleNamespace(files=files, failures={}, request_count=0, is_online=True)

    def handle_request(request):
        state.request_count += 1
        if not state.is_online:
            raise httpx2.ConnectError("The network is unreachable.")
        path, headers = request.url.path, {"X-Repo-Commit": COMMIT}
        name = "listing" if "/tree/" in path else path.split("/", 5)[-1]
        if name in state.failures:
            return httpx2.Response(state.failures[name])
        if name == "listing":
            entries = [{"type": "file", "path": x, "size": len(files[x]), "oid": x} for x in files]
            return httpx2.Response(200, json=entries)
        if path.startswith("/api/"):
            return httpx2.Response(200, json={"id": REPOSITORY, "sha": COMMIT})
        if name not in files:
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha256(files[name]).hexdigest()
        return httpx2.Response(200, headers=headers, content=files[name])

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(handle_request))
    )
    yield state
    huggingface_hub.set_client_factory(_http.default_client_factory)


def download_without_templates(hub):
    for name in hub.files.keys() - TEMPLATE_FILES:
        huggingface_hub.hf_hub_download(REPOSITORY, name)


@pytest.mark.parametrize("failures", [{}, {"listing": 404}], ids=["listing", "no listing"])
def test_downloaded_model_loads_without_any_request(hub, failures):
    hub.failures = failures
    snapshot = locate_checkpoint(REPOSITORY)
    assert (snapshot / "chat_template.jinja").exists()
    assert not (snapshot / "pytorch_model.bin").exists()
    hub.request_count = 0
    assert locate_checkpoint(REPOSITORY) == snapshot and hub.request_count == 0


def test_partial_snapshot_gets_its_templates(hub):
    download_without_templates(hub)
    expected = dict(zip(["default", "tool_use"], TEMPLATE_FILES))
    assert llm.load(REPOSITORY).tokenizer.chat_template == expected


@pytest.mark.parametrize("name", [*TEMPLATE_FILES, "model.safetensors"])
def test_failed_download_raises_and_is_resumed(hub, name):
    hub.failures = {name: 403}
    for hub.is_online in (True, False):
        with pytest.raises(TileryError, match=f"Cannot download {name}"):
            locate_checkpoint(REPOSITORY)
    hub.failures, hub.is_online = {}, True
    assert (locate_checkpoint(REPOSITORY) / name).read_bytes() == hub.files[name]


def test_offline_snapshot_of_unknown_completeness_does_not_report_no_template(hub):
    download_without_templates(hub)
    hub.is_online = False
    model = llm.load(REPOSITORY)
    assert model.tokenizer.encode("") == []
    with pytest.raises(TileryError, match="may be incomplete"):
        model.tokenizer.chat([{"role": "user", "content": ""}])
    assert llm.load(model.directory).tokenizer.chat_template is None


def test_model_without_template_loads_offline(hub):
    for name in TEMPLATE_FILES:
        del hub.files[name]
    huggingface_hub.snapshot_download(REPOSITORY)
    hub.request_count = 0
    assert llm.load(REPOSITORY).tokenizer.chat_template is None and hub.request_count == 0


def test_all_shards_are_downloaded(hub):
    shards = {"a": "first.safetensors", "b": "second.safetensors"}
    hub.files |= dict.fromkeys(shards.values(), hub.files.pop("model.safetensors"))
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    snapshot = locate_checkpoint(REPOSITORY)
    assert all((snapshot / name).exists() for name in shards.values())
