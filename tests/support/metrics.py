from prometheus_client.parser import text_string_to_metric_families


def parse_metrics(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def metric(text, name, **labels):
    """The value of the one series with this name and these labels, or None."""
    values = [s.value for s in parse_metrics(text) if s.name == name and labels.items() <= s.labels.items()]
    assert len(values) <= 1
    return values[0] if values else None
