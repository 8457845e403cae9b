"""The whole jobs that people run, with random weights. benchmarks/job_runs.py times them.

Each function takes a `Setup`, and gives a function of `compile` that returns a step of the job.
`compile` wraps a module or a function, and for eager does nothing. A step returns one tensor.
"""

import dataclasses
import functools

import torch
import transformers
from torch.nn import functional

# Of transformers, to be imported ahead.
MODELS = ("llama", "olmoe", "bert", "resnet", "convnext", "t5", "vit")


@dataclasses.dataclass(frozen=True)
class Setup:
    device: str
    is_small: bool  # as on a CPU

    @property
    def dtype(self):
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    def size(self, full, small):
        return small if self.is_small else full

    def model(self, kind, config, dtype=None):
        with torch.device(self.device):
            return getattr(transformers, kind).from_config(config, dtype=dtype or self.dtype)

    def ids(self, *shape):
        return torch.randint(1000, shape, device=self.device)

    def images(self, dtype):
        batch, side = self.size((128, 224), (2, 64))
        pixels = torch.randn(batch, 3, side, side, device=self.device, dtype=dtype)
        return pixels.contiguous(memory_format=torch.channels_last)


@dataclasses.dataclass(frozen=True)
class Job:
    make: object
    gib: int  # about the most GPU memory that one process takes for it
    replays: bool = False  # whether the compilers run it with mode="reduce-overhead"
    draws: bool = False  # random numbers, so that Inductor's result is not eager's
    needs_gpu: bool = False


JOBS = {}


def _job(**traits):
    def register(make):
        JOBS[make.__name__] = Job(make, **traits)
        return make

    return register


def _calling(function, *arguments):
    return lambda compile: functools.partial(compile(function), *arguments)


def _inference(model, field, **inputs):
    model.eval().requires_grad_(False)

    def steps(compile):
        runner = compile(model)
        return lambda: runner(**inputs)[field]

    return steps


def _training(setup, model, **inputs):
    """Forward and backward with float32 weights, on a GPU under autocast."""
    model.train()

    def step(runner):
        model.zero_grad()
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.device == "cuda"):
            loss = runner(**inputs).loss
        loss.backward()
        return loss.detach()

    return lambda compile: functools.partial(step, compile(model))


# ---- Decoding


def llama(setup, layers=16, dtype=None, **settings):
    """Of a billion weights, with all 16 layers."""
    config = transformers.LlamaConfig(
        hidden_size=setup.size(2048, 128),
        intermediate_size=setup.size(8192, 256),
        num_hidden_layers=setup.size(layers, 2),
        num_attention_heads=setup.size(32, 4),
        num_key_value_heads=setup.size(8, 2),
        vocab_size=setup.size(128256, 1000),
        tie_word_embeddings=True,
        **settings,
    )
    return setup.model("AutoModelForCausalLM", config, dtype)


def _decoding(setup, model, batch=1):
    """The token after 512 others, with a static cache of twice that length."""
    model.eval().requires_grad_(False)
    cache = transformers.StaticCache(model.config, max_cache_len=1024)
    model(setup.ids(batch, 512), past_key_values=cache, logits_to_keep=1)
    for layer in cache.layers:
        for tensor in (layer.keys, layer.values, layer.cumulative_length):
            torch._dynamo.mark_static_address(tensor)
    lengths = [layer.cumulative_length for layer in cache.layers]

    def next_scores(token, position):
        for length in lengths:  # rewinds the cache, so that each step is the same
            length.copy_(position[0, 0])
        return model(token, position_ids=position, past_key_values=cache).logits[:, -1]

    return _calling(next_scores, setup.ids(batch, 1), torch.tensor([[512]], device=setup.device))


def _quantised(weight, largest):
    """Integers of at most this magnitude, and a scale for each run along the last axis."""
    scale = weight.abs().amax(-1, keepdim=True) / largest
    return (weight.float() / scale).round().clamp(-largest, largest), scale


