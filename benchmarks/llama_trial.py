"""The trial whose memory llama.py measures. Each of its ranks keeps its own peak in a file."""

import re
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # An idle worker has it loaded, and so does the process it is compared with.
from transformers import LlamaConfig, LlamaForCausalLM

UPDATES = 3


def llama(width: int, layers: int, words: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": words}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes, **heads)
    return LlamaForCausalLM(config)


def text(samples: int, length: int, words: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(words, (samples, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def adamw(weights: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights, 1e-4)


def own_loss(outputs: Any, batch: Any) -> Any:
    return outputs.loss


def peak_bytes() -> int:
    """Return the most resident memory of this process since `idle_bytes`."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def idle_bytes() -> int:
    """Return the resident memory of this process, and count its peak from here on."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def _watch(file: Path, idle: int) -> None:
    """The last checkpoint is written after the last report, so this outlives the trial."""
    while True:
        file.with_suffix(".new").write_text(str(peak_bytes() - idle))
        file.with_suffix(".new").replace(file)
        time.sleep(0.02)


def main(trial: Any) -> None:
    sizes = [trial.params[name] for name in ("width", "layers", "words")]
    file = Path(trial.params["folder"], f"{trial.rank}.peak")
    threading.Thread(target=_watch, args=(file, idle_bytes()), daemon=True).start()
    with torch.device("meta"):
        model = llama(*sizes)
    trainer = trial.parallelize(model, optimizer=adamw, loss=own_loss)
    for _ in trial.steps():
        trial.report(loss=float(trainer.step(text(4, 32, sizes[-1]))))
