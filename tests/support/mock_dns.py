"""A DNS server on loopback, for a name that has several addresses or is late to appear."""

import socket
import socketserver
import struct
import threading

_HEADER = struct.Struct(">6H")
_RECORD = struct.Struct(">HHHIH4s")
_TYPE_A, _CLASS_IN, _NAME_OF_QUESTION = 1, 1, 0xC000 | _HEADER.size
_FOUND, _NO_SUCH_NAME = 0x8180, 0x8183


class MockDns(socketserver.UDPServer):
    """It denies that any name exists for `failures` lookups, and then answers with `hosts`."""

    def __init__(self, hosts=("127.0.0.1",), failures=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hosts, self.failures = hosts, failures
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def target(self, port):
        return f"dns://127.0.0.1:{self.server_address[1]}/replicas.test.:{port}"

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(socketserver.DatagramRequestHandler):
    def handle(self):
        query = self.rfile.read()
        name_end = query.index(0, _HEADER.size) + 1
        wants_address = struct.unpack_from(">H", query, name_end) == (_TYPE_A,)
        exists = not self.server.failures
        self.server.failures -= wants_address and not exists
        records = [
            _RECORD.pack(_NAME_OF_QUESTION, _TYPE_A, _CLASS_IN, 0, 4, socket.inet_aton(host))
            for host in self.server.hosts
            if exists and wants_address
        ]
        flags = _FOUND if exists else _NO_SUCH_NAME
        header = _HEADER.pack(_HEADER.unpack_from(query)[0], flags, 1, len(records), 0, 0)
        self.wfile.write(header + query[_HEADER.size : name_end + 4] + b"".join(records))
