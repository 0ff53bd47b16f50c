import json
import threading

import torch
import transformers

from torch_harness import torch_device
from vramp._torch import arrival as torch_arrival
from vramp._transformers import weights as transformers_weights

SMALL = {"vocab_size": 800, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL, intermediate_size=100),
    "tied": lambda: transformers.LlamaConfig(
        **SMALL, intermediate_size=100, tie_word_embeddings=True
    ),
    "gpt2": lambda: transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0),
    "experts": lambda: transformers.MixtralConfig(
        **SMALL, intermediate_size=96, num_key_value_heads=2, num_local_experts=4
    ),
}


def save(folder, kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=torch.bfloat16)
    model.save_pretrained(folder, **options)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def own(folder, device="host", **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return model.to(torch_device(device))


def schedule_loads(monkeypatch, is_late, meanwhile=lambda: None):
    """from_pretrained's load ends before transformers wants the weights, or begins after that."""
    in_background = torch_arrival._in_background
    placeholders_for = transformers_weights.placeholders_for
    turn = threading.Semaphore(0)

    def scheduled(load):
        arrival = in_background(lambda: (not is_late or turn.acquire(timeout=60)) and load())
        if not is_late:
            arrival.exception()
        return arrival

    def placeholders_then_load(source):
        placeholders = placeholders_for(source)
        meanwhile()
        turn.release()
        return placeholders

    monkeypatch.setattr(torch_arrival, "_in_background", scheduled)
    monkeypatch.setattr(transformers_weights, "placeholders_for", placeholders_then_load)
