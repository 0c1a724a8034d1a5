"""One reading of a metrics page."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            self.text = response.read().decode()
        self.families = list(text_string_to_metric_families(self.text))

    def samples(self, name, **labels):
        return [
            sample
            for family in self.families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def __call__(self, name, **labels):
        """Return the sum over the series that have these labels."""
        return sum(sample.value for sample in self.samples(name, **labels))
