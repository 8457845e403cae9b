"""The time to the first token of `decode`'s model from a saved program, without PyTorch.

It counts importing Kiln, loading prefill and decode, and one step. Reading the weights onto the
device is not counted. Without a GPU the model is made small.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_CONTEXT = 1024
_TOKEN = 7


def _start(folder, device):
    """Runs in the new process, and prints the seconds of each part and the token."""
    import ml_dtypes  # noqa: F401  # it teaches NumPy the name bfloat16
    import numpy as np

    started = time.perf_counter()
    import kiln

    imported = time.perf_counter()
    decode = kiln.load(folder / "model.kiln")["decode"]
    loaded = time.perf_counter()
    arguments = []
    for number, parameter in enumerate(decode.signature.parameters):
        elements = np.fromfile(folder / str(number), parameter.type.dtype.name)
        arguments.append(kiln.asarray(elements.reshape(parameter.type.shape), device=device))
    ready = time.perf_counter()
    token = decode(*arguments).numpy().item()
    spent = imported - started, loaded - imported, time.perf_counter() - ready
    print(json.dumps([spent, token, "torch" in sys.modules]))


def main():
    import torch

    from benchmarks.jobs import Setup, llama
    from benchmarks.measure import Table
    from examples.language_model.export import Generator, link

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = llama(Setup(device, device == "cpu")).eval().requires_grad_(False)
    program, tensors = link(Generator(model, _CONTEXT).to(device), device)
    arguments = [*(x.detach() for x in tensors), torch.tensor([[_TOKEN]], device=device)]
    with tempfile.TemporaryDirectory() as name:
        program.save(Path(name, "model.kiln"))
        for number, tensor in enumerate(arguments):
            tensor.reshape(-1).view(torch.uint8).cpu().numpy().tofile(Path(name, str(number)))
        printed = subprocess.check_output([sys.executable, "-m", __spec__.name, name, device])
    spent, token, has_torch = json.loads(printed.splitlines()[-1])
    columns = dict.fromkeys(("import kiln", "load", "first step", "in all"), ".3f")
    table = Table(f"Seconds to the first token from a saved program on {device}.", columns)
    table.add("decode", *spent, sum(spent))
    return token == program["decode"](*arguments).item() and not has_torch


def run(_options):
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "ml_dtypes"))):
        print("\nSaved: skipped, since PyTorch, transformers or ml_dtypes is not installed")
        return True
    return main()


if __name__ == "__main__":
    if sys.argv[1:]:
        _start(Path(sys.argv[1]), sys.argv[2])
    else:
        sys.exit(0 if main() else 1)
