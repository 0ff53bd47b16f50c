"""A diffusers pipeline with model CPU offload, behind HTTP. It knows nothing of vramp.

python bench/diffusers_server.py MODEL PORT

POST {"prompt": "..."} makes an image, and answers with a digest of its pixels.
"""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import diffusers
import torch

pipeline = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1], torch_dtype=torch.float16)
pipeline.set_progress_bar_config(disable=True)
pipeline.enable_model_cpu_offload()
one_at_a_time = threading.Lock()


def digest_of_image(prompt: str) -> str:
    with one_at_a_time:
        seeded = torch.Generator().manual_seed(0)
        [image] = pipeline(prompt, num_inference_steps=4, generator=seeded, output_type="np").images
    if not image.std() > 0:
        raise ValueError("the image is blank, so comparing it would show nothing")
    return hashlib.sha256(image.tobytes()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reply("ready")

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(digest_of_image(request["prompt"]))

    def reply(self, answer: str) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64


Server(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
