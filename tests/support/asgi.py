"""The gateway's ASGI app in this process, for requests that it answers by itself."""

import httpx2

from gateway.app import create_app, create_routers
from gateway.auth import Authenticator
from gateway.request_service import RequestService
from tokenline.runtime.settings import Settings
from tokenline.runtime.tracing import Tracer


def build_app():
    """With default settings, and neither Redis nor a broker: a request that needs one raises."""
    settings = Settings()
    routers = create_routers(RequestService(None, None, settings))
    return create_app(routers, Authenticator([], Tracer("gateway", None)), settings)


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
