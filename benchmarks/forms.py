"""python -m benchmarks.forms: time, peak memory and /ping while JSON with a large image becomes multipart."""

import base64
import http.client
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.apps import GATEWAY, Running, noise_png, peak_bytes, running

MEGABYTES, REPEATS = (6.25, 12.5, 25, 50, 74), 5


def seconds_for(server: Running, path: str, body: bytes = b"") -> float:
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    started = time.perf_counter()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(response.read())
    connection.close()
    return time.perf_counter() - started


def main() -> None:
    with running("benchmarks.apps:engine") as engine, ThreadPoolExecutor(1) as sender:
        for megabytes in MEGABYTES:
            image = base64.b64encode(noise_png(int(megabytes * 2**20)))
            body = (
                '{"prompt": "a fox 🦊", "image_reference": {"image_url": "data:image/png;base64,%s"}}'.encode() % image
            )
            with running(GATEWAY, OMNI_SM_UPSTREAM=engine.url) as gateway:
                before, times, pings = peak_bytes(gateway.process.pid), [], []
                for _ in range(REPEATS):
                    request = sender.submit(seconds_for, gateway, "/v1/videos/sync", body)
                    while not request.done():
                        pings.append(seconds_for(gateway, "/ping"))
                        time.sleep(0.002)
                    times.append(request.result())
                took, growth = statistics.median(times), peak_bytes(gateway.process.pid) - before
            print(
                f"{megabytes:5} MB image: {took:.2f} s ({1000 * took / megabytes:.1f} ms/MB), peak memory "
                f"{growth / len(body):.1f}x the body, slowest of {len(pings)} pings {1000 * max(pings):.0f} ms"
            )


if __name__ == "__main__":
    main()
