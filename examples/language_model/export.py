"""Exports a language model of `transformers` for main.c, which then needs no Python.

It writes model.o and model.h, the weights, the vocabulary, and settings.h with the prompt. It also
prints the text that the model itself generates, to compare with.
"""

import argparse
import itertools
from pathlib import Path

import torch
import transformers

import kiln

ALIGNMENT = 256  # bytes
C_TYPES = {torch.float32: "float", torch.int64: "int64_t"}
C_TYPES |= dict.fromkeys((torch.float16, torch.bfloat16), "uint16_t")


class Window(transformers.Cache):
    """Stores new keys and values in the buffers of a `Generator`, at given positions."""

    def __init__(self, generator, positions):
        super().__init__(layers=[])
        self.generator, self.positions = generator, positions

    def update(self, keys, values, layer, *_args, **_kwargs):
        return tuple(
            getattr(self.generator, f"{name}_{layer}").index_copy_(2, self.positions, new)
            for name, new in (("keys", keys), ("values", values))
        )


class Generator(torch.nn.Module):
    """Reads tokens, and returns the likeliest next one. Its buffers hold the text so far."""

    def __init__(self, model, context):
        super().__init__()
        self.model, self.context, self.restarts = model, context, False
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.register_buffer("length", torch.zeros((), dtype=torch.int64))
        for layer, name in itertools.product(range(config.num_hidden_layers), ("keys", "values")):
            empty = torch.zeros(1, heads, context, width, dtype=model.dtype)
            self.register_buffer(f"{name}_{layer}", empty)

    def forward(self, tokens):
        if self.restarts:
            self.length.zero_()
        positions = self.length + torch.arange(tokens.shape[1], device=tokens.device)
        self.length += tokens.shape[1]
        places = torch.arange(self.context, device=tokens.device)
        logits = self.model(
            tokens,
            position_ids=positions[None],
            attention_mask=(places <= positions[:, None])[None, None],
            past_key_values=Window(self, positions),
            logits_to_keep=1,
        ).logits
        return logits.argmax(-1)


def link(generator, target):
    """Returns the program, and the tensors that both of its functions take before the tokens."""
    compiler = kiln.Compiler(target)
    length = torch.export.Dim("length", min=1, max=generator.context)
    for name, count, sizes in ("prefill", 4, ({1: length},)), ("decode", 1, None):
        generator.restarts = name == "prefill"
        tokens = generator.length.new_zeros(1, count)
        exported = torch.export.export(generator, (tokens,), dynamic_shapes=sizes)
        compiler.add(kiln.Module.from_torch(exported, name=name))
    tensors = exported.state_dict | exported.constants
    specs = exported.graph_signature.input_specs
    return compiler.link(), [tensors[spec.target] for spec in specs if spec.target]


def write_weights(path, tensors):
    """Returns, in C, a pointer to each tensor in the file's contents. Tied weights share one."""
    offsets = {}
    with path.open("wb") as file:
        for tensor in tensors:
            if tensor.data_ptr() not in offsets:
                offsets[tensor.data_ptr()] = file.tell()
                file.write(tensor.detach().reshape(-1).view(torch.uint8).numpy())
                file.write(bytes(-file.tell() % ALIGNMENT))
    return [f"({C_TYPES[x.dtype]}*)((base) + {offsets[x.data_ptr()]})" for x in tensors]


def spellings(tokenizer):
    """The bytes of each token. A byte-level vocabulary has a printable character for each byte."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    bytes_of = {chr(byte): bytes([byte]) for byte in printable}
    bytes_of |= {chr(256 + number): bytes([byte]) for number, byte in enumerate(others)}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    return [b"".join(bytes_of.get(c) or c.encode() for c in token) for token in tokens]


def export(model, vocabulary, prompt, folder, *, target, context):
    """`vocabulary` has the bytes of each token, and `prompt` is a list of tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    program, tensors = link(Generator(model.eval(), context), target)
    program.export_object(folder / "model.o")
    pointers = write_weights(folder / "weights.bin", tensors)
    starts = torch.tensor([0, *itertools.accumulate(map(len, vocabulary))])
    (folder / "vocabulary.bin").write_bytes(starts.numpy().tobytes() + b"".join(vocabulary))
    ends = model.generation_config.eos_token_id
    ends = torch.tensor([] if ends is None else ends).reshape(-1).tolist()
    device = {"cpu": "CPU", "cuda": "CUDA", "hip": "ROCM"}[program["decode"].signature.device]
    settings = {
        "DEVICE": f"KILN_{device}",
        "CONTEXT": context,
        "VOCABULARY": len(vocabulary),
        "PROMPT": ", ".join(map(str, prompt)),
        "IS_END(token)": f"({' || '.join(f'(token) == {end}' for end in ends) or 0})",
        "STATE(base)": ", \\\n  ".join(pointers),
    }
    lines = [f"#define MODEL_{name} {value}\n" for name, value in settings.items()]
    (folder / "settings.h").write_text("".join(lines))


def greedy_tokens(model, prompt, count):
    tokens = torch.tensor([prompt])
    settings = {"do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0}
    mask = torch.ones_like(tokens)
    return model.generate(tokens, attention_mask=mask, max_new_tokens=count, **settings)[0].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The potter opened the kiln and found")
    parser.add_argument("--target", default="cpu", help="such as cpu:x86-64-v3 or cuda:sm_90")
    parser.add_argument("--context", type=int, default=256, help="the most tokens of a text")
    parser.add_argument("--tokens", type=int, default=30, help="how many the model generates here")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    prompt = tokenizer(options.prompt).input_ids
    vocabulary = spellings(tokenizer)
    export(
        model, vocabulary, prompt, options.folder, target=options.target, context=options.context
    )
    tokens = greedy_tokens(model, prompt, options.tokens)
    print(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


if __name__ == "__main__":
    main()
