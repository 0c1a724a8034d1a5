"""A query that was written for a release's metrics still finds its series."""

import pytest

from tests.support.http_client import COMPLETIONS, Call, body_for
from tests.support.servers import refused


def scrape_after_calls(server):
    """Scrape after some calls, since a metric with labels has no series until a call touches it."""
    client = server.client
    client.tokenize("cracker")
    client.complete(messages=[{"role": "user", "content": "cracker"}], request_id="chat")
    list(client.generate("cracker", max_tokens=3, request_id="text"))
    with refused("INTERNAL", "JOB_FAILED"):
        client.complete("fail", request_id="failure")
    assert Call(server, COMPLETIONS, body_for(COMPLETIONS, unheard_of=1)).json["choices"]
    for request_id in ("chat", "text", "failure"):
        server.logged(request_id)
    return server.metrics()


def has_series(scrape, family, sample):
    """Return whether the scrape still has the sample's series.

    The series may have gained labels. Of the old ones, only a version may have another value.
    """
    kept = {key: value for key, value in sample.labels.items() if not key.endswith("_version")}
    types = {other.name: other.type for other in scrape.families}
    return types.get(family.name) == family.type and any(
        found.labels.keys() >= sample.labels.keys() for found in scrape.samples(sample.name, **kept)
    )


def test_every_released_series_keeps_its_name_type_and_labels(plugin_servers):
    old, new = map(scrape_after_calls, plugin_servers("token-parrot"))
    assert [family.name for family in old.families if not family.samples] == []
    assert old("tokenwire_kv_cache_usage_ratio") == new("tokenwire_kv_cache_usage_ratio") == 0.5
    series = [(family, sample) for family in old.families for sample in family.samples]
    assert [sample for family, sample in series if not has_series(new, family, sample)] == []


@pytest.mark.parametrize("backend", ["llama-cpp", "transformers"])
def test_an_engine_keeps_the_versions_that_label_the_model_info(real_servers, backend):
    old, new = (set(server.client.get_model().versions) for server in real_servers(backend))
    assert new >= old
