"""Reads /metrics."""

from prometheus_client.parser import text_string_to_metric_families


def scrape(server):
    """Each sample, by a name such as `errors_total:not_found`. Workers are added up."""
    response = server.http.get("/metrics")
    assert response.status_code == 200, response.text
    samples = {}
    for family in text_string_to_metric_families(response.text):
        for sample in family.samples:
            labels = [value for label, value in sample.labels.items() if label != "worker"]
            name = ":".join([sample.name.removeprefix("tokenline_"), *labels])
            samples[name] = samples.get(name, 0) + sample.value
    return samples


def growth(server, before):
    """How much each sample has grown since an earlier scrape."""
    return {name: value - before.get(name, 0) for name, value in scrape(server).items()}


def wait_for_worker_counters(server):
    """They come with heartbeats, so this waits for one that follows all earlier work."""
    server.wait_until_idle()
    with server.steps.held():
        request_id = server.client.submit(prompt="Hi", background=True)
        server.wait_for_sequences(1)
        server.client.cancel(request_id)
        server.wait_for_sequences(0)
