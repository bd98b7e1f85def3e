"""The gateway's ASGI app in this process, for requests that it answers by itself."""

import httpx2

from gateway.api.kserve.inference import Inference
from gateway.app import create_app
from gateway.callers import Callers
from gateway.request_service import RequestService
from tokenline.runtime.settings import Settings
from tokenline.runtime.tracing import Tracer


def build_app():
    """With default settings, and neither Redis nor a broker: a request that needs one raises."""
    service = RequestService(None, None, Settings())
    return create_app(service, Inference(service), Callers([], Tracer("gateway", None)))


class InProcessClient:
    """Every request runs on the runner's loop, to which the app binds itself."""

    def __init__(self, runner):
        self._runner = runner
        self._http = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(build_app()), base_url="http://gateway"
        )

    def request(self, method, path, **options):
        return self._runner.run(self._http.request(method, path, **options))

    def post(self, path, **options):
        return self.request("POST", path, **options)
