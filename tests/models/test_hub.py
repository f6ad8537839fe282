"""What touches the network, and what does not."""

import functools
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from hub import Hub
from support import run_python
from tiny import tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from twinyoke.attention import Window
from twinyoke.models import apply, load, loading, save
from twinyoke.models.saving import plan_of


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    factory, hub = huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY, Hub()
    hub.install()
    yield hub
    huggingface_hub.set_client_factory(factory)


def test_importing_and_local_folders_ask_the_hub_nothing(tmp_path):
    for family in ("llama", "gpt_neo"):
        for part in (tiny_model(family), tiny_tokenizer()):
            part.save_pretrained(tmp_path / family)
    program = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[1])!r})
        from hub import Hub
        (hub := Hub()).install()
        from twinyoke.cli import main
        from twinyoke.models import load
        for family in ("llama", "gpt_neo"):
            for command in ("convert NAME --out NAME2 --lossless", "generate NAME2 --prompt a"):
                sys.argv = ["twinyoke", *command.replace("NAME", family).split(), "--device", "cpu"]
                try:
                    main()
                except SystemExit as stop:
                    assert not stop.code
            load(family + "2", dtype="bfloat16")
        assert not hub.requests, hub.requests
    """
    run_python(program, cwd=tmp_path)


def test_a_plan_is_found_on_the_hub(hub, cli):
    model = apply(tiny_model(), Window(8))
    save(model, "fast", tokenizer=tiny_tokenizer())
    hub.add("someone/fast", "fast")
    for loaded in (load("someone/fast"), AutoModelForCausalLM.from_pretrained("someone/fast")):
        assert plan_of(loaded) == plan_of(model) and loaded.name_or_path == "someone/fast"
    status, _, err = cli("generate someone/fast --prompt The --max-new-tokens 2")
    assert status == 0 and "stock attention" not in err
    with pytest.raises(FileNotFoundError, match="no folder someone/other, and as a model's name"):
        load("someone/other")


def test_a_model_on_the_hub_keeps_its_side_files(hub, cli):
    tiny_model().save_pretrained("stock", max_shard_size="200KB")
    tiny_tokenizer().save_pretrained("stock")
    hub.add("someone/stock", "stock")
    hub.repositories["someone/stock"] |= {
        "LICENSE": b"terms",
        "onnx/model.onnx": b"1",
        "pytorch_model.bin": b"2",
    }
    assert cli("convert someone/stock --out fast --lossless")[0] == 0
    assert Path("fast/LICENSE").read_bytes() == b"terms" and plan_of(load("fast"))
    assert not [request for request in hub.requests if request.endswith((".onnx", ".bin"))]


def test_a_repository_of_pickles_is_refused_before_any_service_hears_of_it(hub, cli):
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("stock")
    Path("stock/model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), "stock/pytorch_model.bin")
    hub.add("someone/old", "stock")
    for command in ("convert someone/old --out fast --lossless", "generate someone/old --prompt a"):
        status, _, err = cli(command)
        assert status == 1 and "no weights in safetensors" in err
    assert all(request.startswith(("GET", "HEAD")) and "someone/old" in request for request in hub.requests)
    assert not [request for request in hub.requests if "discussions" in request or ".bin" in request]


@pytest.mark.parametrize("way", ["push_to_hub", "save_pretrained"])
def test_pushing_sends_the_plan(hub, way, monkeypatch, tmp_path):
    def create_commit(api, repo_id, operations, **_):
        hub.repositories[repo_id] = {x.path_in_repo: Path(x.path_or_fileobj).read_bytes() for x in operations}

    monkeypatch.setattr(
        huggingface_hub.HfApi, "create_repo", lambda api, name, **_: SimpleNamespace(repo_id=name)
    )
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", create_commit)
    for module in ("utils.hub", "modeling_utils"):  # The older releases import the functions by name.
        for name in ("create_repo", "create_commit"):
            function = functools.partial(getattr(huggingface_hub.HfApi, name), None)
            monkeypatch.setattr(f"transformers.{module}.{name}", function, raising=False)
    model, hub.repositories["someone/fast"] = apply(tiny_model(), Window(8)), {}
    if way == "push_to_hub":
        model.push_to_hub("someone/fast")
    else:
        model.save_pretrained(tmp_path / "fast", push_to_hub=True, repo_id="someone/fast")
    assert plan_of(load("someone/fast")) == plan_of(model)
