"""PyTorch's CUDA graphs, with and without torch.compile. Usage: torch_peer.py [FILTER]."""

import sys
from functools import partial

from harness import Peer, Work, main

TOKENS = 128
# Hidden size, intermediate size, layers, heads, key-value heads and vocabulary.
LLAMAS = {"smollm": (576, 1536, 30, 9, 3, 49152), "llama1b": (2048, 8192, 16, 32, 8, 128256)}
VARIANTS = [("torch-graph", False), ("torch-compile-graph", True)]


def minilm(batch: int, length: int, *, compiled: bool) -> Work:
    """Capture transformers' BERT in the shape of MiniLM-L6, with seeded random f32 weights.

    It gets no attention mask, which lets PyTorch pick its fastest attention.
    """
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
    )
    bert = transformers.BertModel(config, add_pooling_layer=False).eval().cuda()
    forward = torch.compile(bert) if compiled else bert
    ids = torch.randint(config.vocab_size, (batch, length), device="cuda")

    # Compiling and lazy initialisation cannot be captured, so they happen first.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward(ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        hidden = forward(ids).last_hidden_state
    current = torch.cuda.current_stream()

    def run() -> None:
        graph.replay()
        current.synchronize()

    def check() -> None:
        # New tokens, so that only a replay that really computes can match.
        ids.random_(config.vocab_size)
        run()
        torch.testing.assert_close(hidden, bert(ids).last_hidden_state, rtol=0, atol=1e-3)

    return Work(run, check)


def decode(name: str, rows: int, capacity: int, *, compiled: bool) -> Work:
    """Generate greedily with transformers' Llama in bf16, over the end of a static cache.

    The graph is a whole step: it picks the token and feeds it back, so the host only launches.
    """
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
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

    forward = torch.compile(step) if compiled else step
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward()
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


PEERS = [
    Peer(f"minilm-{batch}x{length}", variant, partial(minilm, batch, length, compiled=compiled))
    for batch, length in [(1, 32), (32, 128)]
    for variant, compiled in VARIANTS
] + [
    Peer(f"{name}-decode{suffix}", variant, partial(decode, name, *shape, compiled=compiled))
    for suffix, shape in [("", (1, 256)), ("-4096", (1, 4096)), ("-b8", (8, 256))]
    for name in LLAMAS
    for variant, compiled in VARIANTS
]

if __name__ == "__main__":
    sys.exit(main(PEERS))
