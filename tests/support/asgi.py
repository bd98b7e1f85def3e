"""The gateway's ASGI app in this process, for requests that it answers by itself."""

from types import SimpleNamespace

import httpx2

from gateway.app import create_app, create_routers
from gateway.auth import Authenticator
from gateway.model_directory import ModelDirectory
from gateway.request_service import RequestService
from tokenline.protocol.models import DEFAULT_MODEL, ModelCard
from tokenline.runtime.settings import Settings
from tokenline.runtime.tracing import Tracer


def one_model_directory(settings):
    """As it is once a broker with the same settings has been heard."""
    directory = ModelDirectory(settings)
    directory.observe((ModelCard(DEFAULT_MODEL, settings.model_names, settings.model),))
    return directory


def build_app():
    """With default settings, and neither Redis nor a broker: a request that needs one raises."""
    settings = Settings()
    broker = SimpleNamespace(models=one_model_directory(settings))
    routers = create_routers(RequestService(None, broker, settings))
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
