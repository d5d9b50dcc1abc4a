"""PyTorch's CUDA graphs, with and without torch.compile. Usage: torch_peer.py [FILTER]."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from harness import Peer, Work, main

if TYPE_CHECKING:
    import torch

Step = Callable[[], "torch.Tensor"]

TOKENS = 128
# Hidden size, intermediate size, layers, heads, key-value heads and vocabulary.
LLAMAS = {"smollm": (576, 1536, 30, 9, 3, 49152), "llama1b": (2048, 8192, 16, 32, 8, 128256)}
PLAIN, COMPILED, AUTOTUNED = "torch-graph", "torch-compile-graph", "torch-autotune-graph"


def set_up() -> None:
    """Seed the weights, and turn off gradients and TF32, which candle does not use either."""
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


def warmed_up(step: Step, variant: str) -> tuple[Step, "torch.cuda.Stream"]:
    """Compile `step` as `variant` asks, and give it with the stream to capture it on."""
    import torch

    if variant == AUTOTUNED:
        import torch._inductor.config

        # Dynamo reads this too, so it cannot be an option of the one call.
        torch._inductor.config.freezing = True
        step = torch.compile(step, mode="max-autotune-no-cudagraphs")
    elif variant == COMPILED:
        step = torch.compile(step)

    # Compiling and lazy initialisation cannot be captured, so they happen first.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    return step, stream


def forward_pass(step: Step, change_input: Callable[[], object], variant: str) -> Work:
    """Capture one pass of a model without state."""
    import torch

    forward, stream = warmed_up(step, variant)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = forward()
    current = torch.cuda.current_stream()

    # A graph does not keep its tensors alive. `forward` holds them all.
    def run(_owner: object = forward) -> None:
        graph.replay()
        current.synchronize()

    def check() -> None:
        # A new input, so that only a replay that really computes can match.
        change_input()
        run()
        expected = step()
        limit = 1e-3 if expected.dtype == torch.float32 else 0.1 * expected.abs().max().item()
        torch.testing.assert_close(output, expected, rtol=0, atol=limit)

    return Work(run, check)


def minilm(batch: int, length: int, variant: str) -> Work:
    """Capture transformers' BERT in the shape of MiniLM-L6, with seeded random f32 weights.

    It gets no attention mask, which lets PyTorch pick its fastest attention.
    """
    import torch
    import transformers

    set_up()
    config = transformers.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
    )
    with torch.device("cuda"):
        bert = transformers.BertModel(config, add_pooling_layer=False).eval()
        ids = torch.randint(config.vocab_size, (batch, length))
    return forward_pass(
        lambda: bert(ids).last_hidden_state, lambda: ids.random_(config.vocab_size), variant
    )


def modernbert(variant: str) -> Work:
    """Capture ModernBERT-base in f32 on 128 tokens. Its masks are made outside of the graph."""
    import torch
    import transformers

    set_up()
    config = transformers.ModernBertConfig()
    with torch.device("cuda"):
        model = transformers.ModernBertModel(config).eval()
        ids = torch.randint(config.vocab_size, (1, 128))
        positions = torch.arange(128)
        unmasked = torch.zeros(1, 1, 128, 128)
    is_far = (positions[:, None] - positions).abs() > 64
    masks = {"full_attention": unmasked, "sliding_attention": unmasked.masked_fill(is_far, -1e30)}
    return forward_pass(
        lambda: model(ids, attention_mask=masks).last_hidden_state,
        lambda: ids.random_(config.vocab_size),
        variant,
    )


def resnet18(variant: str) -> Work:
    """Capture torchvision's ResNet-18 in f32 on one image."""
    import torch
    import torchvision

    set_up()
    with torch.device("cuda"):
        model = torchvision.models.resnet18().eval()
        image = torch.randn(1, 3, 224, 224)
    return forward_pass(lambda: model(image), image.normal_, variant)