class Int8Linear(torch.nn.Module):
    """A scale for each row."""

    def __init__(self, weight):
        super().__init__()
        codes, scale = _quantised(weight, 127)
        self.codes = torch.nn.Buffer(codes.to(torch.int8))
        self.scale = torch.nn.Buffer(scale.flatten())

    def forward(self, x):
        return functional.linear(x, self.codes.to(x.dtype)) * self.scale


class Int4Linear(torch.nn.Module):
    """Two weights in a byte, and a scale for each 128 of a row."""

    def __init__(self, weight):
        super().__init__()
        codes, scale = _quantised(weight.unflatten(1, (-1, 128)), 7)
        nibbles = (codes + 8).to(torch.uint8)
        self.pairs = torch.nn.Buffer(nibbles[..., ::2] | nibbles[..., 1::2] << 4)
        self.scale = torch.nn.Buffer(scale)

    def forward(self, x):
        nibbles = torch.stack([self.pairs & 15, self.pairs >> 4], -1).flatten(2)
        return functional.linear(x, ((nibbles.to(x.dtype) - 8) * self.scale).flatten(1))


def _with_linears(model, kind):
    """All but the last, whose weights are the embedding's."""
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            model.model.set_submodule(name, kind(layer.weight.detach()))
    return model


@_job(gib=4, replays=True)
def decode(setup):
    return _decoding(setup, llama(setup))


@_job(gib=5, replays=True)
def decode_batch_8(setup):
    return _decoding(setup, llama(setup), batch=8)


@_job(gib=5, replays=True)
def decode_int8(setup):
    return _decoding(setup, _with_linears(llama(setup), Int8Linear))


@_job(gib=5, replays=True)
def decode_int4(setup):
    return _decoding(setup, _with_linears(llama(setup), Int4Linear))


@_job(gib=5, replays=True)
def decode_experts(setup):
    """A token uses 8 of a layer's 64 experts."""
    width = setup.size(2048, 128)
    config = transformers.OlmoeConfig(
        hidden_size=width,
        intermediate_size=width // 2,
        num_hidden_layers=setup.size(4, 2),
        num_experts=setup.size(64, 16),
        num_attention_heads=width // 128,
        vocab_size=setup.size(50304, 1000),
        tie_word_embeddings=True,
    )
    model = setup.model("AutoModelForCausalLM", config)
    # `generate` also reads the prompt in one way, and decodes in the other.
    model.set_experts_implementation("eager")
    steps = _decoding(setup, model)
    model.set_experts_implementation("batched_mm")
    return steps


@_job(gib=1, draws=True)
def sample_top_p(setup):
    def sample(scores):
        chances, tokens = (scores / 0.8).softmax(-1).sort(descending=True)
        chances = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
        race = chances / torch.empty_like(chances).exponential_()
        return tokens.gather(-1, race.argmax(-1, keepdim=True))

    return _calling(sample, 4 * torch.randn(8, setup.size(128256, 1000), device=setup.device))


# ---- Training


@_job(gib=22)
def train_llama(setup):
    ids = setup.ids(*setup.size((4, 2048), (2, 32)))
    model = llama(setup, layers=4, dtype=torch.float32, use_cache=False)
    return _training(setup, model, input_ids=ids, labels=ids)


