"""An ordinary transformers server, which knows nothing of vramp.

python llm_server.py MODEL

It prints its port. GET /1,2,3 continues those tokens, and answers with a digest of the last logits.
"""

import hashlib
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16, device_map="cuda")


class Handler(BaseHTTPRequestHandler):
    @torch.inference_mode()
    def do_GET(self) -> None:
        tokens = [int(token) for token in self.path[1:].split(",")]
        for _ in range(2):
            logits = model(torch.tensor([tokens], device="cuda")).logits[0, -1].float().cpu()
            tokens.append(int(logits.argmax()))
        self.send_response(200 if logits.isfinite().all() else 500)
        self.end_headers()
        self.wfile.write(f"{tokens} {hashlib.sha256(logits.numpy()).hexdigest()}".encode())

    def log_message(self, *details: object) -> None:
        pass


with HTTPServer(("127.0.0.1", 0), Handler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
