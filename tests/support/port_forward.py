"""The kubelet's side of a port-forward, for a real API server to pass the request on to. Every pod is on loopback."""

import asyncio
import contextlib
import ssl
import threading

from aiohttp import web


async def _forward(request):
    port = int(request.query["port"])
    stream = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
    await stream.prepare(request)
    for channel in (b"\0", b"\1"):
        await stream.send_bytes(channel + port.to_bytes(2, "little"))
    first = await stream.receive_bytes()
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError as error:
        await stream.send_bytes(b"\1" + f"error forwarding port {port}: {error}".encode())
    else:
        with contextlib.closing(writer):
            writer.write(first[1:])
            while data := await reader.read(1000):
                await stream.send_bytes(b"\0" + data)
    await stream.close()
    return stream


@contextlib.contextmanager
def port_forwarder(certificate):
    """Yields the port to give as a node's kubelet endpoint. The API server does not check the certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    application = web.Application()
    application.router.add_get("/portForward/{namespace}/{pod}", _forward)
    runner, loop = web.AppRunner(application), asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield runner.addresses[0][1]
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