def vit(variant: str) -> Work:
    """Capture ViT-B/16 in bf16 on one image, without the classifier that candle's has."""
    import torch
    import transformers

    set_up()
    with torch.device("cuda"):
        model = transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False)
        image = torch.randn(1, 3, 224, 224, dtype=torch.bfloat16)
    model.bfloat16().eval()
    return forward_pass(lambda: model(image).last_hidden_state, image.normal_, variant)


def decode(name: str, rows: int, capacity: int, variant: str) -> Work:
    """Generate greedily with transformers' Llama in bf16, over the end of a static cache.

    The graph is a whole step: it picks the token and feeds it back, so the host only launches.
    """
    import torch
    import transformers

    set_up()
    hidden, intermediate, layers, heads, kv_heads, vocabulary = LLAMAS[name]
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=capacity,
        tie_word_embeddings=True,
    )
    length = capacity - TOKENS
    with torch.device("cuda"):
        llama = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        text = torch.randint(vocabulary, (rows, capacity + 1))
        slots = torch.arange(capacity)
        position = torch.full((1, 1), length)
        token = text[:, length : length + 1].clone()
    cache = transformers.StaticCache(config=config, max_cache_len=capacity)
    llama(text[:, :length], past_key_values=cache, logits_to_keep=1)

    def step() -> torch.Tensor:
        mask = torch.where(slots <= position, 0.0, -torch.inf).to(torch.bfloat16)
        mask = mask.expand(rows, 1, 1, capacity)
        output = llama(token, past_key_values=cache, position_ids=position, attention_mask=mask)
        token.copy_(output.logits.argmax(-1))
        position.add_(1)
        text.index_copy_(1, position[0], token)
        return output.logits

    forward, stream = warmed_up(step, variant)
    graph, rewind = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        logits = forward()
    # Going back to the prompt's end is timed too, but is one small graph for all of the tokens.
    with torch.cuda.graph(rewind, stream=stream):
        token.copy_(text[:, length : length + 1])
        for counter in [position, *(layer.cumulative_length for layer in cache.layers)]:
            counter.fill_(length)

    # A graph does not keep its tensors alive. `forward` holds them all.
    def run(_owner: object = forward) -> None:
        rewind.replay()
        for _ in range(TOKENS):
            graph.replay()
        text[:, -TOKENS:].cpu()

    def check() -> None:
        # A new first token, and then the whole text again without a cache.
        text[:, length].random_(vocabulary)
        run()
        expected = llama(text[:, :-1], use_cache=False, logits_to_keep=1).logits
        limit = 0.1 * expected.abs().max().item()
        torch.testing.assert_close(logits, expected, rtol=0, atol=limit)

    return Work(run, check, samples=5, warm_up=1, divisor=TOKENS)


CASES: dict[str, Callable[[str], Work]] = {
    "minilm-1x32": partial(minilm, 1, 32),
    "minilm-32x128": partial(minilm, 32, 128),
    "modernbert-1x128": modernbert,
    "resnet18-1": resnet18,
    "vit-1": vit,
    **{
        f"{name}-decode{suffix}": partial(decode, name, *shape)
        for suffix, shape in [("", (1, 256)), ("-4096", (1, 4096)), ("-b8", (8, 256))]
        for name in LLAMAS
    },
}


def peers() -> Iterator[Peer]:
    for case, prepare in CASES.items():
        yield Peer(case, PLAIN, partial(prepare, PLAIN))
        compiled = partial(prepare, COMPILED)
        yield Peer(case, COMPILED, compiled)
        if case.endswith("-decode"):
            yield Peer(case.replace("-decode", "-chat"), COMPILED, compiled)
        if case in ("minilm-1x32", "llama1b-decode"):
            yield Peer(case, AUTOTUNED, partial(prepare, AUTOTUNED), is_opt_in=True)


if __name__ == "__main__":
    sys.exit(main(list(peers())))
