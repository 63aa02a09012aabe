"""The features that set the oldest supported Pillow, MuJoCo and Pooch."""

import hashlib
import http.server
import threading

import jax
import numpy as np
import pytest
from PIL import Image

import metajax
from metajax.data.readers import files
from metajax.rl import robots

pytestmark = pytest.mark.core


def test_avif_images_are_decoded(tmp_path):
    for name in ("train/red", "test/blue"):
        (directory := tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), directory.name).save(directory / "0.avif")
    splits = metajax.load_image_classes(tmp_path / "images", image_size=4)
    assert np.allclose(splits["test"].examples, [0, 0, 255], atol=5)


def test_ant_has_contact_sensors():
    environment = robots.make_locomotion_environment("ant", "vel")
    _, observation = jax.jit(environment.reset)(jax.random.key(0), 1.0)
    assert observation.shape == (125,)
    assert np.isfinite(observation).all()


def test_download_is_retried_after_a_server_error(monkeypatch):
    statuses = [503, 200]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b"contents")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/archive.zip"
        try:
            path = files.download_file("data", url, hashlib.sha256(b"contents").hexdigest(), "")
        finally:
            server.shutdown()
    assert (path.read_bytes(), statuses) == (b"contents", [])
