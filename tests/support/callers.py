"""A scripted server, and the tenant that it finds for a call over each API."""

import ssl
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import grpc

from tests.support.http_client import connect
from tests.support.servers import TIMEOUT
from tokenwire.v1 import generation_pb2 as pb
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub
from tools.ports import free_port


def bearer(token):
    return ("authorization", f"Bearer {token}")


@dataclass
class Identity:
    """A client's key and certificates, in one file, and the authority that it trusts."""

    pem: Path
    trusted: Path

    def for_grpc(self):
        pem = self.pem.read_bytes()
        return grpc.ssl_channel_credentials(self.trusted.read_bytes(), pem, pem)

    def for_http(self):
        context = ssl.create_default_context(cafile=self.trusted)
        context.load_cert_chain(self.pem)
        return context


class WatchedServer:
    """Each call gives the tenant in its record, or the reason for which it was refused."""

    def __init__(self, scripted, **settings):
        self.target = f"127.0.0.1:{free_port()}"
        ports = {"listen": (self.target,), "http_listen": (f"127.0.0.1:{free_port()}",)}
        paths = {name: str(value) for name, value in settings.items() if isinstance(value, Path)}
        _, self.server = scripted(settings=ports | settings | paths)
        self._tenants = []
        service = self.server.server.service
        open_call = service.call

        def watched(record):
            self._tenants.append(record.tenant)
            return open_call(record)

        service.call = watched

    def tenant(self, *headers, identity=None):
        """Both APIs must agree."""
        with self.channel(identity) as channel, closing(self.connection(identity)) as connection:
            found = self.over_grpc(channel, *headers)
            assert self.over_http(connection, *headers) == found
        return found

    def channel(self, identity=None, *options):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
        if identity:
            return grpc.secure_channel(self.target, identity.for_grpc(), options)
        return grpc.insecure_channel(self.target, options)

    def connection(self, identity=None):
        return connect(self.server, identity and identity.for_http())

    def over_grpc(self, channel, *headers):
        try:
            stub = GenerationServiceStub(channel)
            stub.GetModel(pb.GetModelRequest(), metadata=headers, timeout=TIMEOUT)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.UNAUTHENTICATED:
                raise
            return dict(error.trailing_metadata())["tokenwire-error"]
        return self._tenants.pop()

    def over_http(self, connection, *headers):
        connection.putrequest("GET", "/v1/models")
        for header in headers:
            connection.putheader(*header)
        connection.endheaders()
        response = connection.getresponse()
        response.read()
        assert response.status in (200, 401)
        return response.headers["tokenwire-error"] or self._tenants.pop()
