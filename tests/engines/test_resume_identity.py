"""A stream goes on only on the weights and the adapter that it began on."""

import shutil

from tests.support import tiny_models
from tests.support.servers import ServerThread, refused
from tokenwire_backends import LoadOptions
from tokenwire_backends.transformers.backend import create

REQUEST = {"prompt": "Good morning all", "temperature": 0, "max_tokens": 6, "suppress_eos": True}


def first_half(client, **options):
    whole = client.complete(**REQUEST, **options)
    token = whole.choices[0].start.resume_token
    return {"resume_token": token, "token_ids": whole.token_ids[:3]}, whole.token_ids[3:]


def test_an_adapter_is_matched_by_its_content(engines, tiny_model, tmp_path):
    engines.require("transformers")
    one, two = (
        tiny_models.save_adapter(tmp_path / f"{n}", tiny_model(), "lora", n) for n in (1, 2)
    )
    copy = shutil.copytree(one, tmp_path / "copy")

    def serve(**adapters):
        paths = {name: str(path) for name, path in adapters.items()}
        backend = create(LoadOptions(model=str(tiny_model()), device="cpu", adapters=paths))
        return ServerThread(backend, adapters=[f"{name}={path}" for name, path in paths.items()])

    with serve(kept=one, retrained=one) as first, serve(kept=copy, retrained=two) as second:
        for adapter in ("", "kept"):
            held, rest = first_half(first.client, adapter=adapter)
            assert second.client.complete(**REQUEST, adapter=adapter, resume=held).token_ids == rest
        held, _ = first_half(first.client, adapter="retrained")
        with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
            second.client.complete(**REQUEST, adapter="retrained", resume=held)
        with refused("FAILED_PRECONDITION", "RESUME_MISMATCH", "resume"):
            second.client.complete(**REQUEST, adapter="kept", resume=held)
