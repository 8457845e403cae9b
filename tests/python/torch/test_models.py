"""Whole models from `transformers`, small, against eager in outputs and gradients."""

import copy

import pytest

from tests.python.support.torch_support import (
    compiled,
    counting,
    python_run_by,
    torch,
    torch_device,
)

transformers = pytest.importorskip("transformers")

device = torch_device

VOCABULARY = 61

# What is ATen's by design: products, convolutions, attention and scatter.
LEFT_TO_ATEN = (
    *("mm", "addmm", "bmm", "convolution", "_scaled_dot_product"),
    *("embedding_dense_backward", "index_put"),
)


def _text(device):
    ids = torch.randint(3, VOCABULARY, (2, 9), device=device)
    mask = torch.ones_like(ids)
    mask[1, 7:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images(device):
    pixels = torch.randn(3, 3, 32, 32, device=device)
    return {"pixel_values": pixels, "labels": torch.tensor([1, 0, 4], device=device)}


_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_WIDE = {**_LAYERS, "intermediate_size": 48}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_CLASSES = {"num_labels": 5, "problem_type": "single_label_classification"}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}

MODELS = {
    "gpt2": (
        "GPT2LMHeadModel",
        {**_LAYERS, **_TOKENS, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
        _text,
    ),
    "bert": ("BertForMaskedLM", {**_WIDE, **_NO_DROPOUT, "vocab_size": VOCABULARY}, _text),
    "llama": ("LlamaForCausalLM", {**_WIDE, **_TOKENS, "num_key_value_heads": 2}, _text),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
        | {"vocab_size": VOCABULARY, "dropout_rate": 0.0, "decoder_start_token_id": 0}
        | {"use_cache": False},  # making one breaks Dynamo's graph
        _text,
    ),
    "vit": (
        "ViTForImageClassification",
        {**_WIDE, **_NO_DROPOUT, "image_size": 32, "patch_size": 8, **_CLASSES},
        _images,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], **_CLASSES},
        _images,
    ),
}


def build(name, device, **changes):
    class_name, settings, make_inputs = MODELS[name]
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**{**settings, **changes}))
    # Dynamo cannot trace the warning about a missing loss type.
    model.loss_type = model.loss_type or "ForCausalLM"
    return model.to(device), make_inputs(device)


def assert_only_heavy_fallbacks(grown):
    names = [name.split(".")[1] for name in grown["fallback_ops"]]
    assert names
    assert [name for name in names if not name.startswith(LEFT_TO_ATEN)] == []


@pytest.fixture(autouse=True)
def _full_precision():
    # PyTorch's test library, which OpInfo imports, forbids setting it for good.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_training_step(name, device):
    eager, inputs = build(name, device)
    ours = copy.deepcopy(eager)
    steps, function = [], compiled(ours)
    with counting() as grown:
        for model, runner in ((ours, function), (eager, eager)):
            output = runner(**inputs)
            output.loss.backward()
            gradients = {key: parameter.grad for key, parameter in model.named_parameters()}
            steps.append((output.loss, output.logits, gradients, dict(model.named_buffers())))
    torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-5)
    assert_only_heavy_fallbacks(grown)
    assert grown["links"] == 2
    assert grown["device_compiles"] == (2 if device == "cuda" else 0)
    assert python_run_by(lambda: function(**inputs).loss.backward())[0] == []


def test_channels_last_inference(device):
    model, inputs = build("resnet", device)
    model.eval().to(memory_format=torch.channels_last)
    pixels = inputs["pixel_values"].to(memory_format=torch.channels_last)
    with torch.inference_mode(), counting() as grown:
        got, expected = (run(pixels)[0] for run in (compiled(model.resnet), model.resnet))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5, check_stride=True)
    assert_only_heavy_fallbacks(grown)


def test_repeated_layers_share_their_kernels(device):
    kernels = []
    for layers in (2, 4):
        model, inputs = build("bert", device, num_hidden_layers=layers)
        with torch.no_grad(), counting() as grown:
            compiled(model.eval())(inputs["input_ids"])
        kernels.append(grown["kernels"])
    assert kernels[0] == kernels[1]


def test_generation_does_not_compile_for_each_token(device):
    model, inputs = build("gpt2", device, initializer_range=0.5)
    settings = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12, "pad_token_id": 0}
    prompt = inputs["input_ids"][:1]
    expected = model.eval().generate(prompt, **settings)
    model.forward = compiled(model.forward)
    with counting() as grown:
        got = model.generate(prompt, **settings)
    assert torch.equal(got, expected)
    assert len(expected[0, 9:].unique()) > 3
    assert grown["links"] <= 3
    assert python_run_by(lambda: model.generate(prompt, **settings))[0] == []


@pytest.mark.parametrize(("name", "more"), [("gpt2", {}), ("llama", {"intermediate_size": 80})])
def test_generate_with_a_static_cache_compiles_one_step(name, more, device):
    sizes = {"hidden_size": 64, "vocab_size": 96, "initializer_range": 0.5}
    model, inputs = build(name, device, **sizes, **more)
    config = transformers.CompileConfig(backend="kiln", fullgraph=True)
    config._compile_all_devices = True  # or a CPU would run it uncompiled
    settings = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12, "pad_token_id": 0}
    with counting() as grown:
        for prompt in inputs["input_ids"][:1], inputs["input_ids"][1:, :5]:
            expected = model.eval().generate(prompt, **settings)
            got = model.generate(
                prompt, **settings, cache_implementation="static", compile_config=config
            )
            assert torch.equal(got, expected)
            assert len(expected[0, -12:].unique()) > 3
    assert grown["links"] == 1
    assert not [x for x in grown["fallback_ops"] if "mm." in x]