@_job(gib=9, draws=True)
def train_bert(setup):
    """With dropout, and with up to half of a sequence as padding."""
    batch, length = setup.size((32, 512), (2, 32))
    ids = setup.ids(batch, length)
    ends = torch.linspace(length // 2, length, batch, device=setup.device)
    mask = (torch.arange(length, device=setup.device) < ends[:, None]).long()
    config = transformers.BertConfig(num_hidden_layers=setup.size(12, 1))
    model = setup.model("AutoModelForSequenceClassification", config, torch.float32)
    return _training(setup, model, input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2)


@_job(gib=8)
def train_resnet(setup):
    config = transformers.ResNetConfig(depths=setup.size([3, 4, 6, 3], [1] * 4), num_labels=1000)
    model = setup.model("AutoModelForImageClassification", config, torch.float32)
    pixels = setup.images(torch.float32)
    model.to(memory_format=torch.channels_last)
    return _training(setup, model, pixel_values=pixels, labels=setup.ids(len(pixels)))


@_job(gib=10)
def train_vit(setup):
    """Called with no mask, which `transformers` makes only while it is traced."""
    pixels = setup.images(torch.float32)
    config = transformers.ViTConfig(
        num_hidden_layers=setup.size(12, 1), image_size=pixels.shape[-1], num_labels=1000
    )
    model = setup.model("AutoModelForImageClassification", config, torch.float32)
    return _training(setup, model, pixel_values=pixels, labels=setup.ids(len(pixels)))


@_job(gib=8)
def graph_attention(setup):
    """Forward and backward of attention along the edges of a random graph."""
    nodes, edges = setup.size((170_000, 2_400_000), (100, 900))
    heads, width = 4, 32
    source, target = torch.randint(nodes, (2, edges), device=setup.device)
    features, weights = (
        torch.randn(count, heads, width, device=setup.device, requires_grad=True)
        for count in (nodes, 2)
    )

    def loss(x, a):
        score = functional.leaky_relu((x * a[0]).sum(-1)[source] + (x * a[1]).sum(-1)[target], 0.2)
        places = target[:, None].expand_as(score)
        highest = score.new_zeros(nodes, heads).scatter_reduce(
            0, places, score.detach(), "amax", include_self=False
        )
        share = (score - highest[target]).exp()
        share = share / share.new_zeros(nodes, heads).index_add(0, target, share)[target]
        gathered = torch.zeros_like(x).index_add(0, target, x[source] * share[..., None])
        return functional.elu(gathered).square().mean()

    def step(runner):
        return torch.autograd.grad(runner(features, weights), (features, weights))[1]

    return lambda compile: functools.partial(step, compile(loss))


# ---- Inference


@_job(gib=3)
def convnext(setup):
    depths = setup.size([3, 3, 9, 3], [1] * 4)
    config = transformers.ConvNextConfig(depths=depths, layer_scale_init_value=0.1)
    model = setup.model("AutoModelForImageClassification", config)
    model.to(memory_format=torch.channels_last)
    return _inference(model, "logits", pixel_values=setup.images(setup.dtype))


@_job(gib=4)
def t5_encoder(setup):
    """Its attention has a bias."""
    config = transformers.T5Config(num_layers=setup.size(6, 1))
    ids = setup.ids(*setup.size((16, 1024), (2, 32)))
    model = setup.model("AutoModelForTextEncoding", config)
    return _inference(model, "last_hidden_state", input_ids=ids)


# ---- FlexAttention


def _windowed(setup, batch):
    """Causal attention in a sliding window, with capped scores; and its operands."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    heads, length = setup.size((16, 8192), (2, 256))

    def is_visible(_batch, _head, query, key):
        return (query >= key) & (query - key < length // 8)

    mask = create_block_mask(is_visible, None, None, length, length, device=setup.device)

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, *_: 30 * torch.tanh(score / 30), mask)

    shape = 3, batch, heads, length, 128
    return attend, torch.randn(shape, device=setup.device, dtype=setup.dtype).unbind()


@_job(gib=28)
def flex_window(setup):
    attend, operands = _windowed(setup, batch=2)
    return _calling(attend, *operands)


@_job(gib=34, needs_gpu=True)
def train_flex_window(setup):
    """Forward and backward, of a batch whose scores eager has room for."""
    attend, operands = _windowed(setup, batch=1)
    operands = [x.requires_grad_() for x in operands]
    seed = torch.randn_like(operands[0])

    def step(runner):
        return torch.autograd.grad(runner(*operands), operands, seed)[1]

    return lambda compile: functools.partial(step, compile(attend))
